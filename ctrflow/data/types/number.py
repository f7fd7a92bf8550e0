"""Numbers: the values of dense columns."""

import re
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.types.base import ColumnType, DriftKind, WireType
from ctrflow.data.values.cells import (
    BadColumn,
    BadValue,
    Cells,
    each_distinct,
    is_text,
    single_values,
    text_of,
    without_nulls,
)
from ctrflow.data.values.columns import Column
from ctrflow.errors import Remedy

MAX_MAGNITUDE = 1e38  # models work in float32

_WORDS = {"true": 1.0, "false": 0.0}
GAPS = "[ '\xa0\u202f\u2019]"  # a pattern for the characters that may separate thousands
_GROUPED = re.compile(rf"[+-]?\d{{1,3}}({GAPS}\d{{3}})+(\.\d*)?")


class NumberType(ColumnType):
    """The type of dense columns. The checked form is float64."""

    def read_one(self, column: Column, value: object) -> float | None:
        return read_number(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_numbers(column, cells)

    def wire_type(self, column: Column) -> WireType:
        return WireType(
            "FP64", {"description": "A number", "type": ["number", "string", "null"], "examples": [1.5]}
        )

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        values = np.asarray(cells.cast(pa.float32()).fill_null(np.nan), float)
        return super().drift_signals(cells) | {"values": values}


def read_number(column: Column, value: object) -> float | None:
    """Returns one value as a float, or None for a null."""
    if value is None:
        return None
    if (type(value) is float or type(value) is int) and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
        return None if value in numeric_nulls(column.nulls) else float(value)
    if not (text := text_of(value)) or text in column.nulls:
        return None
    if (number := parse_number(text)) is None:
        if text.lower() in map(str.lower, column.nulls):
            return None
        role = "vectors" if text.startswith("[") else "categorical"
        remedy = f"Fix the value, add it to data.nulls, or list {column.name} under {role}."
        raise BadValue("is not a number", Remedy(remedy, client="Send a number or null."))
    if abs(number) > MAX_MAGNITUDE:
        raise BadValue("is too large: the limit is 1e38", "Fix or empty it.")
    return None if number != number or number in numeric_nulls(column.nulls) else number


def parse_number(text: str) -> float | None:
    """Returns the number that a text spells, or None. True, false and spaced thousands are numbers too."""
    try:
        return None if "_" in text else float(text)
    except ValueError:
        text = text.replace("\u2212", "-")
        if _GROUPED.fullmatch(text) or re.fullmatch(r"-\d+(\.\d*)?", text):
            return float(re.sub(GAPS, "", text))
        return _WORDS.get(text.lower())


def is_null(column: Column, text: str, number: float | None) -> bool:
    """Returns whether a text means null in this column. `number` is what `parse_number` made of the text."""
    return not text or text in column.nulls or number in numeric_nulls(column.nulls)


def to_numbers(column: Column, cells: Cells) -> pa.Array:
    """Reads a column as `read_number` would, into float64."""
    cells = single_values(cells)
    if not isinstance(cells, list):
        if pa.types.is_temporal(cells.type):
            raise BadColumn(f"this holds {cells.type}, not numbers.", "List it under times.")
        numbers = cast_numbers(cells, column.nulls)
        if numbers is not None and (pa.types.is_integer(cells.type) or not _has_huge(numbers)):
            return numbers
    return each_distinct(cells, partial(read_number, column), pa.float64())


def _has_huge(numbers: pa.Array) -> bool:
    return bool(pc.greater(pc.abs(numbers), MAX_MAGNITUDE).true_count)


def cast_numbers(cells: pa.Array, nulls: tuple[str, ...]) -> pa.Array | None:
    """Returns the cells as float64 if every cell is null or a plain number, and otherwise None."""
    try:
        if pa.types.is_decimal(cells.type):  # Arrow's own cast to float is off by a last digit
            cells = cells.cast(pa.string())
        text = without_nulls(pc.ascii_trim_whitespace(cells), nulls) if is_text(cells) else cells
        numbers = text.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    is_none = pc.is_nan(numbers)
    if listed := numeric_nulls(nulls):
        is_none = pc.or_(is_none, pc.is_in(numbers, pa.array(list(listed))))
    return pc.if_else(is_none, None, numbers) if is_none.true_count else numbers


@lru_cache
def numeric_nulls(nulls: tuple[str, ...]) -> frozenset[float]:
    """Returns the numbers among the spellings of null, such as -999. These are null in numeric files too."""
    numbers = (parse_number(text) for text in nulls if text.lower() not in _WORDS)
    return frozenset(number for number in numbers if number is not None and number == number)
