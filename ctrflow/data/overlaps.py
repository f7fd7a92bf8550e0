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


class _PairCounts(NamedTuple):
    """For each pair of sources, counts of the identities that both have."""

    ties: np.ndarray  # with as many rows in the one as in the other
    # With two more rows in the earlier source, or in the later one, less those that have just two rows there.
    # Adding a source's doubles gives the same count over all identities, shared or not.
    earlier_leads: np.ndarray
    later_leads: np.ndarray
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
    doubled: np.ndarray  # for each source, whether it holds copies of its own rows
    is_exact: bool = False  # whether no row at all is equal by chance


class OverlapCounter:
    """Takes the runs of one range of hashes at a time. Its memory grows with the pairs, not with the rows."""

    def __init__(self, sources: int) -> None:
        self._sources, self._rows = sources, 0
        self._by_size = np.zeros((sources, 5), np.int64)  # identities of 1, 2, 3 and more rows
        self._doubles = np.zeros((sources, 3), np.int64)  # identities of two rows, by their clicks
        self._pairs, self._counts = np.empty(0, np.int64), np.empty((len(_PairCounts._fields), 0))

    def add(self, runs: Runs) -> None:
        sizes = runs.sizes
        self._rows += int(sizes.sum())
        self._by_size += _tally(runs.source, np.minimum(sizes, 4), self._by_size.shape)
        self._doubles += _tally(runs.source[sizes == 2], runs.labels[sizes == 2, 1], self._doubles.shape)

        earlier, later = runs.neighbours()
        lead = sizes[earlier] - sizes[later]
        first, second = (runs.labels[some] * (lead == 0)[:, None] for some in (earlier, later))
        shared = np.minimum(first, second)
        counts = _PairCounts(
            lead == 0,
            (lead == 2).astype(int) - (sizes[earlier] == 2),
            (lead == -2).astype(int) - (sizes[later] == 2),
            *(labels[:, label] for label in (1, 0) for labels in (first, second, shared)),
        )
        pairs = runs.source[earlier] * self._sources + runs.source[later]
        self._pairs, places = np.unique(np.concatenate([self._pairs, pairs]), return_inverse=True)
        self._counts = np.stack(
            [np.bincount(places, np.concatenate(both)) for both in zip(self._counts, counts, strict=True)]
        )

    def by_evidence(self) -> Overlaps:
        """If two sources are independent samples, the rows of an identity fall to them as coins do. A tie is
        then at most twice as likely as the geometric mean of the two leads by two. That holds for sources of
        any size, and drift between them only makes ties rarer.
        """
        found, (earlier, later) = _PairCounts(*self._counts), np.divmod(self._pairs, self._sources)
        doubles = self._by_size[:, 2]
        first, second = found.earlier_leads + doubles[earlier], found.later_leads + doubles[later]
        by_chance = 2 * np.sqrt(first * second)
        most = 2 * np.sqrt((first + 1) * (second + 1))
        most += DEVIATIONS * np.sqrt(most + first + second + 2)
        if not self._by_size[:, 2:].any() and self._rows >= MIN_UNIQUE_ROWS * self._sources:
            most[:] = FEW_TIES

        copied_share = 1 - by_chance / np.maximum(found.ties, 1)
        overlap = (found.ties > most) & (found.agreement >= AGREEMENT * copied_share)
        return Overlaps(self._pairs[overlap], self._pairs[overlap & (copied_share >= 0.9)], self._doubled())

    def every_repeat(self) -> Overlaps:
        """For identities that are never equal by chance."""
        return Overlaps(self._pairs, self._pairs, self._by_size[:, 2:].any(axis=1), is_exact=True)

    def unrelated_pairs(self) -> np.ndarray:
        """The pairs that share identities, but whose labels are plainly no copies."""
        found = _PairCounts(*self._counts)
        return np.asarray(
            self._pairs[(found.agreement < AGREEMENT) & (np.min(found.comparable, axis=0) >= MIN_CLICKS)]
        )

    def _doubled(self) -> np.ndarray:
        """In any mixture of Poisson counts, `doubles ** 2 <= 1.5 * singles * triples`."""
        singles, doubles, triples = self._by_size[:, 1] + 1, self._by_size[:, 2], self._by_size[:, 3] + 1
        by_chance = np.sqrt(1.5 * singles * triples)
        most = by_chance + DEVIATIONS * np.sqrt(by_chance + 1.5 * (singles + triples) / 4)
        others, mixed, clicks = self._doubles.T
        agreeing = np.minimum(others, clicks)
        return np.asarray((doubles > most) & (agreeing > AGREEMENT * (agreeing + mixed / 2)))


def _tally(sources: np.ndarray, cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(sources * shape[1] + cells, minlength=shape[0] * shape[1]).reshape(shape)
