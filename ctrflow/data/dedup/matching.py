"""Matching each copied row with the earlier row that it repeats, for one range of hashes at a time."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.overlaps import Overlaps, find_runs


class Fate(IntEnum):
    """What becomes of a row."""

    KEPT = 0
    RELABELLED = 1  # a later copy has corrected its label
    TRAINED = 2  # left out, since the model that is being continued has learnt it
    COPY = 3  # left out, since another of today's files has it
    REPEAT = 4  # left out, since its own file has it already
    CORRECTION = 5  # the model has learnt it with the other label
    REUSED_ID = 6  # its file has another row with its data.id
    NO_ID = 7
    WRONG_CLOCK = 8


class Sources(NamedTuple):
    """Those of the ledger come first, and then today's files. Rows are numbered through all of them."""

    ends: np.ndarray  # the position after each one's last row
    trained: int  # how many are the ledger's
    is_new: np.ndarray  # whether it is a file that the ledger does not know
    is_gone: np.ndarray  # whether it is the ledger's, and its file is no longer there
    follows: np.ndarray  # an earlier source whose rows it is known to hold, or -1


class Bucket:
    """The rows of one range of hashes, sorted by hash and then by position."""

    def __init__(
        self, hashes: np.ndarray, positions: np.ndarray, labels: np.ndarray, sources: Sources
    ) -> None:
        self.positions, self._labels, self._sources = positions, labels, sources
        source = np.searchsorted(sources.ends, positions, "right")
        self.runs, self._run = find_runs(hashes, source, labels)  # the runs, and each row's
        self._starts = np.cumsum(self.runs.sizes) - self.runs.sizes  # each run's first row

    def differ_from_first(self, values: np.ndarray) -> np.ndarray:
        """The positions of the rows whose value is not that of the first row of their run."""
        return np.asarray(self.positions[values != values[self._starts[self._run]]])

    def fates(self, overlaps: Overlaps) -> Iterator[tuple[np.ndarray, Fate]]:
        """Positions, each with their fate. A later fate overrules an earlier one.

        Equal rows cannot be told apart, so they are counted: if the sources that a file overlaps have n rows
        of an identity, n of the file's are copies. Rows of the same label are matched first.
        """
        runs, sources, run, labels = self.runs, self._sources, self._run, self._labels
        earlier, later = self._links(overlaps)
        multiples = overlaps.multiples[runs.source] ** (runs.source >= sources.trained)
        distinct = -(-runs.labels // multiples[:, None])  # without the copies within each of today's files
        supply = _supply(distinct, earlier, later)
        original = np.full(len(supply), len(supply) - 1)  # the first of the runs that each one repeats
        np.minimum.at(original, later, earlier)

        is_todays = runs.source[run] >= sources.trained
        if overlaps.is_exact:
            is_repeat = np.arange(len(run)) > self._starts[run]
        else:
            is_repeat = self._ranks(labels == 1) + self._ranks(labels == 0) >= distinct[run, labels]
        is_open = is_todays & ~is_repeat
        rank = self._ranks(is_open & (labels == 1)) + self._ranks(is_open & (labels == 0))
        agrees = is_open & (rank < supply[run, labels])
        spare = supply - np.bincount(run[agrees] * 3 + labels[agrees], minlength=supply.size).reshape(-1, 3)
        rank = self._ranks(is_open & ~agrees)
        is_matched = agrees | (is_open & (rank < spare.sum(axis=1)[run]))
        origin = runs.source[original][run]
        was_trained = origin < sources.trained

        # Where a file repeats its own row with a click, the row that is kept takes that click.
        clicked = self._starts[np.unique(run[is_todays & is_repeat & (labels == 1) & overlaps.is_exact])]
        yield self.positions[clicked[labels[clicked] == 0]], Fate.RELABELLED
        yield self.positions[is_todays & is_repeat], Fate.REPEAT
        yield self.positions[is_matched & ~was_trained], Fate.COPY
        yield self.positions[is_matched & was_trained], Fate.TRAINED

        # A click wins over a non-click, unless the file that had the click is gone.
        pair = origin * len(sources.ends) + runs.source[run]
        is_exact = np.isin(pair, overlaps.exact_pairs) | (sources.follows[runs.source[run]] == origin)
        may_correct = ((labels == 1) | sources.is_gone[origin]) & (
            sources.is_new[runs.source[run]] | ~was_trained
        )
        for label in (0, 1):
            rows = np.flatnonzero(is_matched & ~agrees & is_exact & may_correct & (labels == label))
            rows = rows[rank[rows] < runs.labels[original[run[rows]], 1 - label]]
            outdated = np.flatnonzero(labels == 1 - label)
            outdated = outdated[np.searchsorted(run[outdated], original[run[rows]]) + rank[rows]]
            yield self.positions[rows[was_trained[rows]]], Fate.CORRECTION
            yield self.positions[outdated], Fate.RELABELLED

    def _links(self, overlaps: Overlaps) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of an earlier and a later run of one identity, whose sources overlap."""
        runs, count = self.runs, len(self._sources.ends)
        earlier, later = runs.neighbours()
        follows = self._sources.follows[runs.source]
        is_found = np.isin(runs.source[earlier] * count + runs.source[later], overlaps.pairs)
        is_found &= follows[later] != runs.source[earlier]
        # A source that is known to be followed may lie further back than the neighbours.
        keys, wanted = runs.identity * count + runs.source, runs.identity * count + follows
        places = np.searchsorted(keys, wanted)
        known = np.flatnonzero((follows >= 0) & (keys[places] == wanted))
        return np.append(earlier[is_found], places[known]), np.append(later[is_found], known)

    def _ranks(self, chosen: np.ndarray) -> np.ndarray:
        """For each chosen row, how many chosen rows of its run come before it. For the others, 0."""
        before = np.cumsum(chosen) - chosen
        return np.asarray((before - before[self._starts][self._run]) * chosen)


def _supply(counts: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """[runs, 3]: by label, how many different rows there are in the earlier runs that each run is linked to.

    Those runs may be copies of each other, so only the rows that each has added are summed.
    """
    largest = np.zeros_like(counts)
    np.maximum.at(largest, later, counts[earlier])
    supply = largest
    while True:  # links lead backwards, so each round settles at least one more run of each identity
        summed = np.zeros_like(counts)
        np.add.at(summed, later, np.maximum(counts - supply, 0)[earlier])
        if np.array_equal(supply, supply := np.maximum(summed, largest)):
            return np.asarray(supply)
