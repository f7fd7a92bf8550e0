"""A bundle's tables on disk: in 32, 16 or 8 bits, and their partial sums, which are never rounded."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.manifest import Manifest, scales_file, sums_file, table_file
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.sums import fill_sums
from ctrflow.config.schema import TableType
from ctrflow.errors import CtrflowError
from ctrflow.mapping import mapped

_PIECE = 1 << 22  # values that are rounded at once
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


def _store(path: Path, rows: np.ndarray) -> np.ndarray:
    with path.open("wb") as file:
        np.save(file, rows)
        file.flush()
        os.fsync(file.fileno())  # pages that are still dirty cannot become huge ones
    return mapped(path)


def write_table(folder: Path, number: int, rows: np.ndarray, kind: TableType) -> StoredTable:
    """Also rounds the float32 `rows` in place, to the values that will be served."""
    if kind == "fp32":
        return StoredTable(_store(folder / table_file(number), rows), _NONE, _NONE)
    stored = np.empty(rows.shape, np.float16 if kind == "fp16" else np.uint8)
    scales, step = np.empty((len(rows), 2), np.float32), _PIECE // rows.shape[1]
    for start in range(0, len(rows), step):
        values, codes = rows[start : start + step], stored[start : start + step]
        if kind == "fp16":
            if np.abs(values).max() > np.finfo(np.float16).max:
                raise CtrflowError(f"Table {number} has values too large for serving.tables: fp16. Use int8.")
            codes[:] = values
            values[:] = codes
        else:  # 256 even levels from each row's least to its greatest value, as the kernels read them
            lowest = values.min(axis=1, keepdims=True)
            scale = (values.max(axis=1, keepdims=True) - lowest) / np.float32(255)
            codes[:] = ((values - lowest) / np.where(scale > 0, scale, 1)).round().clip(0, 255)
            values[:], scales[start : start + step] = codes * scale + lowest, np.hstack([scale, lowest])
    if kind == "int8":
        np.save(folder / scales_file(number), scales)
    return StoredTable(
        _store(folder / table_file(number), stored), scales if kind == "int8" else _NONE, _NONE
    )


def write_sums(folder: Path, number: int, table: StoredTable, clusters: Clusters) -> StoredTable:
    """Of the rows as they were written, so that no other weights can get in between."""
    return table._replace(sums=_store(folder / sums_file(number), table.with_sums(clusters).sums))
