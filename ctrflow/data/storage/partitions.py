"""Checked rows on disk, as numbered Arrow files (*partitions*) with narrowed columns."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.arrow_files import read_table, write_table
from ctrflow.data.storage.narrowing import narrowed, widened
from ctrflow.data.storage.sizes import bytes_at_most, row_bytes
from ctrflow.stages import start_flushing
from ctrflow.threads import in_threads

PARTITION_ROWS = 131_072
PARTITION_BAG_IDS = 8 << 20  # long bags make partitions shorter
PARTITION_BYTES = 64 << 20  # and so do long ids
_COPIED_TOGETHER = 8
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


def copy_columns(
    paths: Sequence[Path], keys: Collection[str], folder: Path
) -> Callable[[], Iterator[pa.Table]]:
    """Copies a few columns of numbers to a new folder, for many quick passes. Each call of the result is one.

    The copies are not narrowed, and each has the rows of several partitions.
    """
    folder.mkdir()

    def copy(first: int) -> Path:
        tables = [read_partition(path, keys) for path in paths[first : first + _COPIED_TOGETHER]]
        write_table(pa.concat_tables(tables), target := folder / f"{first}.arrow")
        return target

    return partial(map, read_table, list(in_threads(copy, range(0, len(paths), _COPIED_TOGETHER), most=4)))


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
            rows = PARTITION_ROWS
            if is_over[1:].any():  # only then is each row measured
                ends = _row_sizes(pending).cumsum(axis=1)
                rows, size = max(min(map(bisect_right, ends, _limits())), 1), ends[:, -1]
                if (size <= _limits()).all():
                    break
            yield pending[:rows]
            pending = pending[rows:]
            size = _size_at_most(pending)
    if pending:
        yield pending


class PartitionWriter:
    """Adds whole partitions and pieces of them to a folder, in order. Small pieces are joined.

    The files' names begin with `prefix`, so that several writers can fill one folder.
    """

    def __init__(self, folder: Path, prefix: str) -> None:
        self._paths = (folder / f"{prefix}-{number:06}.arrow" for number in count())
        self._pieces: list[pa.Table] = []
        self._size = np.zeros(3, np.int64)

    def add(self, table: pa.Table) -> None:
        """Appends a piece. It should be `compact`, or its unused ids are stored too."""
        size = _size_at_most(table)
        if (self._size + size > _limits()).any():
            self.flush()
        self._pieces.append(table)
        self._size += size

    def move_in(self, partition: Path) -> None:
        """Appends a whole partition, by moving its file."""
        self.flush()
        partition.rename(next(self._paths))

    def flush(self) -> None:
        """Writes the pieces that are still in memory. Call this after the last piece."""
        if self._pieces:
            write_partition(pa.concat_tables(self._pieces), path := next(self._paths))
            start_flushing(path)
        self._pieces, self._size = [], np.zeros(3, np.int64)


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
