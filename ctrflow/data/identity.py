"""Telling rows apart by their values, for data that has no time column."""

from collections.abc import Sequence

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.columns import Column


def row_hashes(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """A uint64 for each checked row. Bundles store these, so the definition is part of their format:

    64-bit FNV-1a over the row's cells, in the order of their keys, with NUL between them. A null is empty,
    a number is its float32 bits as a decimal integer, and a bag is its ids with U+001F between them.
    """
    cells = [_text(table[key].combine_chunks()) for key in sorted(column.key for column in columns)]
    rows = pc.binary_join_element_wise(*cells, pa.scalar("\0", pa.large_string()), null_handling="replace")
    _, offsets, data = rows.buffers()
    return _fnv1a(np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(rows) + 1))


def _text(cells: pa.Array) -> pa.Array:
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float32()).view(pa.int32())  # the same after an export in single precision
    elif pa.types.is_list(cells.type):
        cells = pc.binary_join(cells, "\x1f")
    return cells.cast(pa.large_string())


@numba.njit(cache=True)
def _fnv1a(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
