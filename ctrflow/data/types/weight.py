"""Sample weights: how much each row counts in the loss and the metrics."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.types.base import ColumnType
from ctrflow.data.types.number import cast_numbers, is_null, parse_number
from ctrflow.data.values.cells import (
    BadColumn,
    BadValue,
    Cells,
    each_distinct,
    refuse_nulls,
    single_values,
    text_of,
)
from ctrflow.data.values.columns import Column

MAX_WEIGHT = 1e15  # sums and squares of these stay finite in float32

_MISSING = "is no weight", "Give the row one, such as 1, or set such rows aside with data.max_bad_rows."


class WeightType(ColumnType):
    """The type of `data.weight`. The checked form is float32 without nulls."""

    def read_one(self, column: Column, value: object) -> float:
        return read_weight(column, value)

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        return to_weights(column, cells)


def read_weight(column: Column, value: object) -> float:
    """Returns one value as a weight from 0 to MAX_WEIGHT. A null raises BadValue."""
    text = text_of(value)
    number = parse_number(text)
    if is_null(column, text, number) or number != number:
        raise BadValue(*_MISSING)
    if number is None:
        raise BadValue("is not a number", "Fix the value, or name another column in data.weight.")
    if number < 0:
        raise BadValue("is a negative weight", "Write 0 for a row that should not count.")
    if number > MAX_WEIGHT:
        raise BadValue("is too large for a weight: the limit is 1e15", "Fix it, or scale all weights down.")
    return number


def to_weights(column: Column, cells: Cells) -> pa.Array:
    """Reads a column as `read_weight` would, into float32."""
    cells, weights = single_values(cells), None
    if not isinstance(cells, list):
        if pa.types.is_temporal(cells.type):
            raise BadColumn(f"this holds {cells.type}, not numbers.", "Name another column in data.weight.")
        weights = cast_numbers(cells, column.nulls)
    if weights is None or not _are_in_range(weights):
        weights = each_distinct(cells, partial(read_weight, column), pa.float64())
    refuse_nulls(weights, *_MISSING)
    return weights.cast(pa.float32())


def _are_in_range(weights: pa.Array) -> bool:
    return bool(
        pc.and_(pc.greater_equal(weights, 0), pc.less_equal(weights, MAX_WEIGHT)).true_count == len(weights)
    )
