"""The config's `data` section: where the rows are, how they are written, and how to split them."""

import codecs
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

Text = Annotated[str, Field(min_length=1)]

NULLS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N")
MAX_LABELS = 16
TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_UNITS = {
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hours?",
    "d": "d|days?",
    "w": "w|weeks?",
}


def listed(values: Any) -> Any:
    """One name will do for a list of one."""
    return () if values is None else [values] if isinstance(values, str) else values


Values = Annotated[tuple[Text, ...], Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(listed)]


class Duration(Settings):
    """Written as 90s, 30min, 6h, 1d or 2w."""

    seconds: PositiveFloat

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, text: Any) -> Any:
        if isinstance(text, dict | Duration):
            return text
        for unit, spellings in _UNITS.items():
            if match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?(?:{spellings})", str(text).strip()):
                return {"seconds": float(match[1]) * _SECONDS[unit]}
        raise ValueError(f"{quote(text)} is not a duration, such as 90s, 30min, 6h, 1d or 2w")


class HeldOut(Settings):
    """The size of the two later parts: a share of the rows, or a stretch of time. The rest trains."""

    validation: float | Duration = 0.1
    """The rows that pick the best weights: a share, or a duration."""
    test: float | Duration = 0.1
    """The newest rows, which the gate judges on: a share, or a duration."""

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
        return isinstance(self.validation, Duration) or isinstance(self.test, Duration)


def check_time_format(pattern: str | None) -> str | None:
    if pattern is not None and pattern not in TIME_UNITS:
        codes = re.findall("%(.?)", pattern.replace("%%", ""))
        if not codes or not set(codes) <= set("aAbBdfHIjmMpSyYzZ") or len(set(codes)) < len(codes):
            raise ValueError('give s, ms, us or ns, or a strptime pattern such as "%d/%m/%Y %H:%M"')
    return pattern


class FileFormat(Settings):
    """How files are written; what is unset is found from each file. `init` and `predict` have flags too."""

    format: Literal["auto", "csv", "tsv", "jsonl", "parquet", "criteo", "nvtabular"] = "auto"
    """`criteo` is Criteo's layout, and `nvtabular` is data that NVTabular has encoded. Among the others, a
    file's content decides.
    """
    columns: tuple[Text, ...] | None = Field(default=None, min_length=1)
    """The names, for a file without a header."""
    separator: Text | None = None
    """It is tried before the usual ones."""
    encoding: Text | None = None
    """The encoding of text files that are not Unicode, such as `cp1252`."""
    decimal: Literal[".", ","] | None = None
    """Decides what values such as `1.234` mean."""
    skip_rows: NonNegativeInt = 0
    """Lines above the table."""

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
        """These keys alone, from a section that has more."""
        return FileFormat(**{key: getattr(self, key) for key in FileFormat.model_fields})


class JoinConfig(FileFormat):
    """A [side table](data.md#side-tables)."""

    path: Text
    """As `data.path`."""
    key: Text
    """The column of the logs to join by."""
    table_key: Text | None = None
    """Its name in the table, if that differs."""
    take: tuple[Text, ...] | None = None
    """The columns that it gives; if unset, every feature that it has. Needed if the logs have one of them
    too.
    """
    bundle: bool = True
    """Whether the bundle carries it."""


def _as_texts(values: Any) -> list[Any]:
    """One value or several as a list, in which YAML's true and false are text again."""
    listed = values if isinstance(values, list | tuple) else [values]
    if None in listed:
        raise ValueError('put quotes around "null", or YAML takes it for no value')
    return [str(value).lower() if isinstance(value, bool) else value for value in listed]


class DataConfig(FileFormat):
    """Explained in [Your own data](data.md)."""

    path: Text
    """A file, folder, glob or fsspec URL. A local path counts from the config file."""
    label: Text | tuple[Text, ...]
    """The column to predict, or a list of [several](models.md#several-labels), of which the first is the main
    one.
    """
    positive: Values | dict[Text, Values] | None = None
    """The main label's values that are clicks, or a test such as `">=4"`. With several labels, it may also
    map each label to its own values.
    """
    weight: Text | None = None
    """A column of [sample weights](data.md#sample-weights)."""
    time: Text | None = None
    """The column to split by. It may also be a feature. If unset, rows are split in file order."""
    time_format: Text | None = None
    """Its unit (`s`, `ms`, `us`, `ns`) or its `strptime` pattern, where that is not recognised."""
    max_gap: Duration | None = None
    """A pause in the log of up to this long is never taken for a [wrong clock](data.md#wrong-clocks)."""
    id: Names = ()
    """The column or columns that make a row unique, by which [copies](data.md#copies-and-corrections) are
    found. If unset, a row is known by its features and its time.
    """
    nulls: tuple[Text, ...] = NULLS
    """The texts that mean null, in every column."""
    split: HeldOut = HeldOut()
    """Or three shares, for the train, validation and test rows: `[0.8, 0.1, 0.1]`."""
    label_delay: Duration | None = None
    """Rows this near the end of the log are withheld."""
    max_bad_rows: NonNegativeInt = 0
    """How many bad rows may go to the quarantine file."""
    join: tuple[JoinConfig, ...] = ()
    """Side tables."""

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
        texts = {label: _as_texts(own) for label, own in by_label.items()}
        if not all(
            own and all(type(text) in (str, int, float) and text != "" for text in own)
            for own in texts.values()
        ):
            raise ValueError('this cannot be empty. Give a value, a list of values, or a test such as ">=4"')
        return texts if isinstance(values, dict) else texts[""]

    @field_validator("split", mode="before")
    @classmethod
    def _three_shares(cls, split: Any) -> Any:
        if isinstance(split, dict | HeldOut):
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
    def _durations_need_a_time(self) -> Self:
        if self.needs_clock and not self.time:
            raise ValueError("a duration in split or label_delay needs data.time")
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
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the labels, of which the first is the main one."""
        return (self.label,) if isinstance(self.label, str) else self.label

    def positive_of(self, label: str) -> tuple[str, ...] | None:
        """The values of a label that count as clicks, or None if it is written as 0 and 1."""
        if isinstance(self.positive, dict):
            return self.positive.get(label)
        return self.positive if label == self.labels[0] else None

    @property
    def needs_clock(self) -> bool:
        """Whether times must be real ones, and not only in order."""
        return self.split.has_durations or self.label_delay is not None
