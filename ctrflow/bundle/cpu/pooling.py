"""Pooling on a CPU, straight from the mapped tables into the dense part's input.

The graph's own pooling pads every bag, copies each vector twice, and cannot share a bag among rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.simd import AHEAD, add_rows
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.features.operators.coder import PADDING
from ctrflow.jit import jit
from ctrflow.pointers import address, pointer, prefetch

_FIELDS = ("feature", "column", "is_mean", "rows", "dim", "bytes", "table", "scales", "sums", "sum_rows")
_LOOKUP = np.dtype([(name, np.int64) for name in _FIELDS])
_AHEAD_ROWS, _AHEAD_BYTES = 256, 256  # of one-hot lookups
_PIECE = 1024  # ids whose places are listed at once, give or take a bag
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # Numba has no float16


class PooledFeature(NamedTuple):
    feature: int  # a batch's one-hot columns count first, and then its bags
    table: StoredTable
    is_mean: bool


class Pooling:
    """A bag's ids may be those of partial sums. PADDING may only end a bag, and is not read."""

    def __init__(self, lookups: Sequence[PooledFeature]) -> None:
        self._kept, self.width, lines = lookups, 0, []
        for feature, (rows, scales, sums), is_mean in lookups:
            arrays = (rows.itemsize, *map(address, (rows, scales, sums)), len(sums))
            lines.append((feature, self.width, is_mean, *rows.shape, *arrays))
            self.width += rows.shape[1]
        self._lookups = np.array(lines, _LOOKUP)

    def prepare(self, batch: RequestBatch) -> "Pooled":
        return Pooled(self, batch)


class Pooled:
    """One batch's bags, ready to be pooled a few rows at a time, so that the vectors stay in the cache."""

    def __init__(self, pooling: Pooling, batch: RequestBatch) -> None:
        self._pooling, self._batch, self._arrays = pooling, batch, list[np.ndarray]()
        for indices, offsets in batch.bags:
            self._arrays += [np.ascontiguousarray(indices, np.int32), np.ascontiguousarray(offsets, np.int64)]
        self._arrays += [_HALVES, np.empty(5 * _PIECE + AHEAD, np.int64)]
        self._addresses = np.array(list(map(address, self._arrays)), np.int64)

    def fill(self, out: np.ndarray, start: int) -> np.ndarray:
        """The vectors of the rows from `start` on. Past row 0, `out` must hold those before them."""
        batch = self._batch
        rows = min(len(out), len(batch.ids) - start)
        _pool(self._pooling._lookups, batch.ids, self._addresses, batch.bag_of_row, start, rows, out)
        return out[:rows]


@jit(inline="always")
def _copy(source: int, target: int, count: int) -> None:
    for at in range(count):
        pointer(target, np.float32)[at] = pointer(source, np.float32)[at]


@jit(inline="always")
def _add_row(lookup: np.void, place: int, halves: np.ndarray, target: np.ndarray) -> None:
    dim = lookup["dim"]
    if lookup["bytes"] == 4 or 0 <= place - lookup["sums"] < 4 * dim * lookup["sum_rows"]:
        singles = pointer(place, np.float32)
        for at in range(dim):
            target[at] += singles[at]
    elif lookup["bytes"] == 2:
        bits = pointer(place, np.uint16)
        for at in range(dim):
            target[at] += halves[bits[at]]
    else:
        codes = pointer(place, np.uint8)
        scales = pointer(lookup["scales"] + 8 * ((place - lookup["table"]) // dim), np.float32)
        scale, lowest = scales[0], scales[1]
        for at in range(dim):
            target[at] += np.float32(codes[at]) * scale + lowest


@jit(nogil=True)
def _add_rows(lookup: np.void, places: int, count: int, halves: int, out: int) -> None:
    """All but `count` are addresses. The list at `places` goes on with the rows that are wanted next."""
    place_at, dim = pointer(places, np.int64), lookup["dim"]
    if lookup["bytes"] == 4:
        add_rows(places, count, dim, out)
        return
    for at in range(count):
        for byte in range(0, lookup["bytes"] * dim, 64):
            prefetch(place_at[at + AHEAD] + byte)
        _add_row(lookup, place_at[at], pointer(halves, np.float32), pointer(out, np.float32))


@jit(nogil=True)
def _list_places(lookup: np.void, ids: int, count: int, out: int) -> int:
    """Writes the address of each id's row or sum, and returns how many ids are not PADDING."""
    indices, places, reads, highest = pointer(ids, np.int32), pointer(out, np.int64), 0, np.uint32(0)
    dim, rows, table, sums = lookup["dim"], lookup["rows"], lookup["table"], lookup["sums"]
    for at in range(count):
        reads, highest = reads + (indices[at] != PADDING), max(highest, np.uint32(indices[at]))
    if highest >= rows + lookup["sum_rows"]:
        raise IndexError("An id lies outside its table.")
    size = lookup["bytes"] * dim
    for at in range(reads):  # with no branch, since a row or a sum is a coin toss
        row, is_sum = np.int64(indices[at]), (rows - 1 - indices[at]) >> 63
        places[at] = (table + size * row) & ~is_sum | (sums + 4 * dim * (row - rows)) & is_sum
    return reads


@jit(nogil=True)
def _pool_bags(
    lookup: np.void,
    ids: int,
    ends: int,
    bag_of_row: np.ndarray,
    halves: int,
    scratch: int,
    out: int,
    stride: int,
) -> None:
    """Adds each bag to the first of the rows that share it. Places are listed for many bags at once, so that
    the memory is kept busy from one bag to the next.
    """
    offsets, pieces = pointer(ends, np.int64), pointer(scratch + 8 * (2 * _PIECE + AHEAD), np.int64)
    listed = waiting = 0
    for row in range(len(bag_of_row) + 1):
        is_last = row == len(bag_of_row)
        if not is_last and row and bag_of_row[row] == bag_of_row[row - 1]:
            continue
        start, stop = (0, 1) if is_last else (offsets[bag_of_row[row]], offsets[bag_of_row[row] + 1])
        for at in range(start, stop, _PIECE):
            if is_last or max(listed, waiting) >= _PIECE:
                for piece in range(waiting):
                    first, count, own = pieces[3 * piece], pieces[3 * piece + 1], pieces[3 * piece + 2]
                    _add_rows(lookup, scratch + 8 * first, count, halves, out + own * stride)
                listed = waiting = 0
            if not is_last:
                count = _list_places(lookup, ids + 4 * at, min(stop - at, _PIECE), scratch + 8 * listed)
                pieces[3 * waiting], pieces[3 * waiting + 1], pieces[3 * waiting + 2] = listed, count, row
                listed, waiting = listed + count, waiting + 1


@jit(nogil=True)
def _pool(
    lookups: np.ndarray,
    ids: np.ndarray,
    addresses: np.ndarray,
    bag_of_row: np.ndarray,
    start: int,
    rows: int,
    out: np.ndarray,
) -> None:
    """`addresses` are of each bag feature's ids and offsets, then of the halves, and then of scratch."""
    halves, base, stride = addresses[-2], np.int64(out.ctypes.data), out.strides[0]
    for number in range(len(lookups)):
        lookup = lookups[number]
        feature, dim, first = lookup["feature"] - ids.shape[1], lookup["dim"], base + 4 * lookup["column"]
        coming = lookups[min(number + 1, len(lookups) - 1)]
        if coming["feature"] < ids.shape[1]:
            size = coming["dim"] * coming["bytes"]  # its rows arrive while this lookup's are copied
            for row in range(start, start + min(rows, _AHEAD_ROWS)):
                for byte in range(0, min(size, _AHEAD_BYTES), 64):
                    prefetch(coming["table"] + size * ids[row, coming["feature"]] + byte)
        if feature < 0:
            for row in range(rows):
                target, own = pointer(first + row * stride, np.float32), ids[start + row, lookup["feature"]]
                if not 0 <= own < lookup["rows"]:
                    raise IndexError("An id lies outside its table.")
                place = lookup["table"] + lookup["bytes"] * dim * own
                if lookup["bytes"] == 4:
                    _copy(place, first + row * stride, dim)
                else:
                    for at in range(dim):
                        target[at] = 0
                    _add_row(lookup, place, pointer(halves, np.float32), target)
            continue

        bags, offsets, done = bag_of_row[feature], pointer(addresses[2 * feature + 1], np.int64), 0
        while start and done < rows and bags[start + done] == bags[start - 1]:  # it was pooled before
            _copy(first + (len(out) - 1) * stride, first + done * stride, dim)
            done += 1
        for row in range(done, rows):
            target = pointer(first + row * stride, np.float32)
            for at in range(dim):
                target[at] = 0
        own_bags, own_ids, ends = (
            bags[start + done : start + rows],
            addresses[2 * feature],
            addresses[2 * feature + 1],
        )
        _pool_bags(lookup, own_ids, ends, own_bags, halves, addresses[-1], first + done * stride, stride)
        for row in range(done, rows):
            bag, target = bags[start + row], pointer(first + row * stride, np.float32)
            if row > done and bag == bags[start + row - 1]:
                _copy(first + (row - 1) * stride, first + row * stride, dim)
            elif lookup["is_mean"]:
                length = np.float32(max(offsets[bag + 1] - offsets[bag], 1))
                for at in range(dim):
                    target[at] /= length
