"""What is to be forgotten of one key column: some of its values, each up to a time."""

from typing import NamedTuple

import numpy as np

from ctrflow.features.live.state.hash_index import ABSENT, HashIndex


class Erasure(NamedTuple):
    """The erased values of one column. Their events after `until` count as usual."""

    column: str  # the column's name, as `fold` gives it
    hashes: np.ndarray  # [values] uint64, all different
    until: np.ndarray  # [values] int64, in milliseconds

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of those `hashes` that are erased, and the `until` of each."""
        numbers = HashIndex(self.hashes).find(np.ascontiguousarray(hashes))
        found = np.flatnonzero(numbers != ABSENT)
        return found, self.until[numbers[found]]
