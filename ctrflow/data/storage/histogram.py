"""Counts of values in sorted cells, in bounded memory, for quantiles, time cuts and AUC."""

from collections.abc import Iterable

import numpy as np

from ctrflow.jit import jit
from ctrflow.threads import in_threads

_SIGN = np.uint64(1 << 63)
_EMPTY = np.uint64(2**64 - 1)  # marks a free slot. It is the key of a NaN, which is never counted
_FIRST_SLOTS = 1 << 10


class Histogram:
    """Counts values by class. `counts` is [cells, classes], with the cells in rising order.

    Each distinct value has a cell, until there are more than `limit`. Then all values lose their last bits,
    as few as will do. So the result depends on the values alone, and not on their order or their batches.

    The cells lie in a hash table, and are sorted only when they are read.
    """

    def __init__(self, limit: int = 1 << 16, classes: int = 1) -> None:
        self._limit, self._dropped, self._cells, self._is_weighted = limit, 0, 0, False
        self._slots, self._sums = np.full(0, _EMPTY), np.zeros((0, classes))
        self._sorted: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def is_exact(self) -> bool:
        """Whether each cell still holds a single distinct value."""
        return not self._dropped

    @property
    def counts(self) -> np.ndarray:
        """[cells, classes]: int64 counts, or float64 sums if the weights were floats."""
        return self._in_order()[1]

    @property
    def starts(self) -> np.ndarray:
        """[cells]: the least value that each cell could hold."""
        return np.fmax(_values(self._in_order()[0] << np.uint64(self._dropped)), -np.inf)  # not NaN

    @property
    def bounds(self) -> tuple[float, float] | None:
        """Two numbers that all the values lie between, or None if there is no value."""
        if not self._cells:
            return None
        last = self._in_order()[0][-1:] << np.uint64(self._dropped) | np.uint64((1 << self._dropped) - 1)
        return float(self.starts[0]), float(np.fmin(_values(last), np.inf)[0])

    @property
    def before(self) -> np.ndarray:
        """[cells]: how many values lie before each cell."""
        sizes = self.counts.sum(axis=1)
        return np.asarray(np.cumsum(sizes) - sizes)

    def add(
        self, values: np.ndarray, classes: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "Histogram":
        """Counts the values, except NaN, and returns this histogram. With `weights`, it sums those."""
        self._is_weighted |= weights is not None and weights.dtype.kind == "f"
        self._insert(
            _keys(np.array(values, np.float64)),
            0,
            np.zeros(len(values), np.int8) if classes is None else classes.astype(np.int8),
            np.empty(0) if weights is None else weights.astype(np.float64),
        )
        return self

    def add_all(self, batches: Iterable[np.ndarray]) -> "Histogram":
        """Counts the values of all batches in threads, and returns this histogram."""
        for other in in_threads(lambda values: Histogram(self._limit).add(values), batches, most=8):
            self.merge(other)
        return self

    def merge(self, other: "Histogram") -> "Histogram":
        """Adds another histogram's counts to this one, and returns this one."""
        self._is_weighted |= other._is_weighted
        if other._dropped > self._dropped:
            self._rebuild(len(self._slots), other._dropped)
        self._insert_cells(other._slots, other._sums, other._dropped)
        return self

    def shrink(self) -> None:
        """Drops the hash table's free slots until more is added, for a caller that keeps many histograms."""
        is_used = self._slots != _EMPTY
        self._slots, self._sums = self._slots[is_used], self._sums[is_used]

    def _insert(self, keys: np.ndarray, dropped: int, classes: np.ndarray, weights: np.ndarray) -> None:
        """Adds keys that have lost `dropped` bits. Empty `weights` stand for ones."""
        if self._cells == len(self._slots):  # the histogram is new, or has been shrunk
            self._rebuild(4 * self._cells, self._dropped)
        self._sorted, done = None, 0
        while True:
            most, shift = min(len(self._slots) // 2, self._limit), np.uint64(self._dropped - dropped)
            done, self._cells = _count(
                self._slots, self._sums, self._cells, most, keys, shift, classes, weights, done
            )
            if self._cells > self._limit:
                self._rebuild(len(self._slots), self._dropped + self._bits_to_drop())
            elif self._cells > most:
                self._rebuild(len(self._slots) * (4 if 4 * most <= self._limit else 2), self._dropped)
            else:
                return

    def _insert_cells(self, slots: np.ndarray, sums: np.ndarray, dropped: int) -> None:
        used, classes = np.flatnonzero(slots != _EMPTY), np.arange(sums.shape[1], dtype=np.int8)
        keys = slots[used].repeat(len(classes))
        self._insert(keys, dropped, np.tile(classes, len(used)), sums.take(used, axis=0).ravel())

    def _rebuild(self, size: int, dropped: int) -> None:
        """Moves the cells to a table of at least `size` slots, in which keys have lost `dropped` bits."""
        size = max(1 << (size - 1).bit_length(), _FIRST_SLOTS)
        before = self._slots, self._sums, self._dropped
        self._slots, self._sums = np.full(size, _EMPTY), np.zeros((size, self._sums.shape[1]))
        self._dropped, self._cells = dropped, 0
        self._insert_cells(*before)

    def _bits_to_drop(self) -> int:
        """Returns the fewest further bits without which two of the keys are equal."""
        keys = np.sort(self._slots[self._slots != _EMPTY])
        return int((keys[1:] ^ keys[:-1]).min()).bit_length()

    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the cells' keys and their counts, in rising order."""
        if self._sorted is None:
            used = np.flatnonzero(self._slots != _EMPTY)
            used = used[np.argsort(self._slots[used])]
            self._sorted = (
                self._slots[used],
                self._sums[used].astype(float if self._is_weighted else np.int64),
            )
        return self._sorted


@jit(nogil=True)
def _keys(values: np.ndarray) -> np.ndarray:
    """Overwrites float64 values with uint64 keys that sort as the values do, and returns those."""
    keys = values.view(np.uint64)
    for row in range(len(values)):
        bits = np.float64(values[row] + 0.0).view(np.uint64)  # + 0.0 turns -0.0 into 0.0
        keys[row] = _EMPTY if values[row] != values[row] else ~bits if bits & _SIGN else bits | _SIGN
    return keys


def _values(keys: np.ndarray) -> np.ndarray:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


@jit(nogil=True)
def _count(
    slots: np.ndarray,
    sums: np.ndarray,
    cells: int,
    most: int,
    keys: np.ndarray,
    shift: np.uint64,
    classes: np.ndarray,
    weights: np.ndarray,
    start: int,
) -> tuple[int, int]:
    """Adds the rows from `start` on to a hash table that has `cells` keys, until it has more than `most`.

    Returns the first row that was not added, and the new number of cells. The table's size is a power of two.
    """
    last, high_bits = len(slots) - 1, np.uint64(64 - int(np.log2(len(slots)) + 0.5))
    # Each table size hashes differently. Otherwise keys that are copied from a larger table in its order
    # would crowd into the first slots of this one, and probing would take quadratic time.
    factor = np.uint64(0x9E3779B97F4A7C15) * (high_bits * high_bits * np.uint64(2) + np.uint64(1))
    for row in range(start, len(keys)):
        if keys[row] == _EMPTY:
            continue
        key = keys[row] >> shift
        slot = np.int64((key ^ key >> np.uint64(32)) * factor >> high_bits)
        while slots[slot] != key and slots[slot] != _EMPTY:
            slot = (slot + 1) & last
        sums[slot, classes[row]] += weights[row] if len(weights) else 1.0
        if slots[slot] == _EMPTY:
            slots[slot], cells = key, cells + 1
            if cells > most:
                return row + 1, cells
    return len(keys), cells
