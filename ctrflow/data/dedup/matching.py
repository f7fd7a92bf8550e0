"""Matching each copied row with the earlier row that it repeats, for one bucket of hashes at a time.

Equal rows cannot be told apart, so they are counted: if the files that a file overlaps have n rows of an
identity, then n of the file's own rows of that identity are copies. Rows of the same label are matched first.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.compared_files import ComparedFiles
from ctrflow.data.dedup.overlaps import Overlaps
from ctrflow.data.dedup.runs import CLICK, NON_CLICK, count_cells
from ctrflow.data.dedup.spilled_rows import Bucket


class RowStatus(IntEnum):
    """What becomes of a row. The order matters: kept rows come first, and bad rows last."""

    KEPT = 0
    RELABELLED = 1  # kept with the other label, which a later copy has
    TRAINED = 2  # left out, since the model that is being continued has learnt it
    COPY = 3  # left out, since another current file has it
    REPEAT = 4  # left out, since its own file has it already
    CORRECTION = 5  # trained on again, since the model has learnt it with the other label
    REUSED_ID = 6  # a bad row: an earlier row of its file has the same data.id and other values
    NO_ID = 7  # a bad row: its data.id is empty
    WRONG_CLOCK = 8  # a bad row: its time is far outside the log


class _Matches(NamedTuple):
    """Which rows of a bucket are copies of rows in earlier files. Each array is [rows]."""

    is_copy: np.ndarray
    has_other_label: np.ndarray  # whether it is a copy, but no earlier row of its own label was left for it
    rank: np.ndarray  # for those rows, how many such rows come before it in its run
    first_run: np.ndarray  # for a copy, the index of the earliest run that its own run repeats


class Matcher:
    """Finds the status of each row in one bucket. `originals` come from `known_originals`.

    `can_lose_clicks` is whether a file that is written again may take a click back. It is false for a
    label under `data.events`, whose old clicks may have been deleted while their rows were kept.
    """

    def __init__(
        self,
        bucket: Bucket,
        files: ComparedFiles,
        overlaps: Overlaps,
        originals: np.ndarray,
        can_lose_clicks: bool,
    ) -> None:
        self._can_lose_clicks = can_lose_clicks
        self._bucket, self._files, self._overlaps, self._originals = bucket, files, overlaps, originals
        sizes = bucket.runs.sizes
        self._run_starts = np.cumsum(sizes) - sizes  # the index of each run's first row
        self._file = bucket.runs.file[bucket.run]  # the number of each row's file

    def statuses(self) -> Iterator[tuple[np.ndarray, RowStatus]]:
        """Yields positions of rows, with their status. A row may come twice, and a row that is kept never."""
        positions, labels, value_bits, run, runs = self._bucket
        is_current = self._file >= self._files.first_current
        factors = np.where(runs.file >= self._files.first_current, self._overlaps.copy_factors[runs.file], 1)
        distinct = -(-runs.labels // factors[:, None])  # [runs, 3]: without a file's copies of itself

        if self._overlaps.is_by_id:
            is_repeat = is_current & (np.arange(len(run)) > self._run_starts[run])
            # Where a file repeats its own row with a click, the row that is kept takes that click.
            kept = self._run_starts[np.unique(run[is_repeat & (labels == CLICK)])]
            yield positions[kept[labels[kept] == NON_CLICK]], RowStatus.RELABELLED
        else:
            is_repeat = is_current & (self._ranks_by_label(is_current) >= distinct[run, labels])
        yield positions[is_repeat], RowStatus.REPEAT

        matches = self._match(is_current & ~is_repeat, distinct)
        was_trained = runs.file[matches.first_run] < self._files.first_current
        yield positions[matches.is_copy & ~was_trained], RowStatus.COPY
        yield positions[matches.is_copy & was_trained], RowStatus.TRAINED
        yield from self._corrections(matches, was_trained)
        yield positions[value_bits != value_bits[self._run_starts[run]]], RowStatus.REUSED_ID

    def _match(self, is_candidate: np.ndarray, distinct: np.ndarray) -> _Matches:
        """Pairs the candidate rows off with the distinct rows of the earlier runs that their runs repeat."""
        labels, run = self._bucket.labels, self._bucket.run
        earlier, later = self._linked_runs()
        available = _rows_in_earlier_runs(distinct, earlier, later)
        has_same_label = is_candidate & (self._ranks_by_label(is_candidate) < available[run, labels])
        left_over = available - count_cells(run[has_same_label], labels[has_same_label], available.shape)
        is_unmatched = is_candidate & ~has_same_label
        rank = self._ranks(is_unmatched)
        has_other_label = is_unmatched & (rank < left_over.sum(axis=1)[run])

        first_runs = np.full(len(distinct), len(distinct) - 1)
        np.minimum.at(first_runs, later, earlier)
        return _Matches(has_same_label | has_other_label, has_other_label, rank, first_runs[run])

    def _corrections(
        self, matches: _Matches, was_trained: np.ndarray
    ) -> Iterator[tuple[np.ndarray, RowStatus]]:
        """Yields the copies whose label replaces their original's label, and those originals."""
        positions, labels, _, run, runs = self._bucket
        file, first_file = self._file, runs.file[matches.first_run]
        # Among rows that may be equal by chance, another label is no sign of a correction.
        is_true_copy = self._overlaps.chance_free_pairs.contains(first_file, file)
        is_true_copy |= self._originals[file] == first_file
        # A click wins over a non-click, unless the file that had the click is gone.
        wins = (labels == CLICK) | (self._files.is_gone[first_file] & self._can_lose_clicks)
        # A file that the ingest log knows has made its corrections already.
        is_unapplied = self._files.is_new[file] | ~was_trained
        corrects = matches.has_other_label & is_true_copy & wins & is_unapplied

        for label, old_label in ((NON_CLICK, CLICK), (CLICK, NON_CLICK)):
            rows = np.flatnonzero(corrects & (labels == label))
            rows = rows[matches.rank[rows] < runs.labels[matches.first_run[rows], old_label]]
            # The nth correcting row of a run replaces the nth row with the old label in the first run.
            old_rows = np.flatnonzero(labels == old_label)
            outdated = old_rows[np.searchsorted(run[old_rows], matches.first_run[rows]) + matches.rank[rows]]
            yield positions[rows[was_trained[rows]]], RowStatus.CORRECTION
            yield positions[outdated], RowStatus.RELABELLED

    def _linked_runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs of an earlier and a later run that have one identity, and whose files overlap."""
        runs = self._bucket.runs
        original = self._originals[runs.file]
        earlier, later = runs.neighbours()
        is_linked = self._overlaps.pairs.contains(runs.file[earlier], runs.file[later])
        is_linked &= original[later] != runs.file[earlier]  # those links are added below

        # The run in a file's known original may lie further back than the neighbours, so it is searched for.
        identity_start = runs.identity * len(self._files)
        sort_keys, wanted = identity_start + runs.file, identity_start + original
        found = np.searchsorted(sort_keys, wanted)
        with_original = np.flatnonzero((original >= 0) & (sort_keys[found] == wanted))
        return np.append(earlier[is_linked], found[with_original]), np.append(later[is_linked], with_original)

    def _ranks(self, is_chosen: np.ndarray) -> np.ndarray:
        """Returns, for each chosen row, how many chosen rows of its run come before it. Other rows get 0."""
        before = np.cumsum(is_chosen) - is_chosen
        return np.asarray((before - before[self._run_starts][self._bucket.run]) * is_chosen)

    def _ranks_by_label(self, is_chosen: np.ndarray) -> np.ndarray:
        """Like `_ranks`, but counts only the rows that have the same label."""
        labels = self._bucket.labels
        return self._ranks(is_chosen & (labels == CLICK)) + self._ranks(is_chosen & (labels == NON_CLICK))


def _rows_in_earlier_runs(counts: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Returns [runs, 3]: by label, how many different rows the earlier runs that are linked to each run hold.

    Those earlier runs may be copies of each other, so only the rows that each one has added are summed.
    """
    largest = np.zeros_like(counts)
    np.maximum.at(largest, later, counts[earlier])
    available = largest
    while True:  # links lead backwards, so each round settles at least one more run of each identity
        added = np.zeros_like(counts)
        np.add.at(added, later, np.maximum(counts - available, 0)[earlier])
        previous, available = available, np.maximum(added, largest)
        if np.array_equal(previous, available):
            return np.asarray(available)
