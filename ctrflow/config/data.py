"""The config's `data` section: where the rows are, how they are written, and how to split them."""

import codecs
import math
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ctrflow.config.location import Location
from ctrflow.config.values import Duration, Names, Text, Values
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

# The default of data.nulls.
NULLS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N")
MAX_LABELS = 16
TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}  # how many of each unit make a second
Quoting = Literal["double", "backslash", "none"]


class HeldOut(Settings):
    """These keys set the sizes of the two held-out parts. All earlier rows are the training rows."""

    validation: float | Duration = 0.1
    """The size of the validation part, whose rows pick the best weights: a share of all rows, or a duration
    such as `1d`, which needs `data.time`.
    """
    test: float | Duration = 0.1
    """The size of the test part, the newest rows, on which the gate judges: a share of all rows, or a
    duration such as `1d`, which needs `data.time`.
    """

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _share_or_duration(cls, size: Any) -> Any:
        if not isinstance(size, int | float):
            return Duration.model_validate(size)
        if not 0 < size < 1:
            raise ValueError("give a share between 0 and 1, or a duration such as 1d")
        return size

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if sum(size for size in (self.validation, self.test) if isinstance(size, float)) >= 1:
            raise ValueError("these shares leave no rows to train on")
        return self

    @property
    def has_durations(self) -> bool:
        """Whether either part is sized by time."""
        return isinstance(self.validation, Duration) or isinstance(self.test, Duration)


def check_time_format(pattern: str | None) -> str | None:
    """Returns a valid unit or strptime pattern unchanged, and raises a ValueError for any other text."""
    if pattern is not None and pattern not in TIME_UNITS:
        codes = re.findall("%(.?)", pattern.replace("%%", ""))
        if not codes or not set(codes) <= set("aAbBdfHIjmMpSyYzZ") or len(set(codes)) < len(codes):
            raise ValueError('give s, ms, us or ns, or a strptime pattern such as "%d/%m/%Y %H:%M"')
    return pattern


class FileFormat(Settings):
    """These keys say how files are written. `ctrflow init` and `ctrflow predict` take them as flags."""

    format: Literal["auto", "csv", "tsv", "jsonl", "parquet", "criteo", "nvtabular"] = "auto"
    """The layout of the files. `criteo` is Criteo's layout, and `nvtabular` is data that NVTabular has
    encoded. With any other value, each file's content decides how it is read.
    """
    columns: tuple[Text, ...] | None = Field(default=None, min_length=1)
    """The names of the columns, in order, for text files without a header and for Hive's ORC files. If
    unset, each file names its own.
    """
    separator: Text | None = None
    """The text between the cells of a delimited file. If unset, the separator is found from each file."""
    quoting: Quoting | None = None
    """How a delimited file writes a quote within a quoted cell: `double` as `""`, or `backslash` as `\\"`.
    With `none`, no cell is quoted, and every quote is text. If unset, the quoting is found from each file.
    """
    encoding: Text | None = None
    """The encoding of text files, such as `cp1252` or `utf-16`. If unset, text files must be UTF-8."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in delimited files, which decides what a value such as `1.234` means. If unset, the
    mark is found from each file's numbers.
    """
    skip_rows: NonNegativeInt = 0
    """The number of lines to skip at the top of each delimited file, above its table."""

    @field_validator("separator")
    @classmethod
    def _usable(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('"\r\n\0'):
            raise ValueError("a quote or a line end cannot separate cells")
        return separator and separator.replace("\\t", "\t")

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"there is no text encoding {quote(name)}. Try utf-8 or cp1251") from None
        return name and codecs.lookup(name).name

    @property
    def file_format(self) -> "FileFormat":
        """The keys of this class alone, without those that a subclass adds."""
        return FileFormat(**{key: getattr(self, key) for key in FileFormat.model_fields})


class JoinConfig(FileFormat, Location):
    """Each entry describes one [side table](data.md#side-tables), whose columns are joined to the logs."""

    path: Text | None = None
    """The side table's file, folder, glob, fsspec URL or Delta Lake table. A local path is relative to the
    config file. If unset, `iceberg` or `sql` gives the rows.
    """
    key: Text
    """The column of the logs, or of an earlier side table, whose values are looked up in this side table."""
    table_key: Text | None = None
    """The name of the key column in the side table. If unset, it has the same name as `key`."""
    take: tuple[Text, ...] | None = None
    """The columns to take from the side table. If unset, every feature that the table has is taken from it,
    and the logs must not have any of those columns too.
    """
    bundle: bool = True
    """Whether the bundle carries the side table, so that requests need only the key. If false, requests must
    hold the table's columns.
    """
    time: Text | None = None
    """The side table's column that says from when each row holds. A key may then have several rows, and a row
    of the logs gets the newest one up to its own time. If unset, it is the table's column that is named as
    `data.time`, if there is one.
    """
    time_format: Text | None = None
    """The unit or the `strptime` pattern of that column. If unset, it is that of `data.time_format`."""
    as_of: bool = True
    """Whether a table with a time column is joined as of each row's time. If false, a column that is named as
    `data.time` is ignored, and every row of the logs gets the table's present values.
    """

    _time_format = field_validator("time_format")(check_time_format)

    @model_validator(mode="after")
    def _time_is_used(self) -> Self:
        if self.time and not self.as_of:
            raise ValueError("time has no effect with as_of: false. Leave one of them out")
        return self


class EventsConfig(FileFormat, Location):
    """Each entry describes the files that hold one label's [clicks](data.md#clicks-in-files-of-their-own). A
    click has the columns of `data.id`.
    """

    path: Text | None = None
    """The clicks' file, folder, glob, fsspec URL or Delta Lake table. A local path is relative to the config
    file. If unset, `iceberg` or `sql` gives the rows.
    """
    time: Text | None = None
    """The column that holds the time of each click. If unset, a click counts from its row's time."""
    time_format: Text | None = None
    """The unit or the `strptime` pattern of that column. If unset, it is that of `data.time_format`."""
    window: Duration = Duration(seconds=3600)
    """How long after its row a click may come. A row with no click in that time has the label 0."""

    _time_format = field_validator("time_format")(check_time_format)


def _as_texts(values: Any) -> list[Any]:
    """Returns one value or several as a list, in which YAML's true and false are text again."""
    listed = values if isinstance(values, list | tuple) else [values]
    if None in listed:
        raise ValueError('put quotes around "null", or YAML takes it for no value')
    return [str(value).lower() if isinstance(value, bool) else value for value in listed]


class DataConfig(FileFormat, Location):
    """These keys say where the logs are, what to predict, and how to split the rows. [Data](data.md) explains
    them.
    """

    path: Text | None = None
    """The logs' file, folder, glob, fsspec URL or Delta Lake table. A local path is relative to the config
    file. If unset, `iceberg` or `sql` gives the rows.
    """
    label: Text | tuple[Text, ...]
    """The column to predict, or a list of up to 16 [such columns](models.md#several-labels), of which the
    first is the main label.
    """
    positive: Values | dict[Text, Values] | None = None
    """The main label's values that count as clicks, or a test such as `">=4"`. With several labels, this key
    may instead map each label to its values. If unset, a label must be binary, such as 1 and 0, or true and
    false.
    """
    given: dict[Text, Text] = Field(default_factory=dict)
    """Maps a label to the earlier label that it is [conditional on](models.md#conditional-labels), as in
    `{bought: clicked}`. If unset, no label depends on another.
    """
    weight: Text | None = None
    """The column that holds each row's [sample weight](data.md#sample-weights). If unset, every row has
    weight 1.
    """
    time: Text | None = None
    """The column of times by which rows are split, so that the newest rows test. It may also be a feature. If
    unset, rows are split in file order.
    """
    time_format: Text | None = None
    """The unit (`s`, `ms`, `us`, `ns`) or the `strptime` pattern of the time column. If unset, the format is
    recognised from the values.
    """
    max_gap: Duration | None = None
    """The longest real pause in the log. A gap of up to this length is never taken for a [wrong
    clock](reference/input.md#wrong-clocks). If unset, the usual limits on gaps apply.
    """
    id: Names = ()
    """The column or columns that make a row unique, by which [copies](data.md#copies-and-corrections) are
    found. If unset, a row is known by its features and its time.
    """
    nulls: tuple[Text, ...] = NULLS
    """The texts that mean null, in every column. A list that you give replaces the default list."""
    split: HeldOut | None = None
    """The sizes of the validation and test parts, as under [`data.split`](#datasplit), or a list of three
    shares for the train, validation and test rows. If unset, ctrflow holds out [as few rows as it
    needs](data.md#the-split), and at most a tenth for each part.
    """
    label_delay: Duration | None = None
    """How long a click may take to arrive. Rows within this time of the log's end are withheld, which needs
    `data.time`. If unset, no row is withheld.
    """
    max_bad_rows: NonNegativeInt = 0
    """The number of [bad rows](data.md#bad-rows) that may be set aside in a quarantine file. One more stops
    the run.
    """
    join: tuple[JoinConfig, ...] = ()
    """The [side tables](#datajoin) to join to the logs, in order. If unset, no table is joined."""
    events: dict[Text, EventsConfig] = Field(default_factory=dict)
    """The labels whose [clicks lie in files of their own](#dataevents), by the label's name. This needs
    `data.id` and `data.time`. If unset, every label is a column of the logs.
    """

    _time_format = field_validator("time_format")(check_time_format)

    @field_validator("label", mode="before")
    @classmethod
    def _one_name_or_several(cls, label: Any) -> Any:
        names = label if isinstance(label, list | tuple) else [label]
        if not names or not all(type(name) in (str, int, float) and name != "" for name in names):
            raise ValueError("give the name of a column, or a list of names such as [clicked, bought]")
        if len(set(map(str, names))) < len(names) or len(names) > MAX_LABELS:
            raise ValueError(f"list up to {MAX_LABELS} labels, and each of them once")
        return tuple(map(str, names)) if len(names) > 1 else str(names[0])

    @field_validator("nulls", mode="before")
    @classmethod
    def _null_texts(cls, values: Any) -> Any:
        return values if values is None or isinstance(values, dict) else _as_texts(values)

    @field_validator("positive", mode="before")
    @classmethod
    def _positive_texts(cls, values: Any) -> Any:
        if values is None:
            return None
        by_label = values if isinstance(values, dict) else {"": values}
        texts = {label: _as_texts(written) for label, written in by_label.items()}
        if not all(
            positives and all(type(text) in (str, int, float) and text != "" for text in positives)
            for positives in texts.values()
        ):
            raise ValueError('this cannot be empty. Give a value, a list of values, or a test such as ">=4"')
        return texts if isinstance(values, dict) else texts[""]

    @field_validator("split", mode="before")
    @classmethod
    def _three_shares(cls, split: Any) -> Any:
        if isinstance(split, dict | HeldOut | None):
            return split
        shares = split if isinstance(split, list | tuple) else []
        are_shares = len(shares) == 3 and all(isinstance(share, float) and share > 0 for share in shares)
        if not (are_shares and math.isclose(sum(shares), 1, abs_tol=1e-6)):
            raise ValueError(
                "give three shares (train, validation, test) that add up to 1, "
                "or durations, as in {validation: 1d, test: 1d}"
            )
        return {"validation": shares[1], "test": shares[2]}

    @model_validator(mode="after")
    def _events_fit(self) -> Self:
        for name in self.events:
            if name not in self.labels:
                raise ValueError(
                    f"events names {quote(name)}, which is no label. {suggest(name, self.labels)}"
                )
            if self.positive_of(name):
                raise ValueError(
                    f"positive cannot apply to {quote(name)}, since every row of its events is a click"
                )
        if self.events and not self.id:
            raise ValueError("events needs data.id, by which a click finds its row")
        if self.events and not self.time:
            raise ValueError("events needs data.time, at which a row's window begins")
        return self

    @model_validator(mode="after")
    def _durations_need_a_time(self) -> Self:
        if self.needs_clock and not self.time:
            raise ValueError("a duration in split or label_delay needs data.time")
        if not self.time and any(join.time for join in self.join):
            raise ValueError("a side table's time needs data.time, as of which each row is joined")
        return self

    @model_validator(mode="after")
    def _labels_fit(self) -> Self:
        if set(self.labels) & set(self.id):
            raise ValueError("the label cannot be a part of id, since a row keeps its id when a click comes")
        for name in self.positive if isinstance(self.positive, dict) else ():
            if name not in self.labels:
                raise ValueError(
                    f"positive names {quote(name)}, which is no label. {suggest(name, self.labels)}"
                )
        for label, condition in self.given.items():
            for name in (name for name in (label, condition) if name not in self.labels):
                raise ValueError(
                    f"given names {quote(name)}, which is no label. {suggest(name, self.labels)}"
                )
            if self.labels.index(condition) >= self.labels.index(label):
                raise ValueError(f"given: list {quote(condition)} before {quote(label)} in data.label")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the labels, of which the first is the main one."""
        return (self.label,) if isinstance(self.label, str) else self.label

    def positive_of(self, label: str) -> tuple[str, ...] | None:
        """Returns the values of a label that count as clicks, or None if the label is written as binary."""
        if isinstance(self.positive, dict):
            return self.positive.get(label)
        return self.positive if label == self.labels[0] else None

    @property
    def click_windows(self) -> dict[str, Duration]:
        """The window of each label under `events`."""
        return {label: events.window for label, events in self.events.items()}

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to the paths of the logs, side tables and click files."""
        joins = tuple(join.with_path(change) for join in self.join)
        events = {name: own.with_path(change) for name, own in self.events.items()}
        return self.with_path(change).model_copy(update={"join": joins, "events": events})

    @property
    def needs_clock(self) -> bool:
        """Whether the time column must hold real times. Otherwise any numbers that are in order will do."""
        return (
            bool(self.split and self.split.has_durations) or self.label_delay is not None or bool(self.events)
        )
