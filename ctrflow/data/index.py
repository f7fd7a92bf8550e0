"""A table whose rows are found by a text key, memory-mapped: it opens at once, and processes share it.

`<stem>.arrow` is the table, with the keys in its column `value`. `<stem>.npy` is a hash table of int32 row
numbers, with -1 in empty slots. The search for a key starts at its hash modulo the size, and steps by one.
"""

import shutil
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa

from ctrflow.data.dictionaries import whole
from ctrflow.data.hashing import hash_all, text_buffers
from ctrflow.data.partitions import read_table, write_table
from ctrflow.mapping import mapped

KEY = "value"
ABSENT = -1


def write_index(stem: Path, table: pa.Table) -> None:
    """The keys must be distinct."""
    # Copied, since Arrow would write a slice with some of the bytes that were cut off.
    table = table.take(np.arange(len(table)))
    keys = whole(table[KEY].cast(pa.large_string()))
    write_table(table.set_column(table.column_names.index(KEY), KEY, keys), stem.with_suffix(".arrow"))
    np.save(stem.with_suffix(".npy"), _fill(hash_all(keys)))


def copy_index(stem: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    for suffix in (".arrow", ".npy"):
        shutil.copyfile(stem.with_suffix(suffix), target.with_suffix(suffix))


class Index:
    def __init__(self, stem: Path) -> None:
        self.table = read_table(stem.with_suffix(".arrow"))
        data, offsets = text_buffers(whole(self.table[KEY]))
        self.arrays = mapped(stem.with_suffix(".npy")), offsets, data

    def find(self, keys: pa.Array) -> np.ndarray:
        """The row of each key, or ABSENT."""
        return _find(*text_buffers(keys), hash_all(keys), *self.arrays)


@numba.njit(cache=True, nogil=True)
def _fill(hashes: np.ndarray) -> np.ndarray:
    slots = np.full(2 * len(hashes) + 1, ABSENT, np.int32)
    for row in range(len(hashes)):
        slot = hashes[row] % len(slots)
        while slots[slot] != ABSENT:
            slot = (slot + 1) % len(slots)
        slots[slot] = row
    return slots


@numba.njit(cache=True, nogil=True)
def _find(
    text: np.ndarray,
    starts: np.ndarray,
    hashes: np.ndarray,
    slots: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
) -> np.ndarray:
    rows = np.empty(len(hashes), np.int32)
    for key in range(len(hashes)):
        start, stop = starts[key], starts[key + 1]
        rows[key] = slots[find_slot(text, start, stop, hashes[key], data, offsets, slots, len(slots), 1)]
    return rows


@numba.njit(inline="always")
def find_slot(
    text: np.ndarray,
    start: int,
    stop: int,
    hashed: int,
    data: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    size: int,
    step: int,
) -> int:
    """Where in `slots` the key's row is, or ABSENT. Each of the `size` slots is `step` numbers wide."""
    slot, length = hashed % size, stop - start
    while slots[slot * step] != ABSENT:
        row = slots[slot * step]
        if offsets[row + 1] - offsets[row] == length:
            same = 0
            while same < length and data[offsets[row] + same] == text[start + same]:
                same += 1
            if same == length:
                break
        slot = slot + 1 if slot + 1 < size else 0
    return int(slot * step)
