"""Counts of values in sorted cells, in bounded memory, for quantiles, time cuts and AUC."""

import numpy as np

_SIGN = np.uint64(1 << 63)


class Histogram:
    """Counts values by class. `counts` is [cells, classes], with the cells in rising order.

    Each distinct value has a cell, until there are more than `limit`. Then all values lose their last bits,
    as few as will do. So the result depends on the values alone, and not on their order or their batches.
    """

    def __init__(self, limit: int = 1 << 16, classes: int = 1) -> None:
        self._limit, self._keys, self._dropped = limit, np.empty(0, np.uint64), 0
        self.counts = np.empty((0, classes), np.int64)

    @property
    def is_exact(self) -> bool:
        """Whether each cell still holds a single distinct value."""
        return not self._dropped

    @property
    def starts(self) -> np.ndarray:
        """[cells]: the least value that each cell could hold."""
        return np.fmax(_values(self._keys << np.uint64(self._dropped)), -np.inf)  # not NaN

    @property
    def bounds(self) -> tuple[float, float] | None:
        """Two numbers that all the values lie between, or None if there is no value."""
        if not len(self._keys):
            return None
        last = self._keys[-1:] << np.uint64(self._dropped) | np.uint64((1 << self._dropped) - 1)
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
        known = ~np.isnan(values)
        bits = (values[known].astype(np.float64) + 0.0).view(np.uint64)  # + 0.0 turns -0.0 into 0.0
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)  # these sort as the values do
        counts = np.zeros((len(keys), self.counts.shape[1]), np.int64 if weights is None else np.float64)
        cells = np.arange(len(keys)), 0 if classes is None else classes[known]
        counts[cells] = 1 if weights is None else weights[known]
        return self._absorb(keys, 0, counts)

    def merge(self, other: "Histogram") -> "Histogram":
        """Adds another histogram's counts to this one, and returns this one."""
        return self._absorb(other._keys, other._dropped, other.counts)

    def _absorb(self, keys: np.ndarray, dropped: int, counts: np.ndarray) -> "Histogram":
        if not len(keys):
            return self
        most = max(dropped, self._dropped)
        keys = np.concatenate(
            [self._keys >> np.uint64(most - self._dropped), keys >> np.uint64(most - dropped)]
        )
        order = np.argsort(keys)
        keys = keys[order]
        changes = keys[1:] ^ keys[:-1]
        more = 0
        while len(changes := changes[changes >> np.uint64(more) != 0]) >= self._limit:
            more += 1
        keys >>= np.uint64(more)
        firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        self.counts = np.add.reduceat(np.concatenate([self.counts, counts])[order], firsts)
        self._keys, self._dropped = keys[firsts], most + more
        return self


def _values(keys: np.ndarray) -> np.ndarray:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
