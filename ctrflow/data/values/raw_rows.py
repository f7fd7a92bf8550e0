"""Turning checked rows back into raw values, such as a client would send."""

from collections.abc import Sequence

import pyarrow as pa

from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column


def plain_rows(table: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Returns numbers, text, lists of text and UTC times by column name, which check back to `table`."""
    # Where one column is read in two ways, its text keeps the most.
    chosen = {column.name: column for column in sorted(columns, key=lambda c: c.role == "categorical")}
    names = dict.fromkeys(column.name for column in columns)
    return pa.table({name: type_of(chosen[name]).to_raw(table[chosen[name].key]) for name in names})
