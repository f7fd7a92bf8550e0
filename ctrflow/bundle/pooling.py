"""Pooling on a CPU, straight from the mapped tables into the dense part's input.

The graph's own pooling pads every bag, copies each vector twice, and cannot share a bag among rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from ctrflow.addresses import add_line, address, pointer, prefetch
from ctrflow.bundle.batch import Batch
from ctrflow.bundle.tables import StoredTable
from ctrflow.features.operators.coder import PADDING

_FIELDS = ("feature", "column", "is_mean", "rows", "dim", "bytes", "table", "scales", "sums", "sum_rows")
_LOOKUP = np.dtype([(name, np.int64) for name in _FIELDS])
_AHEAD_ROWS, _AHEAD_BYTES = 256, 256  # of one-hot lookups
_AHEAD_IDS, _PIECE = 4, 1024  # of bags
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # Numba has no float16


class Lookup(NamedTuple):
    feature: int  # a batch's one-hot columns count first, and then its bags
    table: StoredTable
    is_mean: bool


class Pooling:
    """A bag's ids may be those of partial sums. PADDING may only end a bag, and is not read."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._kept, self.width, lines = lookups, 0, []
        for feature, (rows, scales, sums), is_mean in lookups:
            arrays = (rows.itemsize, *map(address, (rows, scales, sums)), len(sums))
            lines.append((feature, self.width, is_mean, *rows.shape, *arrays))
            self.width += rows.shape[1]
        self._lookups = np.array(lines, _LOOKUP)

    def prepare(self, batch: Batch) -> "Pooled":
        return Pooled(self, batch)


class Pooled:
    """One batch's bags, ready to be pooled a few rows at a time, so that the vectors stay in the cache."""

    def __init__(self, pooling: Pooling, batch: Batch) -> None:
        self._pooling, self._batch, self._arrays = pooling, batch, list[np.ndarray]()
        for indices, offsets in batch.bags:
            self._arrays += [np.ascontiguousarray(indices, np.int32), np.ascontiguousarray(offsets, np.int64)]
        self._arrays += [_HALVES, np.empty(_PIECE + _AHEAD_IDS, np.int64)]
        self._bags = np.array(list(map(address, self._arrays)), np.int64)

    def fill(self, out: np.ndarray, start: int) -> np.ndarray:
        """The vectors of the rows from `start` on. Past row 0, `out` must hold those before them."""
        batch = self._batch
        rows = min(len(out), len(batch.ids) - start)
        _pool(self._pooling._lookups, batch.ids, self._bags, batch.bag_of_row, _HALVES, start, rows, out)
        return out[:rows]


@numba.njit(inline="always")
def _add_row(lookup: np.void, row: int, halves: np.ndarray, target: np.ndarray) -> None:
    dim, rows = lookup["dim"], lookup["rows"]
    if not 0 <= row < rows + lookup["sum_rows"]:
        raise IndexError("An id lies outside its table.")
    if row >= rows or lookup["bytes"] == 4:
        place = lookup["sums"] + 4 * dim * (row - rows) if row >= rows else lookup["table"] + 4 * dim * row
        singles = pointer(place, np.float32)
        for at in range(dim):
            target[at] += singles[at]
    elif lookup["bytes"] == 2:
        bits = pointer(lookup["table"] + 2 * dim * row, np.uint16)
        for at in range(dim):
            target[at] += halves[bits[at]]
    else:
        codes = pointer(lookup["table"] + dim * row, np.uint8)
        scales = pointer(lookup["scales"] + 8 * row, np.float32)
        scale, lowest = scales[0], scales[1]
        for at in range(dim):
            target[at] += np.float32(codes[at]) * scale + lowest


@numba.njit(cache=True, nogil=True)
def _add_rows(lookup: np.void, ids: int, count: int, scratch: int, halves: int, out: int) -> None:
    """All but `count` are addresses. Four float32 rows are added at a time, and each line that is read asks
    for one that will be.
    """
    indices, places, target = pointer(ids, np.int32), pointer(scratch, np.int64), pointer(out, np.float32)
    dim, rows, table, sums = lookup["dim"], lookup["rows"], lookup["table"], lookup["sums"]
    size, reads, highest = lookup["bytes"] * dim, 0, np.uint32(0)
    for at in range(count):
        reads, highest = reads + (indices[at] != PADDING), max(highest, np.uint32(indices[at]))
    if highest >= rows + lookup["sum_rows"]:
        raise IndexError("An id lies outside its table.")
    for at in range(reads):  # with no branch, since a row or a sum is a coin toss
        row, is_sum = np.int64(indices[at]), (rows - 1 - indices[at]) >> 63
        places[at] = (table + size * row) & ~is_sum | (sums + 4 * dim * (row - rows)) & is_sum
    for at in range(_AHEAD_IDS):
        places[reads + at] = out
        for byte in range(0, size, 64):
            prefetch(places[at] + byte)
    fours = reads // 4 * 4 if lookup["bytes"] == 4 and dim >= 16 else 0
    for at in range(0, fours, 4):
        a, b, c, d = places[at], places[at + 1], places[at + 2], places[at + 3]
        coming = at + _AHEAD_IDS
        e, f, g, h = places[coming], places[coming + 1], places[coming + 2], places[coming + 3]
        for byte in range(0, dim // 16 * 64, 64):
            prefetch(e + byte)
            prefetch(f + byte)
            prefetch(g + byte)
            prefetch(h + byte)
            add_line(out + byte, (a + byte, b + byte, c + byte, d + byte))
        for column in range(dim // 16 * 16, dim):
            for place in (a, b, c, d):
                target[column] += pointer(place, np.float32)[column]
    for at in range(fours, reads):
        for byte in range(0, size, 64):
            prefetch(places[at + _AHEAD_IDS] + byte)
        _add_row(lookup, indices[at], pointer(halves, np.float32), target)


@numba.njit(cache=True, nogil=True)
def _pool(
    lookups: np.ndarray,
    ids: np.ndarray,
    bags: np.ndarray,
    bag_of_row: np.ndarray,
    half_values: np.ndarray,
    start: int,
    rows: int,
    out: np.ndarray,
) -> None:
    """`bags` holds two addresses for each bag feature, of its ids and its offsets, and ends with two more."""
    halves, base, stride = pointer(half_values.ctypes.data, np.float32), out.ctypes.data, out.strides[0]
    for number in range(len(lookups)):
        lookup = lookups[number]
        feature, dim, first = lookup["feature"] - ids.shape[1], lookup["dim"], base + 4 * lookup["column"]
        coming = lookups[min(number + 1, len(lookups) - 1)]
        if coming["feature"] < ids.shape[1]:
            size = coming["dim"] * coming["bytes"]  # its rows arrive while this lookup's are copied
            for row in range(start, start + min(rows, _AHEAD_ROWS)):
                for byte in range(0, min(size, _AHEAD_BYTES), 64):
                    prefetch(coming["table"] + size * ids[row, coming["feature"]] + byte)
        for row in range(rows):
            target = pointer(first + row * stride, np.float32)
            bag = bag_of_row[feature, start + row] if feature >= 0 else -1
            if feature >= 0 and start + row > 0 and bag == bag_of_row[feature, start + row - 1]:
                before = pointer(first + (row - 1) % len(out) * stride, np.float32)
                for at in range(dim):
                    target[at] = before[at]
                continue
            if (
                feature < 0
                and lookup["bytes"] == 4
                and 0 <= ids[start + row, lookup["feature"]] < lookup["rows"]
            ):
                source = pointer(lookup["table"] + 4 * dim * ids[start + row, lookup["feature"]], np.float32)
                for at in range(dim):
                    target[at] = source[at]
                continue
            for at in range(dim):
                target[at] = 0
            if feature < 0:
                _add_row(lookup, ids[start + row, lookup["feature"]], halves, target)
                continue
            offsets, own = pointer(bags[2 * feature + 1], np.int64), np.int64(first + row * stride)
            for item in range(offsets[bag], offsets[bag + 1], _PIECE):
                count = min(offsets[bag + 1] - item, _PIECE)
                _add_rows(lookup, bags[2 * feature] + 4 * item, count, bags[-1], bags[-2], own)
            if lookup["is_mean"]:
                length = np.float32(max(offsets[bag + 1] - offsets[bag], 1))
                for at in range(dim):
                    target[at] /= length
