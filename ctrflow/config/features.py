"""The config's `features` section: each column's role, and the operators on it."""

import zoneinfo
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ctrflow.config.data import FileFormat, check_time_format
from ctrflow.config.live import MAX_SEQUENCE_LENGTH, LiveConfig
from ctrflow.config.values import Text
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

RoleName = Literal["dense", "categorical", "multi_hot", "times", "vectors"]
Pooling = Literal["sum", "mean"]
Scale = Literal["standard", "minmax", "none"]
CalendarPart = Literal["hour", "weekday"]
EngineName = Literal["nvtabular", "polars"]

MAX_BUCKETS = 1024
MAX_VECTOR_LENGTH = 8192
# The id options that go together, since each shapes a fitted vocabulary.
_FITTING = {"min_count", "max_size", "unknown_buckets", "pretrained"}


class DenseOptions(Settings):
    """These are the options of one dense column. Its values are filled, clipped, put through the logarithm
    and scaled, in that order.
    """

    fill: float | None = Field(default=None, ge=-1e38, le=1e38)
    """The raw value that replaces a null. If unset, a null becomes the training rows' mean."""
    clip: tuple[float | None, float | None] = (None, None)
    """The lowest and the highest raw value, to which values outside that range are clipped. Either bound may
    be `null`. If unset, raw values are not clipped.
    """
    log: bool = True
    """Whether to replace each value x by its signed logarithm, sign(x) · log(1 + |x|)."""
    scale: Scale = "standard"
    """How values are scaled after the logarithm. `standard` gives the training rows a mean of 0 and a
    deviation of 1, `minmax` puts them between 0 and 1, and `none` leaves them as they are.
    """
    buckets: Literal["auto"] | int | tuple[float, ...] | None = None
    """Gives the model the bucket of the raw value too, as a categorical feature. `auto` fits the edges to the
    click rate, a number from 2 to 1,024 makes that many quantiles, and a list gives the edges. If unset, it
    is `auto` where `features.automatic` applies, and otherwise the column has no buckets.
    """
    serve_as: float | None = Field(default=None, ge=-1e38, le=1e38)
    """Marks a column that is [known only in training](ranking.md#features-known-only-in-training), and gives
    the raw value that every scored row gets. If unset, requests hold the column.
    """

    @field_validator("clip")
    @classmethod
    def _low_then_high(cls, clip: tuple[float | None, float | None]) -> tuple[float | None, float | None]:
        if any(abs(bound or 0) > 1e38 for bound in clip):
            raise ValueError("a bound can be at most 1e38; write null for none")
        if clip[0] is not None and clip[1] is not None and clip[0] >= clip[1]:
            raise ValueError("give [lowest, highest]")
        return clip

    @field_validator("buckets", mode="before")
    @classmethod
    def _count_or_edges(cls, buckets: Any) -> Any:
        if isinstance(buckets, list | tuple) and all(
            type(edge) in (int, float) and abs(edge) <= 1e38 for edge in buckets
        ):
            if 0 < len(buckets) < MAX_BUCKETS and all(low < high for low, high in pairwise(buckets)):
                return buckets
        elif buckets in (None, "auto") or (type(buckets) is int and 2 <= buckets <= MAX_BUCKETS):
            return buckets
        raise ValueError(f"give auto, 2 to {MAX_BUCKETS:,} quantiles, or rising edges such as [10, 50]")


class PretrainedConfig(FileFormat):
    """These keys name the [pretrained vectors](features.md#pretrained-embeddings) from which an embedding
    table starts.
    """

    path: Text
    """The file, folder, glob or fsspec URL with a row for each id. A local path is relative to the config
    file.
    """
    vector: Text
    """The column that holds each id's list of numbers."""
    key: Text | None = None
    """The column that holds the ids. If unset, it has the name of the feature."""


class IdOptions(Settings):
    """These options say how the values of a categorical column, a bag or a cross become ids. Each gets a
    vocabulary that is fitted on the training rows, unless `hash`, `codes` or `vocabulary` is set.
    """

    min_count: PositiveInt = 2
    """The number of times that a value must occur in the training rows to enter the vocabulary. Rarer values
    count as unknown.
    """
    max_size: int = Field(default=10_000_000, gt=0, le=2**30)
    """The most values in the vocabulary. The most frequent values are kept, and the rest are unknown."""
    unknown_buckets: int = Field(default=1, gt=0, le=100_000_000)
    """The number of embeddings that unknown values share. A value's hash picks its embedding."""
    hash: int | None = Field(default=None, gt=0, le=100_000_000)
    """The number of hash buckets that values are mapped to, in place of a vocabulary. If unset, values are
    not hashed.
    """
    codes: int | None = Field(default=None, gt=0, le=2**30)
    """Declares that the values are already whole numbers from 0 to under this limit, so that they need no
    vocabulary. If unset, values may be any text.
    """
    vocabulary: Text | None = None
    """The name of another column, whose ids and embedding table this column shares. If unset, the column has
    its own.
    """
    pretrained: PretrainedConfig | None = None
    """The [vectors](#pretrained) from which the column's embeddings start. If unset, they start at random."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        changed = [
            key for key, field in IdOptions.model_fields.items() if getattr(self, key) != field.default
        ]
        if len(changed) > 1 and not set(changed) <= _FITTING:
            raise ValueError(f"{changed[0]} has no effect beside {changed[-1]}. Remove one of them")
        return self


class CategoricalOptions(IdOptions):
    """These are the options of one categorical column."""

    embed: bool = True
    """Whether the column gets an embedding table. If false, the model gets only its count or target encoding,
    and both unless you name one.
    """
    count: bool = False
    """Whether to add count encoding: a dense input that says how often the value occurs in the training rows.
    If unset, it is on where `features.automatic` applies.
    """
    target: bool = False
    """Whether to add target encoding: a dense input that gives the value's click rate in the training rows.
    If unset, it is on where `features.automatic` applies.
    """
    smoothing: PositiveFloat = 20.0
    """The strength of the smoothing in target encoding, as a number of rows at the overall click rate that
    are added to each value's rows.
    """
    serve_as: Text | None = None
    """Marks a column that is [known only in training](ranking.md#features-known-only-in-training), such as
    the position, and gives the value that every scored row gets. If unset, requests hold the column.
    """

    @model_validator(mode="before")
    @classmethod
    def _statistics_in_place_of_a_table(cls, options: Any) -> Any:
        is_bare = isinstance(options, dict) and not (options.get("count") or options.get("target"))
        return (
            {"count": True, "target": True} | options
            if is_bare and options.get("embed") is False
            else options
        )

    @model_validator(mode="after")
    def _is_used(self) -> Self:
        if not (self.embed or self.count or self.target):
            raise ValueError("with embed off, set count or target, or the column does nothing")
        return self


class Cross(CategoricalOptions):
    """Each entry is one cross: a categorical feature whose value combines the values of several columns. A
    cross may also be written as a bare list of columns.
    """

    columns: tuple[Text, ...]
    """The two or more columns to combine, which must be listed under `features.categorical`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_list(cls, cross: Any) -> Any:
        if isinstance(cross, str):
            raise ValueError("each cross is a list of its own, as in crosses: [[a, b]]")
        return {"columns": cross} if isinstance(cross, list | tuple) else cross

    @model_validator(mode="after")
    def _crosses_something(self) -> Self:
        if len(set(self.columns)) < 2:
            raise ValueError("a cross needs two or more different columns")
        if self.codes or self.vocabulary:
            raise ValueError("a cross has values of its own, so it takes neither codes nor vocabulary")
        if self.pretrained or self.serve_as is not None:
            raise ValueError("a cross takes neither pretrained nor serve_as. Set those on its columns")
        return self


class ListOptions(IdOptions):
    """These options say how a list of ids is written, in a multi-hot column or in a sequence."""

    separator: Text = "|"
    """The text between the ids of a list that is written as text."""
    padding: int | Text | None = None
    """The id that fills lists up to one length, such as 0 or -1. It is dropped wherever it stands in a list,
    before the list is cut to length. If unset, every value that is not null is an id.
    """


class SequenceOptions(ListOptions):
    """These are the options of one [sequence](sequences.md): an ordered list of ids, with the oldest first.
    With `vocabulary`, the column that it names is the candidate from which the model attends.
    """

    last: int = Field(default=50, gt=0, le=MAX_SEQUENCE_LENGTH)
    """The number of ids to keep from the end of each list."""


class MultiHotOptions(ListOptions):
    """These are the options of one multi-hot column, which holds a bag of ids in each row."""

    pooling: Pooling = "mean"
    """Whether the embeddings of a bag's ids are summed or averaged."""
    first: PositiveInt | None = None
    """The number of ids to keep from the start of each bag. If neither `first` nor `last` is set, all ids are
    kept.
    """
    last: PositiveInt | None = None
    """The number of ids to keep from the end of each bag. If neither `first` nor `last` is set, all ids are
    kept.
    """

    @model_validator(mode="after")
    def _one_end(self) -> Self:
        if self.first and self.last:
            raise ValueError("give first or last, not both")
        return self


def known_zone(zone: str) -> str:
    """Returns the name of an IANA time zone unchanged, and raises a ValueError for any other text."""
    try:
        zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"there is no time zone {quote(zone)}. Name one such as Europe/Paris") from None
    return zone


class TimeOptions(Settings):
    """These are the options of one column of dates and times."""

    parts: tuple[CalendarPart, ...] = Field(default=("hour", "weekday"), min_length=1)
    """The parts of the time that the model gets, each as a categorical feature."""
    zone: Text = "UTC"
    """The time zone in which the hour and the weekday are taken, such as `Europe/Paris`."""
    time_format: Text | None = None
    """The unit (`s`, `ms`, `us`, `ns`) or the `strptime` pattern of the column. If unset, the column of
    `data.time` follows `data.time_format`, and other formats are recognised from the values.
    """

    _time_format = field_validator("time_format")(check_time_format)
    _zone = field_validator("zone")(known_zone)


class VectorOptions(Settings):
    """These are the options of one vector column."""

    length: int | None = Field(default=None, gt=0, le=MAX_VECTOR_LENGTH)
    """How many numbers each vector has. If unset, the length is found from the data's first vectors."""
    scale: Literal["standard", "none"] = "standard"
    """How vectors are scaled. `standard` subtracts the mean vector, and divides every position by one common
    deviation, which keeps the distances between vectors in proportion. `none` leaves the numbers as they are.
    """


class FeaturesConfig(Settings):
    """These keys give each input column one role. A role is a list of columns, or a mapping from column to
    options. [Features](features.md) explains them.
    """

    dense: dict[Text, DenseOptions] = Field(default_factory=dict)
    """The columns that hold a number in each row, such as a price."""
    categorical: dict[Text, CategoricalOptions] = Field(default_factory=dict)
    """The columns that hold one id in each row, such as a user or a country."""
    multi_hot: dict[Text, MultiHotOptions] = Field(default_factory=dict)
    """The columns that hold a bag of ids in each row, such as an item's tags."""
    sequences: dict[Text, SequenceOptions] = Field(default_factory=dict)
    """The columns that hold an [ordered list of ids](sequences.md) in each row, such as a user's searches."""
    times: dict[Text, TimeOptions] = Field(default_factory=dict)
    """The columns that hold a date and time in each row, of which the model gets the hour and the weekday."""
    vectors: dict[Text, VectorOptions] = Field(default_factory=dict)
    """The columns that hold a [list of numbers of one length](features.md#vectors) in each row, such as a
    pretrained embedding.
    """
    crosses: tuple[Cross, ...] = ()
    """The combinations of categorical columns that each become one more categorical feature."""
    live: LiveConfig | None = None
    """The [counters and histories](#featureslive) that are computed from the log's earlier rows. If unset,
    the model has none.
    """
    automatic: bool = True
    """Whether a built-in model gets `buckets: auto` for dense columns, and `count: true` and `target: true`
    for categorical columns, wherever you have not written that option. Live counters take the place of
    `count` and `target`.
    """
    engine: EngineName = "polars"
    """The library that fits the features. Both give the same result, and Polars is the faster."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where features are fitted and encoded. A GPU takes the engine's place, and gives the same result.
    `auto` is `cuda` for 200,000 training rows or more if torch sees a GPU, unless `train.device` is `cpu`,
    the engine is NVTabular, or there is a `cluster`.
    """
    cluster: Text | None = None
    """The address of a Dask scheduler, whose workers then fit and encode the features. If unset, this machine
    does that work.
    """

    @property
    def names(self) -> list[str]:
        """The names of the columns of all roles."""
        return [*self.dense, *self.categorical, *self.multi_hot, *self.sequences, *self.times, *self.vectors]

    @property
    def id_columns(self) -> dict[str, IdOptions]:
        """The options of the categorical columns, the multi-hot columns and the sequences, by name."""
        return {**self.categorical, **self.lists}

    @property
    def served_as(self) -> dict[str, str | float]:
        """The value of each column that is known only in training, by name."""
        values = {name: options.serve_as for name, options in (self.dense | self.categorical).items()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def lists(self) -> dict[str, ListOptions]:
        """The options of the multi-hot columns and the sequences, by name."""
        return {**self.multi_hot, **self.sequences}

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to the paths of pretrained vectors."""

        def changed(options: IdOptions) -> IdOptions:
            if not (own := options.pretrained):
                return options
            return options.model_copy(
                update={"pretrained": own.model_copy(update={"path": change(own.path)})}
            )

        roles = ("categorical", "multi_hot", "sequences")
        return self.model_copy(
            update={role: {n: changed(o) for n, o in getattr(self, role).items()} for role in roles}
        )

    @field_validator("dense", "categorical", "multi_hot", "sequences", "times", "vectors", mode="before")
    @classmethod
    def _list_or_mapping(cls, role: Any) -> Any:
        if role is None:
            return {}
        if isinstance(role, dict):
            return {name: {} if options is None else options for name, options in role.items()}
        if not isinstance(role, list) or any(isinstance(name, dict | list) for name in role):
            raise ValueError("give a list of columns, such as [a, b], or a mapping from column to options")
        _refuse_repeats(role)
        return {name: {} for name in role}

    @field_validator("engine", mode="before")
    @classmethod
    def _null_means_default(cls, engine: Any) -> Any:
        return "polars" if engine is None else engine

    @model_validator(mode="after")
    def _columns_fit_together(self) -> Self:
        _refuse_repeats(self.names)
        if self.device == "cuda" and (self.cluster or self.engine == "nvtabular"):
            raise ValueError("a cluster and NVTabular run on CPUs, so they cannot go with device: cuda")
        for name in (name for cross in self.crosses for name in cross.columns):
            if name not in self.categorical:
                hint = suggest(name, self.categorical)
                raise ValueError(f"{quote(name)} is crossed, but not listed under categorical. {hint}")
        owners = [name for name, options in self.id_columns.items() if not options.vocabulary]
        for name, options in self.id_columns.items():
            if options.vocabulary and options.vocabulary not in owners:
                raise ValueError(
                    f"the vocabulary of {quote(name)} must name a column that has one of its own. "
                    f"{suggest(options.vocabulary, owners)}"
                )
        poolings: dict[str, Pooling] = {}
        for name, bag in self.multi_hot.items():
            if poolings.setdefault(bag.vocabulary or name, bag.pooling) != bag.pooling:
                raise ValueError(f"{quote(name)} shares a table with another bag, so both need one pooling")
        return self

    @model_validator(mode="after")
    def _live_features_fit(self) -> Self:
        if not self.live:
            return self
        for name in self.live.key_names:
            if name in self.vectors:
                raise ValueError(f"live: {quote(name)} holds vectors, so it cannot be a key")
            if name in self.served_as:
                raise ValueError(
                    f"live: {quote(name)} has serve_as, so requests lack it, and it cannot be a key"
                )
        for name, history in self.live.histories.items():
            if name in (*self.names, *self.live.names):
                raise ValueError(f"live: the history {quote(name)} has the name of a column. Rename it")
            if history.of in (*self.lists, *self.vectors):
                raise ValueError(f"live: a history holds single ids, but {quote(history.of)} holds lists")
        return self


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"column {quote(name)} is listed more than once")
