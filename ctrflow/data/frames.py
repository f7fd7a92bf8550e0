"""Converting between the data frames that users hold and Arrow tables."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ctrflow.data.readers.frames import is_arrow, is_pandas
from ctrflow.data.values.cells import BadValue, text_of
from ctrflow.errors import InputError


def is_frame(value: Any) -> bool:
    """Returns whether `value` is a pandas, Polars or Arrow frame."""
    return is_pandas(value) or (is_arrow(value) and hasattr(value, "schema"))


def as_table(frame: Any) -> pa.Table:
    """Returns a frame as an Arrow table. The levels of a pandas index that have names become columns."""
    if not is_pandas(frame):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [*((name, frame.index.get_level_values(name).to_series()) for name in levels), *frame.items()]
    return pa.table([_as_array(*column) for column in columns], [str(name) for name, _ in columns])


def as_frame(table: pa.Table, as_pandas: bool) -> Any:
    """Returns an Arrow table as a pandas frame, or else as a Polars frame."""
    if as_pandas:
        return table.to_pandas()
    import polars  # which scoring does not otherwise need

    return polars.from_arrow(table)


def _as_array(name: object, series: Any) -> pa.Array:
    """Converts a pandas column. One that mixes types, as `read_csv` can give, becomes text."""
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        try:
            return pa.array(map(_as_text, series))
        except (BadValue, pa.ArrowException):
            raise InputError(
                "this holds Python objects, or a mix of lists and single values.",
                "Convert the column, or drop it.",
                file="The data frame",
                column=str(name),
            ) from None


def _as_text(value: Any) -> list[Any] | str | None:
    if hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping):
        return list(map(_as_text, value))
    return text_of(value) or None
