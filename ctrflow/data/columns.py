"""The one checked form that raw columns take, whatever file or frame they came from."""

from collections.abc import Mapping, Sequence
from typing import Literal

import pyarrow as pa

from ctrflow.config.schema import FeaturesConfig
from ctrflow.data import ids, numbers
from ctrflow.data.cells import BadCell, Cells
from ctrflow.errors import InputError, quote, suggest
from ctrflow.records import Record


class Column(Record):
    """A raw column, and how to read it.

    Checked, a label is int8; a time and a dense column are float64; a categorical column is text; and a
    multi-hot column is a list of text. Only dense and categorical columns hold nulls.
    """

    name: str
    role: Literal["label", "time", "dense", "categorical", "multi_hot"]
    separator: str = "|"

    @property
    def key(self) -> str:
        """Its name in a checked table. One raw column can be both the time and a feature."""
        return f"{self.role}:{self.name}"


def feature_columns(features: FeaturesConfig) -> list[Column]:
    return [
        *(Column(name=name, role="dense") for name in features.dense),
        *(Column(name=name, role="categorical") for name in features.categorical),
        *(
            Column(name=name, role="multi_hot", separator=o.separator)
            for name, o in features.multi_hot.items()
        ),
    ]


def require(columns: Sequence[Column], present: Sequence[str], source: str) -> None:
    """Raise unless each column is present exactly once."""
    for column in columns:
        if column.name not in present:
            raise InputError(f"{source} has no column {quote(column.name)}. {suggest(column.name, present)}")
        if present.count(column.name) > 1:
            raise InputError(f"{source} has more than one column named {quote(column.name)}. Rename one.")


def check(raw: Mapping[str, Cells], columns: Sequence[Column], source: str, rows_before: int = 0) -> pa.Table:
    """Raw cells as a checked table. Rows in errors count from 1, after the header."""
    checked = {}
    for column in columns:
        try:
            checked[column.key] = _convert(raw[column.name], column)
        except BadCell as bad:
            row = rows_before + bad.index + 1
            is_header = bad.cause.startswith(quote(column.name))
            cause = "this row repeats the header. Remove it." if is_header else bad.cause
            raise InputError(f"{source}, row {row}, column {column.name}: {cause}") from None
    return pa.table(checked)


def _convert(cells: Cells, column: Column) -> pa.Array:
    match column.role:
        case "label":
            return numbers.to_labels(cells)
        case "time":
            return numbers.to_times(cells)
        case "dense":
            return numbers.to_numbers(cells, f"Fix the value, or list {column.name} under categorical.")
        case "categorical":
            return ids.to_ids(cells)
        case "multi_hot":
            return ids.to_bags(cells, column.separator)
