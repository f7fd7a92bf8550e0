"""Turning checked rows back into raw values, such as a client would send."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.values.columns import Column


def plain_rows(table: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Returns numbers, text, lists of text and UTC times by column name, which check back to `table`."""
    # Where one column is read in two ways, its text keeps the most.
    chosen = {column.name: column for column in sorted(columns, key=lambda c: c.role == "categorical")}
    names = dict.fromkeys(column.name for column in columns)
    return pa.table({name: _plain(table[chosen[name].key], chosen[name]) for name in names})


def _plain(cells: pa.ChunkedArray, column: Column) -> pa.ChunkedArray:
    if column.role == "calendar":
        return pc.floor(pc.multiply(cells, 1e6)).cast(pa.int64()).cast(pa.timestamp("us", "UTC"))
    if column.role == "multi_hot":
        return cells.cast(pa.list_(pa.string()))
    return cells.cast(pa.string()) if pa.types.is_dictionary(cells.type) else cells
