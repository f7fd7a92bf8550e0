"""A bundle's tables on disk: in 32, 16 or 8 bits, and their partial sums, which are never rounded."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.manifest import Manifest, scales_file, sums_file, table_file
from ctrflow.config.schema import TableType
from ctrflow.errors import CtrflowError

_PIECE = 1 << 22  # values that are rounded at once


class StoredTable(NamedTuple):
    """Memory-mapped, so processes share it."""

    rows: np.ndarray  # [rows, dim] of float32, float16 or uint8
    scales: np.ndarray  # [rows, 2] float32, if uint8: a value is its byte * the first + the second
    sums: np.ndarray  # [sums, dim] float32. Their ids follow the rows'


def read_tables(folder: Path, manifest: Manifest) -> list[StoredTable]:
    def mapped(name: str) -> np.ndarray:
        is_there = name in manifest.sha256
        return np.asarray(np.load(folder / name, mmap_mode="r")) if is_there else np.empty(0, np.float32)

    files = (table_file, scales_file, sums_file)
    return [StoredTable(*(mapped(file(n)) for file in files)) for n in range(len(manifest.tables))]


def write_table(folder: Path, number: int, rows: np.ndarray, kind: TableType) -> None:
    """Also rounds the float32 `rows` in place, to the values that will be served."""
    if kind == "fp32":
        return np.save(folder / table_file(number), rows)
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
    np.save(folder / table_file(number), stored)
    if kind == "int8":
        np.save(folder / scales_file(number), scales)
