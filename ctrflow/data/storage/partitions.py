"""Checked rows on disk, as numbered Arrow files (*partitions*) with narrowed columns."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.arrow_files import read_table, write_table
from ctrflow.data.storage.narrowing import narrowed, widened
from ctrflow.data.storage.sizes import bytes_at_most, row_bytes
from ctrflow.threads import in_threads

PARTITION_FORMAT = 2  # a part of the split's key, so partitions of another format are made anew
PARTITION_ROWS = 131_072
PARTITION_BAG_IDS = 8 << 20  # long bags make partitions shorter
PARTITION_BYTES = 64 << 20  # and so do long ids
_ADDED = ".added"  # the suffix of the folder beside a partition that holds its added columns


def write_partition(table: pa.Table, path: Path) -> None:
    """Writes checked rows. They should be `compact`, or their unused ids are stored too."""
    write_table(narrowed(table), path)


def read_partition(path: Path, keys: Collection[str] | None = None) -> pa.Table:
    """Returns a partition's rows, with any columns that were added to it at `added_columns_path`.

    With `keys`, only those of its columns are read. The files must not be overwritten while the table is in
    use, since parts of it are memory-mapped.
    """
    return widened(read_narrowed(path, keys))


def read_narrowed(path: Path, keys: Collection[str] | None = None) -> pa.Table:
    """Returns what `read_partition` does, in the types that are stored. Nothing is copied."""
    table = read_table(path)
    for added in map(read_table, list_partitions(path.with_suffix(_ADDED))):
        table = pa.table([*table.columns, *added.columns], schema=pa.schema([*table.schema, *added.schema]))
    return table if keys is None else table.select([key for key in table.column_names if key in keys])


def read_partitions(paths: Sequence[Path], keys: Collection[str] | None = None) -> Iterator[pa.Table]:
    """Yields `read_partition` of each path in order, while threads read ahead."""
    return in_threads(lambda path: read_partition(path, keys), paths, most=4)


def partition_sizes(paths: Sequence[Path]) -> np.ndarray:
    """Returns [partitions] int64: how many rows each has."""
    return np.array([len(read_table(path)) for path in paths], np.int64)


def stored_bytes(partition: Path) -> int:
    """Returns the size of a partition's files."""
    return sum(path.stat().st_size for path in (partition, *list_partitions(partition.with_suffix(_ADDED))))


def added_columns_path(partition: Path, name: str) -> Path:
    """Returns where to write more columns for a partition's rows, which saves copying those that it has."""
    partition.with_suffix(_ADDED).mkdir(exist_ok=True)
    return partition.with_suffix(_ADDED) / f"{name}.arrow"


def list_partitions(folder: Path) -> list[Path]:
    """Returns the partitions in a folder, in order."""
    return sorted(folder.glob("*.arrow"))


def regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Cuts a stream of tables into partitions, whose sizes do not depend on how the stream was cut."""
    pending, size = None, np.zeros(3, np.int64)
    for table in tables:
        pending = table if pending is None else pa.concat_tables([pending, table])
        size += _size_at_most(table)
        while (is_over := size > _limits()).any():
            count = PARTITION_ROWS
            if is_over[1:].any():  # only then is each row measured
                ends = _row_sizes(pending).cumsum(axis=1)
                count, size = max(min(map(bisect_right, ends, _limits())), 1), ends[:, -1]
                if (size <= _limits()).all():
                    break
            yield pending[:count]
            pending = pending[count:]
            size = _size_at_most(pending)
    if pending:
        yield pending


class PartitionPlanner:
    """Numbers the partitions of a new folder, and joins small pieces of rows. The caller writes the files."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._count = folder, 0
        self._pieces: list[pa.Table] = []
        self._size = np.zeros(3, np.int64)

    def add(self, table: pa.Table) -> Iterator[tuple[pa.Table, Path]]:
        """Appends a piece. Yields the rows and the path of a partition, if the pieces fill half of one."""
        self._pieces.append(table)
        self._size += _size_at_most(table)
        if (2 * self._size >= _limits()).any():
            yield from self.flush()

    def move_in(self, partition: Path) -> Iterator[tuple[pa.Table, Path]]:
        """Appends a whole partition by moving its file, after a `flush`."""
        yield from self.flush()
        partition.rename(self._next_path())

    def flush(self) -> Iterator[tuple[pa.Table, Path]]:
        """Yields the waiting pieces as a partition, if there are any. Call this after the last piece."""
        pieces, self._pieces, self._size = self._pieces, [], np.zeros(3, np.int64)
        if pieces:
            yield pa.concat_tables(pieces), self._next_path()

    def _next_path(self) -> Path:
        self._count += 1
        return self._folder / f"{self._count - 1:06}.arrow"


def _bag_lengths(table: pa.Table) -> list[np.ndarray]:
    bags = (table[field.name] for field in table.schema if pa.types.is_list(field.type))
    return [pc.list_value_length(column).to_numpy() for column in bags]


def _row_sizes(table: pa.Table) -> np.ndarray:
    """Returns [3, rows]: what each row counts towards each of the `_limits`."""
    ones = np.ones(len(table), np.int64)
    return np.stack([ones, sum(_bag_lengths(table), 0 * ones), row_bytes(table)])


def _size_at_most(table: pa.Table) -> np.ndarray:
    """Returns [3]: a quick upper limit on the sums of `_row_sizes`."""
    return np.array([len(table), sum(int(own.sum()) for own in _bag_lengths(table)), bytes_at_most(table)])


def _limits() -> np.ndarray:
    return np.array([PARTITION_ROWS, PARTITION_BAG_IDS, PARTITION_BYTES])
