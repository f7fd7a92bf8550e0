"""The statistics of a challenger and the champion on the same rows, before the gate applies a threshold.

Rows are summed into *blocks*, which the bootstrap resamples. With `evaluation.user`, all rows of a user are
in one block. A *difference* is always the challenger's log loss minus the champion's, so lower is better.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.resampling import BLOCKS, Interval, resample_ratio
from ctrflow.evaluation.metrics.scoreboard import Scoreboard, row_losses

CONFIDENCE = 0.95  # of the one-sided bounds on the difference
# The signal and calibration checks are side conditions, so luck must decide them more rarely than it decides
# the comparison of log losses.
STRICT_CONFIDENCE = 0.99
SAME_SCORE = 1e-6  # scores this close are equal: a cache reorders sums, which changes the last digits


class ScoredRows(NamedTuple):
    """A batch of one task's rows, with both models' scores. Every array is [rows]."""

    labels: np.ndarray
    weights: np.ndarray  # all above 0
    challenger: np.ndarray
    champion: np.ndarray | None  # None if there is no champion, or if the champion lacks this task
    blocks: np.ndarray  # each row's block, from 0 to BLOCKS - 1


def blocks_of(table: pa.Table, user: Column | None, start: int) -> np.ndarray:
    """Returns [rows] int64: the block of each judged row. `start` counts the judged rows before these."""
    units = np.arange(start, start + len(table), dtype=np.uint64)
    if user:  # a row whose user is null is resampled by itself
        units = np.where(table[user.key].is_valid().to_numpy(), row_hashes(table, [user]), units)
    return (units % BLOCKS).astype(np.int64)


@dataclass(frozen=True)
class SliceDifference:
    """How the two models' log losses compare in one slice."""

    column: str
    label: str  # the slice's name
    rows: int
    blocks: int  # about the number of its users, or of its rows without evaluation.user, up to BLOCKS
    champion_loss: float
    difference: float  # the challenger's log loss, less the champion's
    error: float  # the standard error of `difference`


class SliceSums:
    """Sums up the difference in each slice of one column. `labels` are the slices' names."""

    def __init__(self, column: str, labels: Sequence[str]) -> None:
        self._column, self._labels = column, labels
        self._weights, self._differences = np.zeros((2, len(labels), BLOCKS))
        self._totals = np.zeros((len(labels), 3))  # rows, the champion's loss, and the expected variance

    def add(self, rows: ScoredRows, member: np.ndarray) -> None:
        """Adds a batch that has the champion's scores. `member` is [slices, rows] bool."""
        assert rows.champion is not None
        both = (rows.challenger, rows.champion)
        if_click, if_non_click = (
            np.subtract(*(row_losses(np.array(label), scores) for scores in both)) for label in (1, 0)
        )
        differences = rows.weights * np.where(rows.labels == 1, if_click, if_non_click)
        # A small slice that had no click by luck shows a steady difference with no variance. So the variance
        # that the scores themselves predict is a floor.
        variances = np.maximum(*(p * (1 - p) for p in both)) * (rows.weights * (if_click - if_non_click)) ** 2
        losses = rows.weights * row_losses(rows.labels, rows.champion)
        for number, chosen in enumerate(map(np.flatnonzero, member)):
            self._weights[number] += np.bincount(rows.blocks[chosen], rows.weights[chosen], BLOCKS)
            self._differences[number] += np.bincount(rows.blocks[chosen], differences[chosen], BLOCKS)
            self._totals[number] += len(chosen), losses[chosen].sum(), variances[chosen].sum()

    def result(self) -> list[SliceDifference]:
        """Returns the difference in each slice that has any rows."""
        found = []
        for label, weights, differences, (rows, loss, expected) in zip(
            self._labels, self._weights, self._differences, self._totals, strict=True
        ):
            if rows:
                blocks, weight = int(np.count_nonzero(weights)), float(weights.sum())
                mean = float(differences.sum()) / weight
                observed = ((differences - mean * weights) ** 2).sum() * blocks / max(blocks - 1, 1)
                error = float(np.sqrt(max(observed, expected))) / weight
                found.append(
                    SliceDifference(self._column, label, int(rows), blocks, loss / weight, mean, error)
                )
        return found


class Evidence:
    """One task's statistics on the judged rows, which are added a batch at a time.

    Read the properties only after the last batch, since some are cached. `challenger` is the challenger's
    scoreboard.
    """

    def __init__(self, training_rate: float, by_user: bool = False, sliced: Sequence[SliceSums] = ()) -> None:
        """`training_rate` is the click rate of the challenger's training rows. `by_user` says whether blocks
        hold whole users, and `sliced` has the sums for each column whose slices are checked.
        """
        self.training_rate = training_rate
        self.by_user = by_user
        self.challenger = Scoreboard()
        self.has_champion = False  # until rows with a champion's scores are added
        self._sliced = sliced
        self._largest_gap = 0.0  # between the two models' scores of one row
        self._champion_loss = self._champion_score = 0.0  # weighted sums over all rows
        # Each of these is a weighted sum for each block, [BLOCKS].
        self._weights, self._clicks, self._scores = np.zeros((3, BLOCKS))
        self._click_scores, self._differences = np.zeros((2, BLOCKS))

    def add(self, rows: ScoredRows, members: Sequence[np.ndarray] = ()) -> "Evidence":
        """Adds a batch, and returns this object. `members` has [slices, rows] bool for each sliced column."""
        rows = rows._replace(weights=rows.weights.astype(np.float64))

        def by_block(values: np.ndarray | int) -> np.ndarray:
            return np.bincount(rows.blocks, rows.weights * values, BLOCKS)

        self.challenger.add(rows.labels, rows.challenger, rows.weights)
        self._weights += by_block(1)
        self._clicks += by_block(rows.labels)
        self._scores += by_block(rows.challenger)
        self._click_scores += by_block(rows.labels * rows.challenger)
        if rows.champion is not None:
            self.has_champion = True
            losses = row_losses(rows.labels, rows.champion)
            self._differences += by_block(row_losses(rows.labels, rows.challenger) - losses)
            self._champion_loss += float((rows.weights * losses).sum())
            self._champion_score += float((rows.weights * rows.champion).sum())
            self._largest_gap = max(self._largest_gap, float(np.abs(rows.challenger - rows.champion).max()))
        for sums, member in zip(self._sliced, members, strict=True):
            sums.add(rows, member)
        return self

    @property
    def blocks(self) -> int:
        """The number of blocks that have rows. While users are few, this is about the number of users."""
        return int(np.count_nonzero(self._weights))

    @property
    def is_identical(self) -> bool:
        """Whether the challenger gave every row the champion's score, to within SAME_SCORE."""
        return self.has_champion and self._largest_gap <= SAME_SCORE

    @property
    def champion_loss(self) -> float:
        """The champion's log loss."""
        return self._champion_loss / self.challenger.weight

    @property
    def reference_mean_score(self) -> float:
        """The champion's mean score, or without a champion, the click rate of the training rows."""
        return self._champion_score / self.challenger.weight if self.has_champion else self.training_rate

    @cached_property
    def auc(self) -> float:
        """The challenger's AUC."""
        return self.challenger.auc()

    @cached_property
    def difference(self) -> Interval:
        """The challenger's log loss minus the champion's, with bounds at CONFIDENCE."""
        if self.is_identical:
            return Interval(estimate=0, low=0, high=0)
        return resample_ratio(self._differences, self._weights, CONFIDENCE)

    @cached_property
    def covariance(self) -> Interval:
        """The covariance of the challenger's scores and the labels, with bounds at STRICT_CONFIDENCE.

        It shows that a model has learnt something on a quarter of the rows that a comparison with a
        constant's log loss would need.
        """
        rate, score = self.challenger.click_rate(), self.challenger.mean_score()
        products = (
            self._click_scores - rate * self._scores - score * self._clicks + rate * score * self._weights
        )
        return resample_ratio(products, self._weights, STRICT_CONFIDENCE)

    @cached_property
    def observed_over_predicted(self) -> Interval:
        """The clicks divided by the sum of the challenger's scores, with bounds at STRICT_CONFIDENCE."""
        predicted = np.maximum(self._scores, 1e-7 * self._weights)  # a score can round to 0
        return resample_ratio(self._clicks, predicted, STRICT_CONFIDENCE)

    @cached_property
    def slices(self) -> list[SliceDifference]:
        """The difference in every slice that has rows, for all sliced columns."""
        return [piece for sums in self._sliced for piece in sums.result()]
