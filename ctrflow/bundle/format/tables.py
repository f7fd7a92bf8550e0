"""A bundle's tables on disk: in 32, 16 or 8 bits, and their partial sums, which are never rounded."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.format.manifest import Manifest, scales_file, sums_file, table_file
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.sums import fill_sums
from ctrflow.config.schema import TableType
from ctrflow.errors import CtrflowError
from ctrflow.memory_maps import mapped, new_mapped
from ctrflow.stages import link

_PIECE = 1 << 22  # values that are rounded at once
LINKED_BYTES = 2 * 10**9
_NONE = np.empty(0, np.float32)


class StoredTable(NamedTuple):
    """Memory-mapped, so processes share it."""

    rows: np.ndarray  # [rows, dim] of float32, float16 or uint8
    scales: np.ndarray  # [rows, 2] float32, if uint8: a value is its byte * the first + the second
    sums: np.ndarray  # [sums, dim] float32. Their ids follow the rows'

    @property
    def size(self) -> int:
        """In bytes, without the sums."""
        return self.rows.nbytes + self.scales.nbytes

    def values(self, ids: np.ndarray) -> np.ndarray:
        """Of some rows, in float32."""
        rows = self.rows[ids].astype(np.float32, copy=False)
        return rows * self.scales[ids, :1] + self.scales[ids, 1:] if len(self.scales) else rows

    def with_sums(self, clusters: Clusters | None) -> "StoredTable":
        """Those of the clusters, or none. Sums that are not stored are made now, from these rows."""
        if clusters and not len(self.sums):
            fill_sums(
                clusters, self.values, sums := np.empty((clusters.sums, self.rows.shape[1]), np.float32)
            )
            return self._replace(sums=sums)
        return self if clusters else self._replace(sums=_NONE)


def read_tables(folder: Path, manifest: Manifest) -> list[StoredTable]:
    def read(name: str) -> np.ndarray:
        return mapped(folder / name) if name in manifest.sha256 else _NONE

    files = (table_file, scales_file, sums_file)
    return [StoredTable(*(read(file(n)) for file in files)) for n in range(len(manifest.tables))]


def rounded(rows: np.ndarray, kind: TableType) -> StoredTable:
    """Float32 rows as they are stored. Each is rounded by itself."""
    if kind != "int8":
        return StoredTable(rows.astype(np.float16) if kind == "fp16" else rows, _NONE, _NONE)
    # 256 even levels from each row's least to its greatest value, as the kernels read them
    lowest = rows.min(axis=1, keepdims=True)
    scale = (rows.max(axis=1, keepdims=True) - lowest) / np.float32(255)
    codes = ((rows - lowest) / np.where(scale > 0, scale, 1)).round().clip(0, 255)
    return StoredTable(codes.astype(np.uint8), np.hstack([scale, lowest]), _NONE)


def write_table(folder: Path, number: int, trained: Path, kind: TableType) -> StoredTable:
    """From a file of float32 rows, a piece at a time. In fp32, a large model links the file itself.

    A small one copies it, since `onnx.load` refuses a file with a second link.
    """
    path, rows = folder / table_file(number), np.load(trained, mmap_mode="r")
    if kind == "fp32":
        size = sum(table.stat().st_size for table in trained.parent.glob("*.npy"))
        (link if size > LINKED_BYTES else shutil.copyfile)(trained, path)
        return StoredTable(mapped(path), _NONE, _NONE)
    step, scales = _PIECE // rows.shape[1], folder / scales_file(number)
    with (
        _filling(path, rows.shape, np.float16 if kind == "fp16" else np.uint8) as stored,
        _filling(scales, (len(rows), 2), np.float32) if kind == "int8" else nullcontext() as pairs,
    ):
        for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
            if kind == "fp16" and np.abs(rows[piece]).max() > np.finfo(np.float16).max:
                raise CtrflowError(f"Table {number} has values too large for serving.tables: fp16. Use int8.")
            stored[piece], own_pairs, _ = rounded(rows[piece], kind)
            if pairs is not None:
                pairs[piece] = own_pairs
    return StoredTable(mapped(path), mapped(scales) if kind == "int8" else _NONE, _NONE)


def write_sums(folder: Path, number: int, table: StoredTable, clusters: Clusters) -> StoredTable:
    """Of the rows as they were written, so that no other weights can get in between."""
    with _filling(
        path := folder / sums_file(number), (clusters.sums, table.rows.shape[1]), np.float32
    ) as sums:
        fill_sums(clusters, table.values, sums)
    return table._replace(sums=mapped(path))


@contextmanager
def _filling(path: Path, shape: tuple[int, ...], dtype: type) -> Iterator[np.ndarray]:
    yield (array := new_mapped(path, shape, dtype))
    array.flush()  # pages that are still dirty cannot become huge ones
