"""Grouping sorted rows into runs. A run is all the rows that have one identity and lie in one file."""

from typing import NamedTuple

import numpy as np

from ctrflow.data.storage.dictionaries import tally

# The labels that a row can have here. An ingest log of format 1 stores no labels, so its rows' are unknown.
NON_CLICK, CLICK, UNKNOWN_LABEL = LABEL_VALUES = (0, 1, 2)
NEIGHBOURS = 8  # a run is compared with at most this many earlier runs of its identity


class Runs(NamedTuple):
    """Runs of rows, sorted by identity and then by file."""

    identity: np.ndarray  # [runs]: a number for each distinct hash
    file: np.ndarray  # [runs]: the file's number
    labels: np.ndarray  # [runs, 3]: how many of the run's rows have each of LABEL_VALUES

    @property
    def sizes(self) -> np.ndarray:
        """[runs]: the number of rows in each run."""
        return np.asarray(sum(self.labels.T))  # several times as fast as a sum along so short an axis

    def shared(self) -> "Runs":
        """Returns the runs whose identity is in another file too."""
        is_like_next = self.identity[1:] == self.identity[:-1]
        chosen = np.flatnonzero(np.append(is_like_next, False) | np.append(False, is_like_next))
        return Runs(*(values[chosen] for values in self))

    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of an earlier and a later run, for each pair of nearby runs of one identity."""
        later = [
            gap + np.flatnonzero(self.identity[gap:] == self.identity[:-gap])
            for gap in range(1, NEIGHBOURS + 1)
        ]
        return np.concatenate([runs - gap for gap, runs in enumerate(later, 1)]), np.concatenate(later)


def find_runs(hashes: np.ndarray, files: np.ndarray, labels: np.ndarray) -> tuple[Runs, np.ndarray]:
    """Groups rows that are sorted by hash and then by file. Returns the runs, and the index of each row's."""
    starts_identity = np.append(True, hashes[1:] != hashes[:-1])
    starts_run = starts_identity | np.append(True, files[1:] != files[:-1])
    run, starts = np.cumsum(starts_run) - 1, np.flatnonzero(starts_run)
    counts = count_cells(run, labels, (len(starts), len(LABEL_VALUES)))
    return Runs(np.cumsum(starts_identity)[starts], files[starts], counts), run


def count_cells(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a matrix of this shape, which counts how often each (row, column) is given."""
    return tally(rows * shape[1] + columns, shape[0] * shape[1]).reshape(shape)
