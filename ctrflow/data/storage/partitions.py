"""Checked rows on disk, as numbered Arrow files (*partitions*) that are read by memory-mapping them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.sizes import row_bytes

PARTITION_ROWS = 131_072
PARTITION_BAG_IDS = 8 << 20  # long bags make partitions shorter
PARTITION_BYTES = 64 << 20  # and so do long ids
_ADDED = ".added"  # the suffix of the folder beside a partition that holds its added columns


def write_table(table: pa.Table, path: Path) -> None:
    """Writes a table as an uncompressed Arrow file of one batch."""
    batch = pa.record_batch([whole(column) for column in table.columns], table.column_names)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_table(path: Path) -> pa.Table:
    """Memory-maps an Arrow file, with any columns that were added to it at `added_columns_path`.

    The files must not be overwritten while the table is in use.
    """
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    for added in map(read_table, list_partitions(path.with_suffix(_ADDED))):
        table = pa.table([*table.columns, *added.columns], [*table.column_names, *added.column_names])
    return table


def added_columns_path(partition: Path, name: str) -> Path:
    """Returns where to write more columns for a partition's rows, which saves copying those that it has."""
    partition.with_suffix(_ADDED).mkdir(exist_ok=True)
    return partition.with_suffix(_ADDED) / f"{name}.arrow"


def list_partitions(folder: Path) -> list[Path]:
    """Returns the partitions in a folder, in order."""
    return sorted(folder.glob("*.arrow"))


def regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Cuts a stream of tables into partitions, whose sizes do not depend on how the stream was cut."""
    pending, sizes = None, np.empty((3, 0), np.int64)
    for table in tables:
        pending = table if pending is None else pa.concat_tables([pending, table])
        sizes = np.hstack([sizes, _sizes(table)])
        while (sizes.sum(axis=1) > _limits()).any():
            count = max(min(map(bisect_right, sizes.cumsum(axis=1), _limits())), 1)
            yield pending[:count]
            pending, sizes = pending[count:], sizes[:, count:]
    if pending:
        yield pending


class PartitionWriter:
    """Fills a new folder with whole partitions and pieces of them, in order. Small pieces are joined."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._count = folder, 0
        self._pieces: list[pa.Table] = []
        self._size = np.zeros(3, np.int64)

    def add(self, table: pa.Table) -> None:
        """Appends a piece. It should be `compact`, or its unused ids are stored too."""
        self._pieces.append(table)
        self._size += _sizes(table).sum(axis=1)
        if (2 * self._size >= _limits()).any():
            self.flush()

    def move_in(self, partition: Path) -> None:
        """Appends a whole partition, by moving its file."""
        self.flush()
        partition.rename(self._next_path())

    def flush(self) -> None:
        """Writes the pieces that are still in memory. Call this after the last piece."""
        if self._pieces:
            write_table(pa.concat_tables(self._pieces), self._next_path())
        self._pieces, self._size = [], np.zeros(3, np.int64)

    def _next_path(self) -> Path:
        self._count += 1
        return self._folder / f"{self._count - 1:06}.arrow"


def _sizes(table: pa.Table) -> np.ndarray:
    """Returns [3, rows]: what each row counts towards each of the `_limits`."""
    ones = np.ones(len(table), np.int64)
    lengths = (
        pc.list_value_length(column).to_numpy() for column in table.columns if pa.types.is_list(column.type)
    )
    return np.stack([ones, sum(lengths, 0 * ones), row_bytes(table)])


def _limits() -> np.ndarray:
    return np.array([PARTITION_ROWS, PARTITION_BAG_IDS, PARTITION_BYTES])
