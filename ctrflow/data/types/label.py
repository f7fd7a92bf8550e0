"""Binary labels, such as whether a row was clicked."""

import operator
import re
from functools import partial

import pyarrow as pa

from ctrflow.data.types.base import ColumnType
from ctrflow.data.types.number import is_null, parse_number
from ctrflow.data.values.cells import (
    BadValue,
    Cells,
    each_distinct,
    refuse_nulls,
    single_values,
    text_of,
)
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import Remedy

# A non-click that was written as -1. The file's reader turns it into 0, and refuses a file that has both.
MINUS_ONE = -1

_WORDS = {"yes": 1, "y": 1, "t": 1, "no": 0, "n": 0, "f": 0}
_COMPARISON = re.compile(r"(>=|<=|>|<)\s*(-?\d+(?:\.\d+)?)")
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_SEND_A_LABEL = "Send 1 for a click and 0 for none."
_NO_LABEL = (
    "is not a binary label",
    Remedy("Write 1 for a click and 0 for none, or name the clicks in data.positive.", client=_SEND_A_LABEL),
)
_MISSING = (
    "is not a binary label",
    Remedy("Give the row one, or set such rows aside with data.max_bad_rows.", client=_SEND_A_LABEL),
)


class LabelType(ColumnType):
    """The type of label columns. The checked form is int8, and only the main label may not hold nulls."""

    def read_one(self, column: Column, value: object) -> int | None:
        return read_label(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_labels(column, cells)


def read_label(column: Column, value: object) -> int | None:
    """Returns 1 for a click, and 0 or MINUS_ONE for a non-click. A null main label raises BadValue."""
    text = text_of(value)
    number = parse_number(text)
    if is_null(column, text, number) and text not in (column.positive or ()):
        if column.nullable:
            return None
        raise BadValue(*_MISSING)
    if column.positive is not None:
        return int(any(_is_match(text, number, positive) for positive in column.positive))
    if number is not None and number in (0, 1, MINUS_ONE):
        return int(number)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    raise BadValue(*_NO_LABEL)


def to_labels(column: Column, cells: Cells) -> pa.Array:
    """Reads a column as `read_label` would, into int8."""
    labels = each_distinct(single_values(cells), partial(read_label, column), pa.int8())
    if not column.nullable:
        refuse_nulls(labels, *_MISSING)
    return labels


def _is_match(text: str, number: float | None, positive: str) -> bool:
    """Returns whether a value matches one entry of data.positive, which is a value or a test such as >=4."""
    # Exports differ in letter case and in a closing full stop, and a near miss would be a silent non-click.
    if fold(text).rstrip(".") == fold(positive).rstrip("."):
        return True
    if comparison := _COMPARISON.fullmatch(positive):
        if number is None or number != number:
            raise BadValue(f"is not a number, which data.positive needs to test for {positive}")
        return bool(_OPERATORS[comparison[1]](number, float(comparison[2])))
    return number is not None and number == parse_number(positive)
