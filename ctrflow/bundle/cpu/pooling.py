"""Pooling on a CPU, straight from the mapped tables into the dense part's input.

This replaces the graph's own pooling, which pads every bag, copies each embedding twice, and cannot share a
bag among rows. The inner functions take memory addresses as plain integers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.features.operators.coder import PADDING
from ctrflow.jit import jit
from ctrflow.pointers import address, pointer, prefetch
from ctrflow.simd import AHEAD, add_rows

# The record that describes one lookup to compiled code. `column` is its first column in the output, and
# `bytes` is the size of one stored value. `table`, `scales` and `sums` are addresses, `rows` and `dim` are
# the table's shape, and `sum_rows` counts its partial sums.
_FIELDS = ("feature", "column", "is_mean", "rows", "dim", "bytes", "table", "scales", "sums", "sum_rows")
_LOOKUP = np.dtype([(name, np.int64) for name in _FIELDS])
# The next one-hot lookup is prefetched for this many rows of the batch, and this many bytes of each
# embedding.
_AHEAD_ROWS, _AHEAD_BYTES = 256, 256
_PIECE = 1024  # about this many ids have their rows' addresses listed at a time
# The float32 value of every float16 bit pattern, since Numba has no float16.
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class PooledFeature(NamedTuple):
    """One lookup: a sparse feature, the table that it reads, and how a bag's embeddings are combined."""

    feature: int  # an index over a batch's one-hot columns, and then its bags
    table: StoredTable
    is_mean: bool


class Pooling:
    """Looks up and pools the embeddings of several features, side by side in `width` columns.

    A bag's ids may be those of partial sums. PADDING may come only at the end of a bag, and is not read.
    """

    def __init__(self, lookups: Sequence[PooledFeature]) -> None:
        self.lookups = lookups  # keeps alive the tables whose addresses are stored
        self.width = 0
        records = []
        for feature, (rows, scales, sums), is_mean in lookups:
            arrays = (rows.itemsize, *map(address, (rows, scales, sums)), len(sums))
            records.append((feature, self.width, is_mean, *rows.shape, *arrays))
            self.width += rows.shape[1]
        self.records = np.array(records, _LOOKUP)  # a _LOOKUP for each lookup

    def prepare(self, batch: RequestBatch) -> "BatchPooling":
        """Returns the batch, ready to be pooled."""
        return BatchPooling(self, batch)


class BatchPooling:
    """One batch, ready to be pooled a few rows at a time, so that the output stays in the CPU's cache."""

    def __init__(self, pooling: Pooling, batch: RequestBatch) -> None:
        self._pooling, self._batch = pooling, batch
        self._arrays: list[np.ndarray] = []  # keeps alive the arrays whose addresses `_pool` reads
        for indices, offsets in batch.bags:
            self._arrays += [np.ascontiguousarray(indices, np.int32), np.ascontiguousarray(offsets, np.int64)]
        self._arrays += [_HALVES, np.empty(5 * _PIECE + AHEAD, np.int64)]
        self._addresses = np.array(list(map(address, self._arrays)), np.int64)

    def fill(self, out: np.ndarray, start: int) -> np.ndarray:
        """Pools the rows from `start` on into `out` [rows, width] float32, and returns the filled part.

        If `start` is not 0, `out` must still hold the previous call's result, since a bag that is shared with
        the previous row is copied from there.
        """
        batch = self._batch
        rows = min(len(out), len(batch.ids) - start)
        _pool(self._pooling.records, batch.ids, self._addresses, batch.bag_of_row, start, rows, out)
        return out[:rows]


@jit(inline="always")
def _copy(source: int, target: int, count: int) -> None:
    """Copies `count` float32 from the address `source` to the address `target`."""
    for at in range(count):
        pointer(target, np.float32)[at] = pointer(source, np.float32)[at]


@jit(inline="always")
def _add_row(lookup: np.void, row_at: int, halves: np.ndarray, target: np.ndarray) -> None:
    """Adds the table row or partial sum at the address `row_at` to `target` [dim] float32.

    `lookup` is a _LOOKUP record, and `halves` points to _HALVES. A partial sum is float32 in every table.
    """
    dim = lookup["dim"]
    if lookup["bytes"] == 4 or 0 <= row_at - lookup["sums"] < 4 * dim * lookup["sum_rows"]:
        singles = pointer(row_at, np.float32)
        for at in range(dim):
            target[at] += singles[at]
    elif lookup["bytes"] == 2:
        bits = pointer(row_at, np.uint16)
        for at in range(dim):
            target[at] += halves[bits[at]]
    else:
        codes = pointer(row_at, np.uint8)
        scales = pointer(lookup["scales"] + 8 * ((row_at - lookup["table"]) // dim), np.float32)
        scale, lowest = scales[0], scales[1]
        for at in range(dim):
            target[at] += np.float32(codes[at]) * scale + lowest


@jit(nogil=True)
def _add_rows(lookup: np.void, addresses_at: int, count: int, halves: int, out: int) -> None:
    """Adds `count` rows of a table to the [dim] float32 at the address `out`.

    `addresses_at` points to the rows' int64 addresses. That list must go on for AHEAD more entries, which are
    prefetched. `halves` is the address of _HALVES.
    """
    addresses, dim = pointer(addresses_at, np.int64), lookup["dim"]
    if lookup["bytes"] == 4:
        add_rows(addresses_at, count, dim, out)
        return
    for at in range(count):
        for byte in range(0, lookup["bytes"] * dim, 64):
            prefetch(addresses[at + AHEAD] + byte)
        _add_row(lookup, addresses[at], pointer(halves, np.float32), pointer(out, np.float32))


@jit(nogil=True)
def _list_addresses(lookup: np.void, ids: int, count: int, out: int) -> int:
    """Writes the int64 address of each id's row or sum to `out`, and returns how many ids are not PADDING.

    `ids` is the address of `count` int32 ids.
    """
    indices, addresses = pointer(ids, np.int32), pointer(out, np.int64)
    reads, highest = 0, np.uint32(0)
    dim, rows, table, sums = lookup["dim"], lookup["rows"], lookup["table"], lookup["sums"]
    for at in range(count):
        reads += indices[at] != PADDING
        highest = max(highest, np.uint32(indices[at]))
    if highest >= rows + lookup["sum_rows"]:
        raise IndexError("An id lies outside its table.")
    size = lookup["bytes"] * dim
    for at in range(reads):  # with no branch, since a CPU cannot predict whether an id is a row or a sum
        row, is_sum = np.int64(indices[at]), (rows - 1 - indices[at]) >> 63
        addresses[at] = (table + size * row) & ~is_sum | (sums + 4 * dim * (row - rows)) & is_sum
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
    """Adds each bag's embeddings to the output of the first of the rows that share the bag.

    `ids` and `ends` are the addresses of the feature's int32 ids and int64 offsets, and `bag_of_row` is
    [rows]. Row n's output is at the address `out + n * stride`.

    The rows' addresses are listed for many bags before any is read, so that prefetching goes on from one bag
    to the next. `scratch` points to int64: that list, of 2 * _PIECE + AHEAD entries, and then a triple for
    each piece of a bag that waits, with its start in the list, its count and its output row.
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
                    first, count, out_row = pieces[3 * piece], pieces[3 * piece + 1], pieces[3 * piece + 2]
                    _add_rows(lookup, scratch + 8 * first, count, halves, out + out_row * stride)
                listed = waiting = 0
            if not is_last:
                count = _list_addresses(lookup, ids + 4 * at, min(stop - at, _PIECE), scratch + 8 * listed)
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
    """Pools `rows` rows of a batch, from `start` on, into `out` [rows or more, width] float32.

    `lookups` are _LOOKUP records, and `ids` and `bag_of_row` are those arrays of the RequestBatch.
    `addresses` points to each bag feature's ids and offsets in turn, then to _HALVES, and then to scratch
    memory.
    """
    halves, base, stride = addresses[-2], np.int64(out.ctypes.data), out.strides[0]
    for number in range(len(lookups)):
        lookup = lookups[number]
        feature = lookup["feature"] - ids.shape[1]  # its index among the bags, or below 0 if it is one-hot
        dim, first = lookup["dim"], base + 4 * lookup["column"]
        coming = lookups[min(number + 1, len(lookups) - 1)]
        if coming["feature"] < ids.shape[1]:
            size = coming["dim"] * coming["bytes"]  # the next lookup's rows arrive while these are copied
            for row in range(start, start + min(rows, _AHEAD_ROWS)):
                for byte in range(0, min(size, _AHEAD_BYTES), 64):
                    prefetch(coming["table"] + size * ids[row, coming["feature"]] + byte)
        if feature < 0:
            for row in range(rows):
                target = pointer(first + row * stride, np.float32)
                row_id = ids[start + row, lookup["feature"]]
                if not 0 <= row_id < lookup["rows"]:
                    raise IndexError("An id lies outside its table.")
                row_at = lookup["table"] + lookup["bytes"] * dim * row_id
                if lookup["bytes"] == 4:
                    _copy(row_at, first + row * stride, dim)
                else:
                    for at in range(dim):
                        target[at] = 0
                    _add_row(lookup, row_at, pointer(halves, np.float32), target)
            continue

        bags, offsets, done = bag_of_row[feature], pointer(addresses[2 * feature + 1], np.int64), 0
        while start and done < rows and bags[start + done] == bags[start - 1]:  # the last call pooled it
            _copy(first + (len(out) - 1) * stride, first + done * stride, dim)
            done += 1
        for row in range(done, rows):
            target = pointer(first + row * stride, np.float32)
            for at in range(dim):
                target[at] = 0
        remaining = bags[start + done : start + rows]
        ids_at, ends = addresses[2 * feature], addresses[2 * feature + 1]
        _pool_bags(lookup, ids_at, ends, remaining, halves, addresses[-1], first + done * stride, stride)
        for row in range(done, rows):
            bag, target = bags[start + row], pointer(first + row * stride, np.float32)
            if row > done and bag == bags[start + row - 1]:
                _copy(first + (row - 1) * stride, first + row * stride, dim)
            elif lookup["is_mean"]:
                length = np.float32(max(offsets[bag + 1] - offsets[bag], 1))
                for at in range(dim):
                    target[at] /= length
