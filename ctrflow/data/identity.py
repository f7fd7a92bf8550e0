"""Telling rows apart by their values, for data that has no time column."""

from collections.abc import Sequence

import numba
import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.dictionaries import positions, whole
from ctrflow.data.hashing import text_buffers


def row_hashes(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """A uint64 for each checked row. Bundles store these, so the definition is part of their format.

    It is `mix` over the row's cells, from 0, in order of role and then name. An id is the 64-bit FNV-1a of
    its text, and a null id is 0. A number is its float32 bits, and a null is NaN. A bag is `mix` over its
    ids, from 0.
    """
    hashes = np.zeros(len(table), np.uint64)
    for column in sorted(columns, key=lambda column: (column.role, column.name)):
        hashes = mix(hashes, _cell_hashes(whole(table[column.key])))
    return hashes


@numba.njit(cache=True, nogil=True)
def mix(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    product = ((state ^ value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ product >> np.uint64(32)


def _cell_hashes(cells: pa.Array) -> np.ndarray:
    if pa.types.is_list(cells.type):
        offsets = cells.offsets.to_numpy()
        return _mix_bags(_cell_hashes(cells.flatten()), offsets - offsets[0])
    if pa.types.is_dictionary(cells.type):
        return np.append(_fnv1a(*text_buffers(cells.dictionary)), np.uint64(0))[positions(cells)]
    # The same after an export in single precision.
    return np.asarray(cells.cast(pa.float32()).fill_null(np.nan)).view(np.uint32).astype(np.uint64)


@numba.njit(cache=True, nogil=True)
def _mix_bags(ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        for at in range(offsets[row], offsets[row + 1]):
            hashes[row] = mix(hashes[row], ids[at])
    return hashes


@numba.njit(cache=True, nogil=True)
def _fnv1a(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
