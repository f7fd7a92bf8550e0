"""Reading typed tables, such as Parquet, ORC, Arrow or a query's result, as batches of raw cells."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.partitions import PARTITION_ROWS
from ctrflow.data.storage.sizes import slices
from ctrflow.data.values.checking import RawRows
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine

MAX_BATCH_ROWS = PARTITION_ROWS  # so that a batch often becomes a partition as it is
MAX_BATCH_VALUES = 8 << 20  # wide rows make batches shorter
MAX_BATCH_BYTES = 64 << 20  # and so do long texts and bags


class Tables(Protocol):
    """Typed rows. A struct's fields are columns of their own, with names such as `user.city`."""

    def names(self) -> list[str]:
        """Returns the names of all columns."""

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yields all rows in order, in tables that have at least these columns."""


class ColumnarFile:
    """Cuts a file's tables into batches of a bounded size, and numbers their rows.

    Hive calls a file's columns _col0, _col1 and so on. Those get the `given` names, if there are as many.
    """

    def __init__(self, source: Tables, given: Sequence[str] | None = None) -> None:
        self.source, self._stored = source, source.names()
        self.rows_before = 0  # of the source's first row
        is_unnamed = given and self._stored == [f"_col{place}" for place in range(len(given))]
        self.names = list(given if given and is_unnamed else self._stored)

    def batches(self, columns: dict[Column, int], quarantine: Quarantine) -> Iterator[RawRows]:
        """Yields the raw cells of `columns`, each of which is given with its index in `names`."""
        names, rows = (
            {column.name: self._stored[place] for column, place in columns.items()},
            self.rows_before,
        )
        chosen = sorted({*names.values()})
        for table in self.source.tables(chosen):
            for batch in flat(table).select(chosen).to_batches(batch_rows(len(chosen))):
                for piece in slices(pa.table(batch), MAX_BATCH_BYTES):
                    cells = {name: piece[actual].chunk(0) for name, actual in names.items()}
                    yield RawRows(cells, rows + 1 + np.arange(len(piece)))
                    rows += len(piece)


def batch_rows(columns: int) -> int:
    """Returns the most rows that a batch of this many columns may have."""
    return int(np.clip(MAX_BATCH_VALUES // max(columns, 1), 1, MAX_BATCH_ROWS))


def flat(table: pa.Table) -> pa.Table:
    """Returns the table with a column for each field of its structs."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def flat_names(schema: pa.Schema) -> list[str]:
    """Returns the names of the columns that `flat` gives."""
    return list(flat(pa.Table.from_batches([], schema)).column_names)


def top_names(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    """Returns the schema's own columns that hold these flat ones."""
    return [field.name for field in schema if set(flat_names(pa.schema([field]))) & set(names)]
