"""Pooling on a CPU, straight from the mapped tables into the dense part's input.

The graph's own pooling pads every bag, copies each vector twice, and cannot share a bag among rows.
"""

from collections.abc import Mapping, Sequence

import numba
import numpy as np

from ctrflow.addresses import address, pointer, prefetch
from ctrflow.bundle.batch import Batch
from ctrflow.bundle.manifest import Manifest
from ctrflow.bundle.tables import StoredTable
from ctrflow.cache import PartialSumCache
from ctrflow.features.inputs import Bags
from ctrflow.features.state import FittedFeatures

_FIELDS = ("feature", "column", "is_mean", "rows", "dim", "bytes", "table", "scales", "sums", "sum_rows")
_LOOKUP = np.dtype([(name, np.int64) for name in _FIELDS])
_AHEAD_ROWS, _AHEAD_BYTES = 256, 256
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # Numba has no float16


class Pooling:
    def __init__(self, manifest: Manifest, features: FittedFeatures, tables: Sequence[StoredTable]) -> None:
        self._tables, self.width, lookups = tables, 0, []
        for feature, number in manifest.lookups:
            rows, scales, sums = tables[number]
            arrays = (rows.itemsize, *map(address, (rows, scales, sums)), len(sums))
            is_mean = features.sparse[feature].pooling == "mean"
            lookups.append((feature, self.width, is_mean, *rows.shape, *arrays))
            self.width += rows.shape[1]
        self._lookups = np.array(lookups, _LOOKUP)

    def prepare(self, batch: Batch, caches: Mapping[int, PartialSumCache]) -> "Pooled":
        """`caches` are by the number of the bag among the batch's."""
        return Pooled(self, batch, caches)


class Pooled:
    """One batch's bags, ready to be pooled a few rows at a time, so that the vectors stay in the cache."""

    def __init__(self, pooling: Pooling, batch: Batch, caches: Mapping[int, PartialSumCache]) -> None:
        self._pooling, self._batch, self._arrays = pooling, batch, list[np.ndarray]()
        for number, bags in enumerate(batch.bags):
            read = Bags(*caches[number].rewrite(*bags)) if number in caches else bags
            offsets = (np.ascontiguousarray(some.offsets, np.int64) for some in (read, bags))
            self._arrays += [np.ascontiguousarray(read.indices, np.int32), *offsets]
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
    """`bags` holds three addresses for each bag feature: ids, offsets, and offsets before any rewriting."""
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
            indices, offsets = pointer(bags[3 * feature], np.int32), pointer(bags[3 * feature + 1], np.int64)
            for item in range(offsets[bag], offsets[bag + 1]):
                _add_row(lookup, indices[item], halves, target)
            if lookup["is_mean"]:
                whole = pointer(bags[3 * feature + 2], np.int64)
                length = np.float32(max(whole[bag + 1] - whole[bag], 1))
                for at in range(dim):
                    target[at] /= length
