"""Reading rows that are held in memory, such as records or a data frame."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.readers.columnar import flat
from ctrflow.data.readers.json_lines import flatten
from ctrflow.data.values.cells import Cells
from ctrflow.data.values.checking import RawRows, check
from ctrflow.data.values.columns import Column, find_columns, require_columns
from ctrflow.data.values.packed_list import PackedList
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

SOURCE = "The input"  # stands in messages where a file's name would
# How Polars and pandas name a type that holds 16-bit or 32-bit floats. Arrow calls float32 just "float".
_NARROW_FLOATS = re.compile(r"[Ff]loat(16|32)|float[\[>]")


def read_rows(rows: Any, columns: Sequence[Column], optional: Sequence[Column] = ()) -> pa.Table:
    """Returns a checked table from a list of records, a dict of columns, or a pandas, Polars or Arrow frame.

    An `optional` column is in the table if the rows have it. The first bad value raises InputError.
    """
    names = [column.name for column in columns], [column.name for column in optional]
    raw = (from_records if isinstance(rows, list | tuple) else from_columns)(rows, *names)
    if len(lengths := set(map(len, raw.values()))) > 1:
        raise InputError(differing_lengths(raw))
    columns = [*columns, *(column for column in optional if column.name in raw)]
    return check(RawRows(raw, 1 + np.arange(*lengths)), columns, SOURCE, Quarantine()).table


def is_arrow(rows: Any) -> bool:
    """Returns whether `rows` is a frame that gives Arrow data, and is not from pandas."""
    return hasattr(rows, "__arrow_c_stream__") and not is_pandas(rows)


def is_pandas(rows: Any) -> bool:
    """Returns whether `rows` is a pandas frame, without importing pandas."""
    return type(rows).__module__.startswith("pandas") and hasattr(rows, "columns")


def differing_lengths(raw: Mapping[str, Cells]) -> str:
    """Returns the message for columns that differ in length."""
    lengths = {len(cells): name for name, cells in raw.items()}
    listed = ", ".join(f"{name} has {length}" for length, name in lengths.items())
    return f"{SOURCE}'s columns differ in length: {listed}."


def from_records(rows: Sequence[Any], wanted: Sequence[str], optional: Sequence[str]) -> dict[str, Cells]:
    """Returns the raw cells of a list of records: every wanted column, and the optional ones that occur."""
    names = _Names(wanted, optional)
    records = [names.match(record, row) for row, record in enumerate(rows, 1)]
    present = [name for name in optional if any(name in record for record in records)]
    return {name: [record.get(name) for record in records] for name in (*wanted, *present)}


class _Names:
    def __init__(self, wanted: Sequence[str], optional: Sequence[str]) -> None:
        self._wanted, self._optional = wanted, optional
        self._needed, self._known = frozenset(wanted), frozenset([*wanted, *optional])

    def match(self, record: Any, row: int) -> Mapping[str, Any]:
        """Returns the record keyed by our names, even if it nests its values or uses another letter case."""
        if not isinstance(record, dict | Mapping):
            raise InputError("a record maps columns to values; this does not.", file=SOURCE, row=row)
        if record.keys() >= self._needed and (not self._optional or record.keys() <= self._known):
            return record
        flat, source = flatten({str(key): value for key, value in record.items()}), f"{SOURCE}, row {row},"
        keys, values = list(flat), list(flat.values())
        # A missing key is more often a misspelling than a null, and would be scored without complaint.
        places = require_columns(self._wanted, keys, source, self._optional)
        places |= find_columns(self._optional, keys, source)
        return {name: values[place] for name, place in places.items()}


def from_columns(rows: Any, wanted: Sequence[str], optional: Sequence[str]) -> dict[str, Cells]:
    """Returns the raw cells of a frame or a dict: every wanted column, and the optional ones that it has."""
    if is_pandas(rows):
        names = list(rows.columns)
    elif isinstance(rows, Mapping):
        names = list(rows)
    elif is_arrow(rows):
        rows = flat(pa.table(rows))
        names = rows.column_names
    else:
        kinds = "a list of records, a dict of columns, or a pandas, Polars or Arrow frame"
        raise InputError(f"Rows must be {kinds}, not a {type(rows).__name__}.")
    texts = [str(name) for name in names]
    places = require_columns(wanted, texts, SOURCE, optional) | find_columns(optional, texts, SOURCE)
    return {name: _cells(rows[names[place]], name) for name, place in places.items()}


def _cells(values: Any, name: str) -> Cells:
    if (
        isinstance(values, str | bytes | Mapping)
        or not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
    ):
        raise InputError(
            "give a list of values, or [value] for all rows.",
            "For one record, pass [record].",
            file=SOURCE,
            column=name,
        )
    if isinstance(values, pa.Array | PackedList):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and values.ndim == 1:
        return pa.array(values)
    is_series = type(values).__module__.startswith(("pandas", "polars"))
    if is_series and (narrow := _narrow_floats(values)) is not None:
        return _cells(narrow, name)
    # Arrow would force mixed values into one type, and could round large integers on the way.
    return values.to_list() if hasattr(values, "to_list") else list(values)


def _narrow_floats(series: Any) -> pa.Array | pa.ChunkedArray | None:
    """Returns a pandas or Polars column as Arrow if it holds float32 or float16, even in lists, or else None.

    Python's floats would hide how few digits those have, so an id that has lost some would not be refused.
    """
    dtype = getattr(series, "dtype", None)
    if type(series).__module__.startswith("polars"):
        return series.to_arrow() if _NARROW_FLOATS.search(str(dtype)) else None
    categories = getattr(dtype, "categories", None)
    if type(categories).__name__ == "Float64Index":
        # pandas 1 widens float32 categories. They are told by the fact that each is exactly a float32.
        wide = np.asarray(categories)
        with np.errstate(over="ignore"):
            is_narrow = (wide.astype(np.float32) == wide).all()
        return pa.array(np.asarray(series, np.float32)) if is_narrow else None
    kind = str(dtype if categories is None else categories.dtype)
    if not _NARROW_FLOATS.search(kind):
        return None
    return pa.array(np.asarray(series, np.float32) if kind.startswith("Sparse") else series)
