"""The config's `features` section: each column's role, and the operators on it."""

import zoneinfo
from collections import Counter
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ctrflow.config.data import Text, check_time_format
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

RoleName = Literal["dense", "categorical", "multi_hot", "times", "vectors"]
Pooling = Literal["sum", "mean"]
Scale = Literal["standard", "minmax", "none"]
CalendarPart = Literal["hour", "weekday"]
EngineName = Literal["nvtabular", "polars"]

MAX_BUCKETS = 1024
MAX_VECTOR_LENGTH = 8192
_FITTING = {"min_count", "max_size", "unknown_buckets"}


class DenseOptions(Settings):
    fill: float | None = Field(default=None, ge=-1e38, le=1e38)
    """The raw value that stands for a null; if unset, the mean."""
    clip: tuple[float | None, float | None] = (None, None)
    """The lowest and the highest raw value. Either may be `null`."""
    log: bool = True
    """Take the signed logarithm."""
    scale: Scale = "standard"
    """It follows the logarithm."""
    buckets: Literal["auto"] | int | tuple[float, ...] | None = None
    """Also give the column ids: by edges fitted to the click rate (`auto`), by a number of quantiles up to
    1,024, or by a list of edges. `automatic` sets it to `auto`.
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


class IdOptions(Settings):
    """How values become ids: by a vocabulary of their own, unless one of the last three is set."""

    min_count: PositiveInt = 2
    """Rarer values are unknown."""
    max_size: int = Field(default=10_000_000, gt=0, le=2**30)
    """The most values to keep, most frequent first."""
    unknown_buckets: int = Field(default=1, gt=0, le=100_000_000)
    """Vectors for unknown values."""
    hash: int | None = Field(default=None, gt=0, le=100_000_000)
    """This many hash buckets, and no vocabulary."""
    codes: int | None = Field(default=None, gt=0, le=2**30)
    """Values are already whole numbers under this."""
    vocabulary: Text | None = None
    """The column whose ids and table this one shares."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        changed = [
            key for key, field in IdOptions.model_fields.items() if getattr(self, key) != field.default
        ]
        if len(changed) > 1 and not set(changed) <= _FITTING:
            raise ValueError(f"{changed[0]} has no effect beside {changed[-1]}. Remove one of them")
        return self


class CategoricalOptions(IdOptions):
    embed: bool = True
    """Give the column a table."""
    count: bool = False
    """Add count encoding. `automatic` turns it on."""
    target: bool = False
    """Add target encoding. `automatic` turns it on."""
    smoothing: PositiveFloat = 20.0
    """Of target encoding, in rows."""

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
    """A cross may also be written as a bare list of columns."""

    columns: tuple[Text, ...]
    """Two or more categorical columns."""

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
        return self


class MultiHotOptions(IdOptions):
    separator: Text = "|"
    """What separates ids in text."""
    pooling: Pooling = "mean"
    """How a bag's vectors become one."""
    first: PositiveInt | None = None
    """Keep this many ids from the start."""
    last: PositiveInt | None = None
    """Keep this many ids from the end."""

    @model_validator(mode="after")
    def _one_end(self) -> Self:
        if self.first and self.last:
            raise ValueError("give first or last, not both")
        return self


def known_zone(zone: str) -> str:
    try:
        zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"there is no time zone {quote(zone)}. Name one such as Europe/Paris") from None
    return zone


class TimeOptions(Settings):
    parts: tuple[CalendarPart, ...] = Field(default=("hour", "weekday"), min_length=1)
    """Each is a categorical feature."""
    zone: Text = "UTC"
    """The zone in which they are taken."""
    time_format: Text | None = None
    """As `data.time_format`, whose value holds for the time column."""

    _time_format = field_validator("time_format")(check_time_format)
    _zone = field_validator("zone")(known_zone)


class VectorOptions(Settings):
    length: int | None = Field(default=None, gt=0, le=MAX_VECTOR_LENGTH)
    """How many numbers each vector has. If unset, it is found from the data's first vectors."""
    scale: Literal["standard", "none"] = "standard"
    """`standard` subtracts the mean vector, and divides every position by one common deviation, which keeps
    the distances between vectors in proportion. `none` leaves the numbers as they are.
    """


class FeaturesConfig(Settings):
    """Explained in [Features](features.md). A column has one role, and a role is a list of columns or a
    mapping from column to options.
    """

    dense: dict[Text, DenseOptions] = Field(default_factory=dict)
    """Numbers."""
    categorical: dict[Text, CategoricalOptions] = Field(default_factory=dict)
    """Ids."""
    multi_hot: dict[Text, MultiHotOptions] = Field(default_factory=dict)
    """Bags of ids."""
    times: dict[Text, TimeOptions] = Field(default_factory=dict)
    """Times, for their hour and weekday."""
    vectors: dict[Text, VectorOptions] = Field(default_factory=dict)
    """Columns that hold [lists of numbers of one length](features.md#vectors), such as pretrained embeddings.
    """
    crosses: tuple[Cross, ...] = ()
    """Combinations of categorical columns."""
    automatic: bool = True
    """For the built-in models, set `buckets: auto`, `count: true` and `target: true` wherever that option is
    not written.
    """
    engine: EngineName = "polars"
    """The library that fits the features. Both give the same result, and Polars is the faster."""
    cluster: Text | None = None
    """The address of a Dask scheduler."""

    @property
    def names(self) -> list[str]:
        return [*self.dense, *self.categorical, *self.multi_hot, *self.times, *self.vectors]

    @property
    def id_columns(self) -> dict[str, IdOptions]:
        return {**self.categorical, **self.multi_hot}

    @field_validator("dense", "categorical", "multi_hot", "times", "vectors", mode="before")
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


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"column {quote(name)} is listed more than once")
