"""A bundle's embedding tables on disk. Rows have 32, 16 or 8 bits a value, and partial sums always 32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.format.copies import copy_file
from ctrflow.bundle.format.manifest import Manifest, scales_file, sums_file, table_file
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.sums import fill_sums
from ctrflow.config.schema import TableType
from ctrflow.errors import CtrflowError
from ctrflow.memory_maps import mapped, new_mapped
from ctrflow.stages import link

_PIECE = 1 << 22  # how many values are rounded at a time
LINKED_BYTES = 2 * 10**9  # a model whose float32 tables are larger gets hard links in place of copies
_NONE = np.empty(0, np.float32)  # stands for scales or sums that a table does not have


class StoredTable(NamedTuple):
    """One embedding table as it is served. The arrays are usually memory-mapped, so processes share them."""

    rows: np.ndarray  # [rows, dim] of float32, float16 or uint8
    scales: np.ndarray  # [rows, 2] float32 for uint8, or empty: a value is its byte * first + second
    sums: np.ndarray  # [sums, dim] float32, or empty. Sum n has the id len(rows) + n

    @property
    def size(self) -> int:
        """The table's size in bytes, without the sums."""
        return self.rows.nbytes + self.scales.nbytes

    def values(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows with these ids, as [ids, dim] float32."""
        rows = self.rows[ids].astype(np.float32, copy=False)
        return rows * self.scales[ids, :1] + self.scales[ids, 1:] if len(self.scales) else rows

    def with_sums(self, clusters: Clusters | None) -> "StoredTable":
        """Returns the table with the partial sums of `clusters`, or with no sums if that is None.

        If the bundle stores no sums for this table, they are computed now, in memory.
        """
        if clusters and not len(self.sums):
            sums = np.empty((clusters.sums, self.rows.shape[1]), np.float32)
            fill_sums(clusters, self.values, sums)
            return self._replace(sums=sums)
        return self if clusters else self._replace(sums=_NONE)


def read_tables(folder: Path, manifest: Manifest) -> list[StoredTable]:
    """Memory-maps all the tables of the bundle in `folder`, in the order of `manifest.tables`."""

    def read(name: str) -> np.ndarray:
        return mapped(folder / name) if name in manifest.sha256 else _NONE

    files = (table_file, scales_file, sums_file)
    return [StoredTable(*(read(file(n)) for file in files)) for n in range(len(manifest.tables))]


def rounded(rows: np.ndarray, kind: TableType) -> StoredTable:
    """Returns [rows, dim] float32 rows in the stored type `kind`.

    No row's rounding depends on another row.
    """
    if kind != "int8":
        return StoredTable(rows.astype(np.float16) if kind == "fp16" else rows, _NONE, _NONE)
    # Each row gets 256 even levels from its least to its greatest value, which is what the kernels expect.
    lowest = rows.min(axis=1, keepdims=True)
    scale = (rows.max(axis=1, keepdims=True) - lowest) / np.float32(255)
    codes = ((rows - lowest) / np.where(scale > 0, scale, 1)).round().clip(0, 255)
    return StoredTable(codes.astype(np.uint8), np.hstack([scale, lowest]), _NONE)


def needs_links(weights: Path) -> bool:
    """Whether the tables in a train stage's folder are too large to copy.

    A small model gets copies, since `onnx.load` refuses a file with a second link.
    """
    return sum(table.stat().st_size for table in weights.glob("*.npy")) > LINKED_BYTES


def write_table(
    folder: Path, number: int, trained: Path, kind: TableType, is_linked: bool = False
) -> StoredTable:
    """Writes table `number` to `folder` as `kind`, from the float32 file `trained`, and returns it mapped.

    Rounding takes a piece at a time, so the table need not fit in memory. In fp32, a table that
    `is_linked` is a hard link to the trained file.
    """
    path, rows = folder / table_file(number), np.load(trained, mmap_mode="r")
    if kind == "fp32":
        (link if is_linked else copy_file)(trained, path)
        return StoredTable(mapped(path), _NONE, _NONE)
    step, scales = _PIECE // rows.shape[1], folder / scales_file(number)
    with (
        _filling(path, rows.shape, np.float16 if kind == "fp16" else np.uint8) as stored,
        _filling(scales, (len(rows), 2), np.float32) if kind == "int8" else nullcontext() as pairs,
    ):
        for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
            if kind == "fp16" and np.abs(rows[piece]).max() > np.finfo(np.float16).max:
                raise CtrflowError(f"Table {number} has values too large for serving.tables: fp16. Use int8.")
            stored[piece], piece_pairs, _ = rounded(rows[piece], kind)
            if pairs is not None:
                pairs[piece] = piece_pairs
    return StoredTable(mapped(path), mapped(scales) if kind == "int8" else _NONE, _NONE)


def write_sums(folder: Path, number: int, table: StoredTable, clusters: Clusters) -> StoredTable:
    """Writes a table's partial sums to `folder`, and returns the table with them.

    The sums are made from the stored, rounded rows, so they always match the rows that are served.
    """
    path = folder / sums_file(number)
    with _filling(path, (clusters.sums, table.rows.shape[1]), np.float32) as sums:
        fill_sums(clusters, table.values, sums)
    return table._replace(sums=mapped(path))


@contextmanager
def _filling(path: Path, shape: tuple[int, ...], dtype: type) -> Iterator[np.ndarray]:
    """Yields a new memory-mapped .npy file to fill, and flushes it afterwards."""
    array = new_mapped(path, shape, dtype)
    yield array
    array.flush()  # the system cannot turn dirty pages into huge pages
