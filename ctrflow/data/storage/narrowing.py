"""Storing each column of a table in the narrowest type that holds its values exactly.

Checked numbers are float64 and a dictionary's indices are int32, but most counts and indices of one partition
fit in one or two bytes. Unlike compressed columns, narrow ones can be read singly, at the speed of a copy.
"""

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.gathering import filled
from ctrflow.jit import jit

_WIDE = b"wide"  # the key in a narrowed field's metadata, whose value names the type that it had
_INTEGERS = [np.iinfo(kind) for kind in (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32)]


def narrowed(table: pa.Table) -> pa.Table:
    """Returns the table with narrow columns, from which `widened` restores every bit."""
    fields, columns = [], []
    for field, cells in zip(table.schema, map(whole, table.columns), strict=True):
        if field.type in (pa.float64(), pa.int64()):
            kind = _narrowest(filled(cells, np.float64))
            field = field.with_type(kind or field.type).with_metadata({_WIDE: str(field.type)})
        elif _holds_ids(field.type):
            size = len((cells.values if pa.types.is_list(field.type) else cells).dictionary)
            field = field.with_type(_with_indices(field.type, _integer_type(0, size - 1)))
        fields.append(field)
        columns.append(cells.cast(field.type, safe=False))
    return pa.table(columns, schema=pa.schema(fields))


def widened(table: pa.Table) -> pa.Table:
    """Returns the columns of a `narrowed` table in their own types."""
    columns = []
    for field, cells in zip(table.schema, table.columns, strict=True):
        if field.metadata:
            cells = cells.cast(field.metadata[_WIDE].decode(), safe=False)
        elif _holds_ids(field.type):
            cells = cells.cast(_with_indices(field.type, pa.int32()), safe=False)
        columns.append(cells)
    return pa.table(columns, table.column_names) if columns else table


def _holds_ids(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind.value_type if pa.types.is_list(kind) else kind))


def _with_indices(kind: pa.DataType, indices: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_with_indices(kind.value_type, indices))
    return pa.dictionary(indices, kind.value_type)


def _integer_type(low: float, high: float) -> pa.DataType:
    return next(pa.from_numpy_dtype(own.dtype) for own in _INTEGERS if own.min <= low and high <= own.max)


def _narrowest(values: np.ndarray) -> pa.DataType | None:
    low, high, are_int32, are_float32 = _survey(values)
    return _integer_type(low, high) if are_int32 else pa.float32() if are_float32 else None


@jit(nogil=True)
def _survey(values: np.ndarray) -> tuple[int, int, bool, bool]:
    """Returns the range of the values as int32, and whether int32, and float32, holds every bit of each.

    NaN stands for a null here, since checked columns hold none. A large int64 has been rounded to float64
    already, so from 2^53 on no value counts as a float32.
    """
    low, high, are_int32, are_float32 = np.int32(0), np.int32(0), True, True
    for row in range(len(values)):
        value = np.float64(values[row] if values[row] == values[row] else 0)
        number = np.int32(value if abs(value) < 2.0**31 else 0)
        low, high = min(low, number), max(high, number)
        are_int32 &= np.float64(number).view(np.int64) == value.view(np.int64)  # which is false for -0.0
        are_float32 &= (np.float32(value) == value) & (abs(value) < 2.0**53)
    return int(low), int(high), are_int32, are_float32
