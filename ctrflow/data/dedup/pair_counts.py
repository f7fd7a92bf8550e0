"""Counting what each pair of files has in common, as evidence of whether one copies the other's rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.runs import CLICK, NON_CLICK, Runs


@dataclass(frozen=True)
class FilePairs:
    """Pairs of an earlier and a later file, as arrays of file numbers. Iterating yields (earlier, later)."""

    earlier: np.ndarray
    later: np.ndarray
    files: int  # how many files there are in all

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.earlier.tolist(), self.later.tolist(), strict=True)

    def where(self, is_chosen: np.ndarray) -> "FilePairs":
        """Returns the pairs for which `is_chosen` is true."""
        return FilePairs(self.earlier[is_chosen], self.later[is_chosen], self.files)

    def contains(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Returns whether each of the given pairs is one of these pairs."""
        return np.isin(self._cells(earlier, later), self._cells(self.earlier, self.later))

    def union(self, earlier: np.ndarray, later: np.ndarray) -> tuple["FilePairs", np.ndarray]:
        """Returns these and the given pairs, distinct and sorted, and the index of each input among them."""
        cells = self._cells(np.append(self.earlier, earlier), np.append(self.later, later))
        distinct, indices = np.unique(cells, return_inverse=True)
        return FilePairs(distinct // self.files, distinct % self.files, self.files), indices

    def _cells(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Returns each pair's flat index in a [files, files] matrix, for NumPy's set functions."""
        return np.asarray(earlier * self.files + later)


class PairCounts(NamedTuple):
    """Counts over the identities that both files of a pair have. Each array is [pairs].

    An identity is *balanced* if both files have the same number of rows of it, as they do after a copy.
    """

    # Identities:
    balanced: np.ndarray
    two_more_in_earlier: np.ndarray  # of which the earlier file has exactly two rows more than the later
    two_more_in_later: np.ndarray
    doubles_in_earlier: np.ndarray  # of which the earlier file has exactly two rows
    doubles_in_later: np.ndarray
    # Rows that can be paired off one to one between the files:
    paired_rows: np.ndarray
    unbalanced_paired_rows: np.ndarray  # those whose identity is not balanced
    # Rows of the balanced identities, by label:
    earlier_clicks: np.ndarray
    later_clicks: np.ndarray
    paired_clicks: np.ndarray
    earlier_non_clicks: np.ndarray
    later_non_clicks: np.ndarray
    paired_non_clicks: np.ndarray

    @property
    def comparable_labels(self) -> np.ndarray:
        """[2, pairs]: the clicks, and the non-clicks, of whichever file has fewer.

        Taking the fewer means that a click which only one file has received yet is no disagreement.
        """
        return np.minimum(
            [self.earlier_clicks, self.earlier_non_clicks], [self.later_clicks, self.later_non_clicks]
        )

    @property
    def label_agreement(self) -> np.ndarray:
        """[pairs]: the share of `comparable_labels` that pair off, in the worse class. It is 1 for copies."""
        paired, most = np.array([self.paired_clicks, self.paired_non_clicks]), self.comparable_labels
        return np.asarray(np.divide(paired, most, out=np.ones(most.shape), where=most > 0).min(axis=0))


class PairCounter:
    """Sums PairCounts over the buckets. Its memory grows with the pairs of files, and not with the rows."""

    def __init__(self, files: int) -> None:
        self.pairs = FilePairs(np.empty(0, np.int64), np.empty(0, np.int64), files)  # that share an identity
        self.counts = PairCounts._make(np.empty(0) for _ in PairCounts._fields)

    def add(self, runs: Runs) -> None:
        """Counts the runs of one bucket."""
        earlier, later = runs.neighbours()
        added = _compare_runs(runs.labels[earlier], runs.labels[later])
        self.pairs, indices = self.pairs.union(runs.file[earlier], runs.file[later])
        self.counts = PairCounts._make(
            np.bincount(indices, np.concatenate(both)).astype(float)
            for both in zip(self.counts, added, strict=True)
        )


def _compare_runs(earlier: np.ndarray, later: np.ndarray) -> PairCounts:
    """Returns the counts for single pairs of runs, from the [pairs, 3] label counts of each side."""
    earlier_rows, later_rows = earlier.sum(axis=1), later.sum(axis=1)
    is_balanced, paired_rows = earlier_rows == later_rows, np.minimum(earlier_rows, later_rows)
    earlier, later = earlier * is_balanced[:, None], later * is_balanced[:, None]
    paired = np.minimum(earlier, later)
    return PairCounts(
        balanced=is_balanced,
        two_more_in_earlier=earlier_rows == later_rows + 2,
        two_more_in_later=later_rows == earlier_rows + 2,
        doubles_in_earlier=earlier_rows == 2,
        doubles_in_later=later_rows == 2,
        paired_rows=paired_rows,
        unbalanced_paired_rows=paired_rows * ~is_balanced,
        earlier_clicks=earlier[:, CLICK],
        later_clicks=later[:, CLICK],
        paired_clicks=paired[:, CLICK],
        earlier_non_clicks=earlier[:, NON_CLICK],
        later_non_clicks=later[:, NON_CLICK],
        paired_non_clicks=paired[:, NON_CLICK],
    )
