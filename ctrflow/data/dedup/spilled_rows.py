"""Writing the compared rows' identities to disk, and reading them back one range of hashes at a time.

Only one range, a *bucket*, is in memory at once, so memory does not grow with the number of rows.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.compared_files import ComparedFiles
from ctrflow.data.dedup.runs import Runs, find_runs
from ctrflow.data.storage.spill import Spill

# A Spill keeps 63 bits beside each hash. From the highest: the row's position, its value bits and its label.
_VALUE_BITS, _LABEL_BITS = 20, 2


class Bucket(NamedTuple):
    """The rows of one range of hashes, sorted by hash and then by position. Each array is [rows]."""

    positions: np.ndarray
    labels: np.ndarray
    value_bits: np.ndarray  # the low bits of the hash of the row's features and time, or 0 without data.id
    run: np.ndarray  # the index of the row's run in `runs`
    runs: Runs


class SpilledRows:
    """The identities and labels of the rows of `files`, kept in `folder`."""

    def __init__(self, files: ComparedFiles, folder: Path) -> None:
        self._ends, self._spill = files.ends, Spill(folder, files.rows)
        self._position = 0  # of the next row

    def add(self, hashes: np.ndarray, labels: np.ndarray, value_hashes: np.ndarray | None = None) -> None:
        """Adds the next rows. They must come in the order of their positions."""
        packed = np.arange(self._position, self._position + len(hashes)) << _VALUE_BITS
        if value_hashes is not None:
            packed |= (value_hashes % (1 << _VALUE_BITS)).astype(np.int64)
        self._spill.add(hashes, packed << _LABEL_BITS | labels)
        self._position += len(hashes)

    def buckets(self) -> Iterator[Bucket]:
        """Yields every row once. All the rows of one identity are in the same bucket."""
        return self._spill.map(self._bucket)

    def _bucket(self, hashes: np.ndarray, packed: np.ndarray) -> Bucket:
        labels, value_bits = packed & (1 << _LABEL_BITS) - 1, packed >> _LABEL_BITS & (1 << _VALUE_BITS) - 1
        positions = packed >> _LABEL_BITS + _VALUE_BITS
        runs, run = find_runs(hashes, np.searchsorted(self._ends, positions, "right"), labels)
        return Bucket(positions, labels, value_bits, run, runs)
