"""Parquet, as batches of raw cells."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.checking import RawRows
from ctrflow.data.columns import SINGLE_IDS, Column
from ctrflow.data.locations import DataFile
from ctrflow.data.quarantine import Quarantine

MAX_BATCH_ROWS = 1 << 18
MAX_BATCH_VALUES = 8 << 20  # long bags and wide rows make batches shorter
# Past this, a row group's dictionary could hold much of a column of ids.
MAX_DICTIONARY_GROUP_ROWS = 1 << 20


class ParquetFile:
    """Structs give columns such as `user.city`."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        with file.seekable() as source:
            self.names = _flat(pq.read_schema(source).empty_table()).column_names

    def batches(self, columns: dict[Column, int], quarantine: Quarantine) -> Iterator[RawRows]:
        names = {column.name: self.names[place] for column, place in columns.items()}
        ids = [names[column.name] for column in columns if column.role in SINGLE_IDS]
        with self._file.seekable() as source:
            footer = pq.read_metadata(source)
            groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
            is_small = all(group.num_rows <= MAX_DICTIONARY_GROUP_ROWS for group in groups)
            leaves = {footer.schema.column(number).path for number in range(footer.num_columns)}
            reader = pq.ParquetFile(
                source,
                metadata=footer,
                read_dictionary=[name for name in ids if name in leaves and is_small],
                buffer_size=1 << 20,
                pre_buffer=False,
            )
            rows = 0
            for number, group in enumerate(groups):
                values = sum(group.column(n).num_values for n in range(group.num_columns))
                size = int(np.clip(MAX_BATCH_VALUES * group.num_rows // max(values, 1), 1, MAX_BATCH_ROWS))
                for batch in filter(len, reader.iter_batches(size, [number], sorted({*names.values()}))):
                    table = _flat(pa.table(batch))
                    cells = {name: table[actual].chunk(0) for name, actual in names.items()}
                    yield RawRows(cells, rows + 1 + np.arange(len(batch)))
                    rows += len(batch)


def _flat(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table
