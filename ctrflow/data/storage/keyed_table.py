"""A table whose rows are found by a text key, memory-mapped: it opens at once, and processes share it.

`<stem>.arrow` is the table, with the keys in its column `value`. `<stem>.npy` is a hash table of uint32, with
0 in empty slots. Any other holds its row's number plus one, in as many bits as the count of rows takes, and
above that the low bits of its key's hash, so that a search reads hardly any key but the one that it finds.
A search starts at the hash times the size over 2^32, and steps by one.
"""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.arrow_files import read_table, write_table
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.hashing import hash_all, hash_span, text_buffers
from ctrflow.jit import jit
from ctrflow.memory_maps import mapped
from ctrflow.pointers import address, pointer, prefetch, word_at

KEY = "value"  # the name of the column of keys
ABSENT = -1  # the row of a key that is not in the table
_LAG = 12  # keys between two steps of a search


def write_keyed_table(stem: Path, table: pa.Table, keyed_rows: int | None = None) -> None:
    """Writes a table and its hash table to `<stem>.arrow` and `<stem>.npy`. The keys must be distinct.

    With `keyed_rows`, only that many rows from the top can be found, and the others' keys do not matter.
    """
    # Copied, since Arrow would write a slice with some of the bytes that were cut off.
    table = table.take(np.arange(len(table)))
    keys = whole(table[KEY].cast(pa.large_string()))
    write_table(table.set_column(table.column_names.index(KEY), KEY, keys), stem.with_suffix(".arrow"))
    np.save(stem.with_suffix(".npy"), _fill(hash_all(keys[:keyed_rows])))


def copy_keyed_table(stem: Path, target: Path) -> None:
    """Copies both files of a keyed table to the stem `target`."""
    target.parent.mkdir(exist_ok=True)
    for suffix in (".arrow", ".npy"):
        shutil.copyfile(stem.with_suffix(suffix), target.with_suffix(suffix))


class KeyedTable:
    """An opened keyed table. `table` has its rows, and `arrays` its slots, key offsets and key bytes."""

    def __init__(self, stem: Path) -> None:
        self.table, slots = read_table(stem.with_suffix(".arrow")), mapped(stem.with_suffix(".npy"))
        data, offsets = text_buffers(whole(self.table[KEY]))
        self.arrays = slots, offsets, data

    def find(self, keys: pa.Array) -> np.ndarray:
        """Returns the int32 row of each key, or ABSENT."""
        text, offsets = text_buffers(keys)
        rows, hashes = np.empty(len(keys), np.int32), np.empty(len(keys), np.uint32)
        table_at = (*map(address, self.arrays), len(self.arrays[0]))
        find_rows(table_at, address(text), address(offsets), 1, len(keys), address(rows), address(hashes), 0)
        return rows


@jit(inline="always")
def _row_bits(size: int) -> int:
    """Returns the bit length of the count of rows, which is `size // 2`. A float's exponent gives it."""
    return int(np.float64(size).view(np.int64) >> 52) - 1023


@jit(inline="always")
def _home(hashed: int, size: int) -> int:
    """Returns the slot at which the search for a hash starts."""
    return int(np.int64(np.uint64(hashed) * np.uint64(size) >> np.uint64(32)))


@jit(nogil=True)
def _fill(hashes: np.ndarray) -> np.ndarray:
    slots = np.zeros(2 * len(hashes) + 1, np.uint32)
    for row in range(len(hashes)):
        slot = _home(hashes[row], len(slots))
        while slots[slot]:
            slot = (slot + 1) % len(slots)
        slots[slot] = (np.int64(hashes[row]) << _row_bits(len(slots))) | (row + 1)
    return slots


@jit(inline="always")
def _probe(slots: np.ndarray, size: int, slot: int, hashed: int) -> tuple[int, int]:
    """Returns the first row from this slot on that may have this hash, or ABSENT, and the slot after it."""
    bits = _row_bits(size)
    tag = (np.int64(hashed) << bits) & 0xFFFFFFFF
    while True:
        entry, slot = np.int64(slots[slot]), slot + 1 if slot + 1 < size else 0
        if (entry == 0) | ((entry ^ tag) >> bits == 0):
            return int(entry & ((1 << bits) - 1)) - 1, slot


@jit(nogil=True)
def find_rows(
    table_at: tuple[int, int, int, int],
    text: int,
    spans_at: int,
    step: int,
    count: int,
    rows_at: int,
    hashes_at: int,
    beside: int,
) -> None:
    """Writes each key's int32 row, or ABSENT, to `rows_at`, and its uint32 hash to `hashes_at`.

    All arguments but `step` and `count` are memory addresses. `table_at` has the addresses of
    `KeyedTable.arrays`, and then the count of slots. Key n is `text[spans[n * step] : spans[n * step + 1]]`.

    A search is three reads, each of which waits for the last. So each key's steps are taken some keys apart,
    and are prefetched meanwhile. If `beside` is the address of four bytes for each row, those are prefetched
    too.
    """
    slots_at, offsets_at, data, size = table_at
    slots, offsets = pointer(slots_at, np.uint32), pointer(offsets_at, np.int64)
    rows, hashes = pointer(rows_at, np.int32), pointer(hashes_at, np.uint32)
    spans, lag = pointer(spans_at, np.int64), min(_LAG, count)
    for turn in range(count + 3 * lag):
        if turn < count:
            hashes[turn] = hash_span(text + spans[turn * step], text + spans[turn * step + 1])
            prefetch(slots_at + 4 * _home(hashes[turn], size))
        key = turn - lag
        if 0 <= key < count:
            rows[key] = row = _probe(slots, size, _home(hashes[key], size), hashes[key])[0]
            prefetch(offsets_at + 8 * row)
            prefetch(offsets_at + 8 * row + 8)
            if beside:
                prefetch(beside + 4 * row)
        key -= lag
        if 0 <= key < count and rows[key] != ABSENT:
            prefetch(data + offsets[rows[key]])
            prefetch(data + offsets[rows[key] + 1] - 1)
        key -= lag
        if key >= 0:  # the rare wrong guess is searched for again from the start
            row, slot = int(np.int64(rows[key])), _home(hashes[key], size)
            start, stop = text + spans[key * step], text + spans[key * step + 1]
            while row != ABSENT and not _is_same(data + offsets[row], data + offsets[row + 1], start, stop):
                row, slot = _probe(slots, size, slot, hashes[key])
            rows[key] = row


@jit(inline="always")
def _is_same(first: int, last: int, start: int, stop: int) -> bool:
    """Returns whether two spans of addresses hold the same bytes."""
    length, differences = stop - start, 0
    if last - first != length:
        return False
    if length < 4:
        for at in range(length):
            differences |= pointer(first, np.uint8)[at] != pointer(start, np.uint8)[at]
        return differences == 0
    at, differences = 0, word_at(last - 4) ^ word_at(stop - 4)
    while at + 4 < length and not differences:
        at, differences = at + 4, word_at(first + at) ^ word_at(start + at)
    return differences == 0
