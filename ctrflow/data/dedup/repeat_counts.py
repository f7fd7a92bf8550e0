"""Counting how often rows repeat within each file, as evidence of whether a file holds copies of itself."""

import numpy as np

from ctrflow.data.dedup.runs import CLICK, LABEL_VALUES, Runs, count_cells
from ctrflow.jit import jit

COPY_FACTORS = np.arange(2, 9)  # how many times over a file may be found to hold all of its rows
_LARGEST_SIZE = COPY_FACTORS[-1] + 1  # runs of this many rows or more are counted together


class RepeatCounts:
    """Counts for each file, which `add` sums over the buckets. The first axis of each array is the file."""

    def __init__(self, files: int) -> None:
        self.rows_by_label = np.zeros((files, len(LABEL_VALUES)))
        self.runs_by_size = np.zeros((files, _LARGEST_SIZE + 1), np.int64)
        self.doubles_by_clicks = np.zeros((files, 3), np.int64)  # runs of two rows, with 0, 1 or 2 clicks
        self.rows_in_odd_runs = np.zeros(files)  # in runs of 3, 5, 7 and so on
        # For each of COPY_FACTORS, the rows in runs that have each label a multiple of that many times.
        self.divisible_rows = np.zeros((files, len(COPY_FACTORS)))

    @property
    def rows(self) -> np.ndarray:
        """[files]: the number of rows in each file."""
        return np.asarray(self.rows_by_label.sum(axis=1))

    @property
    def has_repeats(self) -> np.ndarray:
        """[files]: whether any identity occurs more than once in the file."""
        return np.asarray(self.runs_by_size[:, 2:].any(axis=1))

    def merge(self, other: "RepeatCounts") -> None:
        """Adds the counts of other buckets."""
        for own, more in zip(vars(self).values(), vars(other).values(), strict=True):
            own += more

    def add(self, runs: Runs) -> None:
        """Counts the runs of one bucket."""
        files, sizes = len(self.rows_by_label), runs.sizes
        _add_rows(self.rows_by_label, runs.file, runs.labels)
        self.runs_by_size += count_cells(runs.file, np.minimum(sizes, _LARGEST_SIZE), self.runs_by_size.shape)
        is_double = sizes == 2
        self.doubles_by_clicks += count_cells(runs.file[is_double], runs.labels[is_double, CLICK], (files, 3))

        file, labels, size = runs.file[sizes > 1], runs.labels[sizes > 1], sizes[sizes > 1]
        self.rows_in_odd_runs += np.bincount(file, size * (size % 2), files)
        for index, factor in enumerate(COPY_FACTORS):
            is_divisible = ~(labels % factor).any(axis=1)
            self.divisible_rows[:, index] += np.bincount(file, size * is_divisible, files)


@jit(nogil=True)
def _add_rows(totals: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """Adds each of the `rows` to the row of `totals` at its place. `np.bincount` would hold the GIL."""
    for row in range(len(places)):
        for column in range(rows.shape[1]):
            totals[places[row], column] += rows[row, column]
