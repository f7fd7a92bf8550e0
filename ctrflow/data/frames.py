"""Converting between the data frames that users hold and Arrow tables."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.readers.frames import is_arrow, is_pandas
from ctrflow.data.values.cells import BadValue, text_of
from ctrflow.errors import quote

log = logging.getLogger(__name__)


def is_frame(value: Any) -> bool:
    """Returns whether `value` is a pandas, Polars or Arrow frame."""
    return is_pandas(value) or (is_arrow(value) and hasattr(value, "schema"))


def as_table(frame: Any) -> pa.Table:
    """Returns a frame as an Arrow table. The levels of a pandas index that have names become columns."""
    if not is_pandas(frame):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [*((name, frame.index.get_level_values(name).to_series()) for name in levels), *frame.items()]
    arrays, names = [], []
    for name, series in columns:
        if (array := _as_array(series)) is None:
            log.warning(
                "Warning: column %s is left out, since it holds objects. To use it, convert it to text.",
                quote(name),
            )
        else:
            arrays.append(array)
            names.append(str(name))
    return pa.table(arrays, names)


def column_names(frame: Any) -> list[str]:
    """Returns the names of a frame's columns."""
    return list(map(str, frame.column_names if hasattr(frame, "column_names") else frame.columns))


def as_frame(table: pa.Table, as_pandas: bool) -> Any:
    """Returns an Arrow table as a pandas frame, or else as a Polars frame."""
    if as_pandas:
        return table.to_pandas()
    import polars  # which scoring does not otherwise need

    return polars.from_arrow(table)


def _as_array(series: Any) -> pa.Array | None:
    """Converts a pandas column, or returns None if it holds Python objects that are no values.

    A column that mixes types, as `read_csv` can give, becomes text.
    """
    with suppress(pa.ArrowException, OverflowError, OSError):
        array = pa.array(series)
        pq.write_table(pa.table({"": array[:0]}), pa.MockOutputStream())
        return array
    with suppress(BadValue, pa.ArrowException):
        return pa.array(map(_as_text, series))
    return None


def _as_text(value: Any) -> list[Any] | str | None:
    if hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping):
        return list(map(_as_text, value))
    return text_of(value) or None
