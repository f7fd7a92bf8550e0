"""Rows held in memory, checked: as a table, or for a few records as plain values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.cells import BadValue, Cells, show
from ctrflow.data.checking import READINGS, RawRows, check
from ctrflow.data.columns import Column, find_columns, require_columns
from ctrflow.data.json_lines import flatten
from ctrflow.data.quarantine import Quarantine
from ctrflow.errors import InputError

_SOURCE = "The input"


def read_rows(rows: Any, columns: Sequence[Column], optional: Sequence[Column] = ()) -> pa.Table:
    """Takes a list of records, a dict of columns, or a pandas, Polars or Arrow frame.

    An `optional` column is in the table if the rows have it.
    """
    wanted = [column.name for column in columns]
    raw: dict[str, Cells]
    if isinstance(rows, list | tuple):
        names = _Names(wanted, [column.name for column in optional])
        records = [names.match(record, row) for row, record in enumerate(rows, 1)]
        present = [c.name for c in optional if any(c.name in record for record in records)]
        raw = {name: [record.get(name) for record in records] for name in (*wanted, *present)}
    else:
        raw = _from_columns(rows, wanted, [column.name for column in optional])
    count = len(next(iter(raw.values())))
    columns = [*columns, *(column for column in optional if column.name in raw)]
    return check(RawRows(raw, 1 + np.arange(count)), columns, _SOURCE, Quarantine()).table


class RecordReader:
    """Checks one record at a time, without the cost of making arrays."""

    def __init__(self, columns: Sequence[Column], optional: Sequence[Column] = ()) -> None:
        self._names = _Names([c.name for c in columns], [c.name for c in optional])
        self._steps = [(c.key, c.name, READINGS[c.role].one, c) for c in (*columns, *optional)]

    def read(self, record: Any, row: int) -> dict[str, Any]:
        """Checked values by column key."""
        get, checked = self._names.match(record, row).get, {}
        try:
            for key, name, read, column in self._steps:
                checked[key] = read(column, get(name))
        except BadValue as bad:
            raise InputError(f"{_SOURCE}, row {row}, column {name}: {show(get(name))} {bad}") from None
        return checked


class _Names:
    def __init__(self, wanted: Sequence[str], optional: Sequence[str]) -> None:
        self._wanted, self._optional = wanted, optional
        self._needed, self._known = frozenset(wanted), frozenset([*wanted, *optional])

    def match(self, record: Any, row: int) -> Mapping[str, Any]:
        """The record, with its values also under our names, if it nests them or uses another letter case."""
        if not isinstance(record, dict | Mapping):
            raise InputError(f"{_SOURCE}, row {row}: a record maps columns to values; this does not.")
        if record.keys() >= self._needed and (not self._optional or record.keys() <= self._known):
            return record
        flat, source = flatten({str(key): value for key, value in record.items()}), f"{_SOURCE}, row {row},"
        keys, values = list(flat), list(flat.values())
        # A missing key is more often a misspelling than a null, and would be scored without complaint.
        places = require_columns(self._wanted, keys, source) | find_columns(self._optional, keys, source)
        return {name: values[place] for name, place in places.items()}


def _from_columns(rows: Any, wanted: Sequence[str], optional: Sequence[str]) -> dict[str, Cells]:
    if type(rows).__module__.startswith("pandas") and hasattr(rows, "columns"):
        names = list(rows.columns)
    elif isinstance(rows, Mapping):
        names = list(rows)
    elif hasattr(rows, "__arrow_c_stream__"):
        rows = pa.table(rows)
        while any(map(pa.types.is_struct, rows.schema.types)):
            rows = rows.flatten()
        names = rows.column_names
    else:
        kinds = "a list of records, a dict of columns, or a pandas, Polars or Arrow frame"
        raise InputError(f"Rows must be {kinds}, not a {type(rows).__name__}.")
    texts = [str(name) for name in names]
    places = require_columns(wanted, texts, _SOURCE) | find_columns(optional, texts, _SOURCE)
    raw = {name: _cells(rows[names[place]], name) for name, place in places.items()}
    lengths = {len(cells): name for name, cells in raw.items()}
    if len(lengths) > 1:
        listed = ", ".join(f"{name} has {length}" for length, name in lengths.items())
        raise InputError(f"{_SOURCE}'s columns differ in length: {listed}.")
    return raw


def _cells(values: Any, name: str) -> Cells:
    if (
        isinstance(values, str | bytes | Mapping)
        or not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
    ):
        raise InputError(f"{_SOURCE}, column {name}: give a list of values. For one row, pass [record].")
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and values.ndim == 1:
        return pa.array(values)
    # Arrow would force mixed values into one type, and could round large integers on the way.
    return values.to_list() if hasattr(values, "to_list") else list(values)
