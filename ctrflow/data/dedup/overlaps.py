"""Telling copied rows from rows that are equal by chance.

Many logs repeat rows by nature: the same user sees the same item again. Chance repeats rows within a file as
readily as between two files, and gives each repeat a label of its own. Copies do neither. So two files
overlap if they share many more rows than their own repeats explain, and if the labels of those rows agree.

A *source* is one of today's files, or the rows of an earlier file that a model was trained on.
"""

from typing import NamedTuple

import numpy as np

UNKNOWN_LABEL = 2  # of a row in a ledger of format 1
NEIGHBOURS = 8  # the rows of an identity are compared with those of this many earlier sources that have it
DEVIATIONS = 4  # by which the shared rows must exceed what chance would give
AGREEMENT = 0.8  # of the clicks that copies would share, the least share that must be found
# If no source repeats a row, and they have this many rows on average, chance explains only FEW_TIES.
MIN_UNIQUE_ROWS, FEW_TIES = 100, 2
MIN_CLICKS = 10  # fewer cannot show that labels are unrelated
MAX_DOUBTFUL = 0.02  # the share of a source's rows for which it may stay unknown whether they are copies
NEARLY_ALL = 0.98
LOPSIDED = 0.2  # copies lack a class if they have less than this much of its usual share
MULTIPLES = np.arange(2, 9)  # how many times a source may hold all of its rows


class Runs(NamedTuple):
    """The rows of one identity in one source, sorted by identity and then by source."""

    identity: np.ndarray  # a number for each distinct hash
    source: np.ndarray
    labels: np.ndarray  # [runs, 3]: the count of non-clicks, of clicks, and of unknown labels

    @property
    def sizes(self) -> np.ndarray:
        return np.asarray(self.labels.sum(axis=1))

    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of an earlier and a later run of one identity."""
        later = [
            gap + np.flatnonzero(self.identity[gap:] == self.identity[:-gap])
            for gap in range(1, NEIGHBOURS + 1)
        ]
        return np.concatenate([runs - gap for gap, runs in enumerate(later, 1)]), np.concatenate(later)


def find_runs(hashes: np.ndarray, sources: np.ndarray, labels: np.ndarray) -> tuple[Runs, np.ndarray]:
    """The runs of rows that are sorted by hash and then by source, and the number of each row's run."""
    starts_identity = np.append(True, hashes[1:] != hashes[:-1])
    starts_run = starts_identity | np.append(True, sources[1:] != sources[:-1])
    run, starts = np.cumsum(starts_run) - 1, np.flatnonzero(starts_run)
    counts = np.bincount(run * 3 + labels, minlength=3 * len(starts)).reshape(-1, 3)
    return Runs(np.cumsum(starts_identity)[starts], sources[starts], counts), run


class _PairCounts(NamedTuple):
    """For each pair of sources, counts of the identities that both have."""

    ties: np.ndarray  # with as many rows in the one as in the other
    # With two more rows in the earlier source, or in the later one, less those that have just two rows there.
    # Adding a source's doubles gives the same count over all identities, shared or not.
    earlier_leads: np.ndarray
    later_leads: np.ndarray
    matches: np.ndarray  # the rows that can be paired off
    uneven_matches: np.ndarray  # of those, the ones that are in no tie
    # Of the rows in the ties:
    earlier_clicks: np.ndarray
    later_clicks: np.ndarray
    shared_clicks: np.ndarray
    earlier_others: np.ndarray
    later_others: np.ndarray
    shared_others: np.ndarray

    @property
    def comparable(self) -> np.ndarray:
        """The lesser count of clicks and of non-clicks, so that a late click is no disagreement."""
        return np.minimum([self.earlier_clicks, self.earlier_others], [self.later_clicks, self.later_others])

    @property
    def agreement(self) -> np.ndarray:
        """The share of those that both sources have, in the class where it is least. For copies it is 1."""
        shared, most = np.array([self.shared_clicks, self.shared_others]), self.comparable
        return np.asarray(np.divide(shared, most, out=np.ones(most.shape), where=most > 0).min(axis=0))


class Overlaps(NamedTuple):
    """A pair of sources is the number `earlier * sources + later`."""

    pairs: np.ndarray  # that overlap
    exact_pairs: np.ndarray  # of those, the pairs in which hardly any row is equal by chance
    multiples: np.ndarray  # for each source, how many times it holds those of its rows that it repeats
    is_exact: bool = False  # whether no row at all is equal by chance
    # Pairs that overlap, but whose copies cannot be told from their other repeats. A source may pair itself.
    doubtful_pairs: np.ndarray = np.empty(0, np.int64)
    # Pairs that share the rows of one class only, as when a column was rewritten in the clicked rows.
    lopsided_pairs: np.ndarray = np.empty(0, np.int64)


class OverlapCounter:
    """Takes the runs of one range of hashes at a time. Its memory grows with the pairs, not with the rows."""

    def __init__(self, sources: int) -> None:
        self._sources = sources
        self._labels = np.zeros((sources, 3))  # rows, as in Runs
        self._by_size = np.zeros((sources, MULTIPLES[-1] + 2), np.int64)  # identities of 1, 2, … more rows
        self._doubles = np.zeros((sources, 3), np.int64)  # identities of two rows, by their clicks
        self._odd_repeats = np.zeros(sources)  # rows of the identities that have 3, 5, 7 and so on
        self._divisible = np.zeros((sources, len(MULTIPLES)))  # rows whose labels come so many times each
        self._pairs, self._counts = np.empty(0, np.int64), np.empty((len(_PairCounts._fields), 0))

    def add(self, runs: Runs) -> None:
        sizes = runs.sizes
        for label in range(3):
            self._labels[:, label] += np.bincount(runs.source, runs.labels[:, label], self._sources)
        self._by_size += _tally(runs.source, np.minimum(sizes, MULTIPLES[-1] + 1), self._by_size.shape)
        self._doubles += _tally(runs.source[sizes == 2], runs.labels[sizes == 2, 1], self._doubles.shape)
        source, labels, size = runs.source[sizes > 1], runs.labels[sizes > 1], sizes[sizes > 1]
        self._odd_repeats += np.bincount(source, size * (size % 2), self._sources)
        for number, multiple in enumerate(MULTIPLES):
            is_divisible = ~(labels % multiple).any(axis=1)
            self._divisible[:, number] += np.bincount(source, size * is_divisible, self._sources)

        earlier, later = runs.neighbours()
        matches = np.minimum(sizes[earlier], sizes[later])
        lead = sizes[earlier] - sizes[later]
        first, second = (runs.labels[some] * (lead == 0)[:, None] for some in (earlier, later))
        shared = np.minimum(first, second)
        counts = _PairCounts(
            lead == 0,
            (lead == 2).astype(int) - (sizes[earlier] == 2),
            (lead == -2).astype(int) - (sizes[later] == 2),
            matches,
            matches * (lead != 0),
            *(labels[:, label] for label in (1, 0) for labels in (first, second, shared)),
        )
        pairs = runs.source[earlier] * self._sources + runs.source[later]
        self._pairs, places = np.unique(np.concatenate([self._pairs, pairs]), return_inverse=True)
        self._counts = np.stack(
            [np.bincount(places, np.concatenate(both)) for both in zip(self._counts, counts, strict=True)]
        )

    def by_evidence(self) -> Overlaps:
        """For identities that may be equal by chance."""
        found, (earlier, later) = _PairCounts(*self._counts), np.divmod(self._pairs, self._sources)
        copied_share, is_found, is_certain = self._test_ties()
        is_found &= found.agreement >= AGREEMENT * copied_share

        # Equal rows are matched by their counts. That is right if one source holds all of the other, and
        # otherwise only as far as the two have no further repeats in common.
        rows = self._labels.sum(axis=1)
        is_contained = np.isin(later, later[is_found & (found.matches >= NEARLY_ALL * rows[later])])
        is_contained |= found.matches >= NEARLY_ALL * rows[earlier]
        is_uneven = found.uneven_matches > MAX_DOUBTFUL * np.minimum(rows[earlier], rows[later])
        is_doubtful = is_found & is_uneven & ~is_contained

        tied = np.array([found.later_others, found.later_clicks])
        usual = self._labels[later, :2].T / rows[later] * tied.sum(axis=0)
        is_lopsided = is_found & ((tied < LOPSIDED * usual) & (usual >= 3 * MIN_CLICKS)).any(axis=0)

        is_found &= ~is_doubtful & ~is_lopsided
        multiples, doubtful = self._multiples()
        return Overlaps(
            pairs=self._pairs[is_found],
            exact_pairs=self._pairs[is_found & (copied_share >= 0.9)],
            multiples=multiples,
            doubtful_pairs=np.append(self._pairs[is_doubtful & is_certain], doubtful * (self._sources + 1)),
            lopsided_pairs=self._pairs[is_lopsided],
        )

    def every_repeat(self) -> Overlaps:
        """For identities that are never equal by chance."""
        return Overlaps(self._pairs, self._pairs, 1 + self._by_size[:, 2:].any(axis=1), is_exact=True)

    def plain_pairs(self) -> np.ndarray:
        """The pairs that overlap beyond doubt, in both classes."""
        found, (_, _, is_certain) = _PairCounts(*self._counts), self._test_ties()
        has_both = np.min(found.comparable, axis=0) >= MIN_CLICKS
        return np.asarray(self._pairs[is_certain & has_both & (found.agreement >= 0.9)])

    def unrelated_pairs(self) -> np.ndarray:
        """The pairs that share identities, but whose labels are plainly no copies."""
        found = _PairCounts(*self._counts)
        return np.asarray(
            self._pairs[(found.agreement < AGREEMENT) & (np.min(found.comparable, axis=0) >= MIN_CLICKS)]
        )

    def _test_ties(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair: the share of its ties that chance does not explain, whether they are too many for
        chance, and whether they are so by twice as much.

        If two sources are independent samples, the rows of an identity fall to them as coins do. A tie is
        then at most twice as likely as the geometric mean of the two leads by two. That holds for sources of
        any size, and drift between them only makes ties rarer.
        """
        found, (earlier, later) = _PairCounts(*self._counts), np.divmod(self._pairs, self._sources)
        doubles = self._by_size[:, 2]
        first, second = found.earlier_leads + doubles[earlier], found.later_leads + doubles[later]
        copied_share = 1 - 2 * np.sqrt(first * second) / np.maximum(found.ties, 1)
        expected = 2 * np.sqrt((first + 1) * (second + 1))
        excess = (found.ties - expected) / np.sqrt(expected + first + second + 2)
        is_unique = not self._by_size[:, 2:].any() and self._labels.sum() >= MIN_UNIQUE_ROWS * self._sources
        is_found = found.ties > FEW_TIES if is_unique else excess > DEVIATIONS
        return copied_share, is_found, excess > 2 * DEVIATIONS

    def _multiples(self) -> tuple[np.ndarray, np.ndarray]:
        """How many times each source holds its copied rows, and the sources for which that is in doubt."""
        rows = self._labels.sum(axis=1, keepdims=True)
        # Many rows must be unique but for their copies. A short cycle of rows is divisible too.
        is_whole = (self._divisible >= NEARLY_ALL * rows) & (self._by_size[:, MULTIPLES] >= MIN_UNIQUE_ROWS)
        whole = np.where(is_whole, MULTIPLES, 1).max(axis=1)

        # A part of a source may be doubled. In any mixture of Poisson counts, which is what chance gives,
        # `doubles ** 2 <= 1.5 * singles * triples`.
        singles, doubles, triples = self._by_size[:, 1] + 1, self._by_size[:, 2], self._by_size[:, 3] + 1
        by_chance = np.sqrt(1.5 * singles * triples)
        most = by_chance + DEVIATIONS * np.sqrt(by_chance + 1.5 * (singles + triples) / 4)
        others, mixed, clicks = self._doubles.T
        agreeing = np.minimum(others, clicks)
        is_partly = (whole == 1) & (doubles > most) & (agreeing > AGREEMENT * (agreeing + mixed / 2))
        is_doubtful = is_partly & (self._odd_repeats > MAX_DOUBTFUL * rows[:, 0])
        return np.where(is_partly & ~is_doubtful, 2, whole), np.flatnonzero(is_doubtful)


def _tally(sources: np.ndarray, cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(sources * shape[1] + cells, minlength=shape[0] * shape[1]).reshape(shape)
