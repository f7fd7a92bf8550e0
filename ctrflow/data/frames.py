"""Rows held in memory, as a checked table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.cells import Cells
from ctrflow.data.columns import Column, check, require
from ctrflow.errors import InputError

_SOURCE = "The input"


def read_rows(rows: Any, columns: Sequence[Column]) -> pa.Table:
    """Takes a list of records, a dict of columns, or a pandas, Polars or Arrow frame."""
    if isinstance(rows, list | tuple):
        raw = _from_records(rows, columns)
    else:
        if type(rows).__module__.startswith("pandas") and hasattr(rows, "columns"):
            names = list(rows.columns)
        elif isinstance(rows, Mapping):
            names = list(rows)
        elif hasattr(rows, "__arrow_c_stream__"):
            rows = pa.table(rows)
            names = rows.column_names
        else:
            kinds = "a list of records, a dict of columns, or a pandas, Polars or Arrow frame"
            raise InputError(f"Rows must be {kinds}, not a {type(rows).__name__}.")
        require(columns, [str(name) for name in names], _SOURCE)
        by_text = {str(name): name for name in names}
        raw = {column.name: _cells(rows[by_text[column.name]], column.name) for column in columns}
        lengths = {len(cells): name for name, cells in raw.items()}
        if len(lengths) > 1:
            listed = ", ".join(f"{name} has {length}" for length, name in lengths.items())
            raise InputError(f"{_SOURCE}'s columns differ in length: {listed}.")
    return check(raw, columns, _SOURCE)


def _from_records(records: Sequence[Any], columns: Sequence[Column]) -> dict[str, Cells]:
    names = {column.name for column in columns}
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"{_SOURCE}, row {index + 1}: a record maps columns to values; this does not.")
        # A missing key is more often a misspelling than a null, and would be scored without complaint.
        if not record.keys() >= names:
            require(columns, [str(name) for name in record], f"{_SOURCE}, row {index + 1},")
    return {name: [record[name] for record in records] for name in names}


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
