"""What the rows say about a challenger and its champion, before any threshold is applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctrflow.evaluation.metrics.resampling import BLOCKS, Interval, resample_ratio
from ctrflow.evaluation.metrics.scoreboard import Scoreboard, row_losses

CONFIDENCE = 0.95
# Signal and calibration are side conditions, so luck must decide them more rarely than the comparison.
STRICT_CONFIDENCE = 0.99
SAME_SCORE = 1e-6  # a cache changes the order of sums, and so a score's last digits


class ScoredRows(NamedTuple):
    labels: np.ndarray
    weights: np.ndarray  # above 0
    challenger: np.ndarray
    champion: np.ndarray | None
    blocks: np.ndarray


@dataclass(frozen=True)
class SliceDifference:
    column: str
    label: str
    rows: int
    blocks: int  # about its users, or its rows if no user is named, up to BLOCKS
    champion_loss: float
    difference: float  # the challenger's log loss, less the champion's
    error: float  # its standard error


class SliceSums:
    """The paired difference in each slice of one column."""

    def __init__(self, column: str, labels: Sequence[str]) -> None:
        self._column, self._labels = column, labels
        self._weights, self._differences = np.zeros((2, len(labels), BLOCKS))
        self._totals = np.zeros((len(labels), 3))  # rows, the champion's loss, and the expected variance

    def add(self, rows: ScoredRows, member: np.ndarray) -> None:
        """`member` is [slices, rows]."""
        assert rows.champion is not None
        both = (rows.challenger, rows.champion)
        if_click, if_none = (
            np.subtract(*(row_losses(np.array(label), scores) for scores in both)) for label in (1, 0)
        )
        differences = rows.weights * np.where(rows.labels == 1, if_click, if_none)
        # A small slice that had no click by luck shows a steady difference with no spread. This is the spread
        # that the scores themselves expect.
        variances = np.maximum(*(p * (1 - p) for p in both)) * (rows.weights * (if_click - if_none)) ** 2
        losses = rows.weights * row_losses(rows.labels, rows.champion)
        for number, chosen in enumerate(map(np.flatnonzero, member)):
            self._weights[number] += np.bincount(rows.blocks[chosen], rows.weights[chosen], BLOCKS)
            self._differences[number] += np.bincount(rows.blocks[chosen], differences[chosen], BLOCKS)
            self._totals[number] += len(chosen), losses[chosen].sum(), variances[chosen].sum()

    def result(self) -> list[SliceDifference]:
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
    """Takes rows a batch at a time. Read its figures only after the last, since they are kept."""

    def __init__(self, training_rate: float, by_user: bool = False, sliced: Sequence[SliceSums] = ()) -> None:
        self.training_rate, self.by_user, self._sliced = training_rate, by_user, sliced
        self.challenger = Scoreboard()
        self.has_champion, self._largest_gap = False, 0.0
        self._champion_loss = self._champion_score = 0.0
        self._weights, self._clicks, self._scores, self._click_scores, self._differences = np.zeros(
            (5, BLOCKS)
        )

    def add(self, rows: ScoredRows, members: Sequence[np.ndarray] = ()) -> "Evidence":
        """`members` say for each sliced column which rows are in which slice."""
        rows = rows._replace(weights=rows.weights.astype(np.float64))

        def by_block(values: np.ndarray | int) -> np.ndarray:
            return np.bincount(rows.blocks, rows.weights * values, BLOCKS)

        self.challenger.add(rows.labels, rows.challenger, rows.weights)
        self._weights += by_block(1)
        self._clicks += by_block(rows.labels)
        self._scores += by_block(rows.challenger)
        self._click_scores += by_block(rows.labels * rows.challenger)
        if rows.champion is not None:
            losses, self.has_champion = row_losses(rows.labels, rows.champion), True
            self._differences += by_block(row_losses(rows.labels, rows.challenger) - losses)
            self._champion_loss += float((rows.weights * losses).sum())
            self._champion_score += float((rows.weights * rows.champion).sum())
            self._largest_gap = max(self._largest_gap, float(np.abs(rows.challenger - rows.champion).max()))
        for sums, member in zip(self._sliced, members, strict=True):
            sums.add(rows, member)
        return self

    @property
    def blocks(self) -> int:
        return int(np.count_nonzero(self._weights))

    @property
    def is_identical(self) -> bool:
        return self.has_champion and self._largest_gap <= SAME_SCORE

    @property
    def champion_loss(self) -> float:
        return self._champion_loss / self.challenger.weight

    @property
    def rival_mean_score(self) -> float:
        """The champion's. Without one, the rival is the training rows' click rate."""
        return self._champion_score / self.challenger.weight if self.has_champion else self.training_rate

    @cached_property
    def auc(self) -> float:
        return self.challenger.auc()

    @cached_property
    def difference(self) -> Interval:
        """The challenger's log loss, less the champion's."""
        if self.is_identical:
            return Interval(estimate=0, low=0, high=0)
        return resample_ratio(self._differences, self._weights, CONFIDENCE)

    @cached_property
    def covariance(self) -> Interval:
        """Of the challenger's scores and the labels. It shows a signal on a quarter of the rows that a
        comparison of log losses with a constant would need.
        """
        rate, score = self.challenger.click_rate(), self.challenger.mean_score()
        products = (
            self._click_scores - rate * self._scores - score * self._clicks + rate * score * self._weights
        )
        return resample_ratio(products, self._weights, STRICT_CONFIDENCE)

    @cached_property
    def observed_over_predicted(self) -> Interval:
        predicted = np.maximum(self._scores, 1e-7 * self._weights)  # a score can round to 0
        return resample_ratio(self._clicks, predicted, STRICT_CONFIDENCE)

    @cached_property
    def slices(self) -> list[SliceDifference]:
        return [piece for sums in self._sliced for piece in sums.result()]
