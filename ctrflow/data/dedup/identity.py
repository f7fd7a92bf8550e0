"""A row's identity: the 64-bit hash by which copies, corrections and rows that a model has seen are found."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import positions, whole
from ctrflow.data.storage.hashing import text_buffers
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit
from ctrflow.records import Record


class Identity(Record):
    """What makes two rows the same row: the columns of `data.id`, or else the features and the time.

    The label is never a part of it, since a click may be added later. A side table's key stands for the
    table's values, which may be refreshed.
    """

    columns: tuple[Column, ...]
    time: Column | None
    is_declared: bool = False  # by data.id. Otherwise two different rows can have one identity by chance

    @property
    def needed(self) -> tuple[Column, ...]:
        """The columns that a table must have for `of`."""
        return (*self.columns, self.time) if self.time else self.columns

    def of(self, rows: pa.Table) -> np.ndarray:
        """Returns the uint64 identity of each checked row."""
        hashes = row_hashes(rows, self.columns)
        return mix(hashes, rows[self.time.key].to_numpy().view(np.uint64)) if self.time else hashes


def row_hashes(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Returns a uint64 for each checked row. Bundles store these, so the definition is part of their format.

    The hash is `mix` over the row's cells, from 0, in order of role and then name. An id is the 64-bit FNV-1a
    of its text, and a null id is 0. A number is its float32 bits, and a null is NaN. A bag is `mix` over its
    ids, from 0.
    """
    hashes = np.zeros(len(table), np.uint64)
    for column in sorted(columns, key=lambda column: (column.role, column.name)):
        hashes = mix(hashes, _cell_hashes(whole(table[column.key])))
    return hashes


@jit(nogil=True)
def mix(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Folds a uint64 value into a uint64 hash. It takes single numbers or arrays."""
    product = ((state ^ value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ product >> np.uint64(32)


def _cell_hashes(cells: pa.Array) -> np.ndarray:
    if pa.types.is_list(cells.type):
        offsets = cells.offsets.to_numpy()
        return _mix_bags(_cell_hashes(cells.flatten()), offsets - offsets[0])
    if pa.types.is_dictionary(cells.type):
        return np.append(_fnv1a(*text_buffers(cells.dictionary)), np.uint64(0))[positions(cells)]
    # Numbers are hashed as float32, so that a row is the same after an export in single precision.
    return np.asarray(cells.cast(pa.float32()).fill_null(np.nan)).view(np.uint32).astype(np.uint64)


@jit(nogil=True)
def _mix_bags(ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        for at in range(offsets[row], offsets[row + 1]):
            hashes[row] = mix(hashes[row], ids[at])
    return hashes


@jit(nogil=True)
def _fnv1a(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
