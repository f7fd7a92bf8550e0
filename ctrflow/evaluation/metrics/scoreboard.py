"""How good scores are."""

import numpy as np

from ctrflow.data.storage.histogram import Histogram
from ctrflow.records import Record

MAX_SCORES = 1 << 18
_CLOSEST = 1e-7  # float32 rounds a confident score to 0 or 1, whose loss would be infinite


class Metrics(Record):
    auc: float
    logloss: float


class Scoreboard:
    """Takes labels and scores a batch at a time. Its memory does not grow with the rows.

    Sums are exact. So are the curves up to `limit` distinct scores; past that, the nearest count as ties.
    `rows` and `clicks` count rows. Every other figure is weighted.
    """

    def __init__(self, limit: int = MAX_SCORES) -> None:
        self._scores, self._loss, self._predicted = Histogram(limit, classes=2), 0.0, 0.0
        self._classes = np.zeros(2)  # the weight of each
        self.rows = self.clicks = 0

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> "Scoreboard":
        self.rows, self.clicks = self.rows + len(labels), self.clicks + int(np.count_nonzero(labels))
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        counted = weights > 0
        labels, scores, weights = labels[counted].astype(np.int8), scores[counted], weights[counted]
        self._scores.add(scores, labels, weights)
        self._loss += float((weights * row_losses(labels, scores)).sum())
        self._predicted += float((weights * scores).sum())
        self._classes += np.bincount(labels, weights, minlength=2)
        return self

    @property
    def weight(self) -> float:
        return float(self._classes.sum())

    @property
    def has_both_classes(self) -> bool:
        return bool(self._classes.all())

    def metrics(self) -> Metrics:
        return Metrics(auc=self.auc(), logloss=self.log_loss())

    def auc(self) -> float:
        false, true = self.roc_curve()
        return float((np.diff(false) * (true[1:] + true[:-1]) / 2).sum())

    def pr_auc(self) -> float:
        """Average precision. Straight lines between the curve's points would flatter it."""
        recall, precision = self.precision_recall_curve()
        return float((np.diff(recall, prepend=0) * precision).sum())

    def log_loss(self) -> float:
        return self._loss / self.weight

    def constant_log_loss(self, score: float) -> float:
        """Of giving every row this score."""
        return float(np.average(row_losses(np.arange(2), np.full(2, score)), weights=self._classes))

    def normalized_entropy(self) -> float:
        """Log loss, over that of the best constant for these rows."""
        return self.log_loss() / self.constant_log_loss(self.click_rate())

    def click_rate(self) -> float:
        return float(self._classes[1]) / self.weight

    def mean_score(self) -> float:
        return self._predicted / self.weight

    def calibration_error(self) -> float:
        """The mean distance between the two sides of `calibration_curve`."""
        weights, scores, clicks = self._bins(10)
        return float(np.abs(scores - clicks).sum() / weights.sum())

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates, from (0, 0), with one point for each distinct score."""
        false, true = np.vstack([[0, 0], self._at_or_above()]).T
        return false / false[-1], true / true[-1]

    def precision_recall_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Recall and precision, with one point for each distinct score."""
        false, true = self._at_or_above().T
        return true / true[-1], true / (true + false)

    def calibration_curve(self, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Mean score and click rate, in bins of about equal weight."""
        weights, scores, clicks = self._bins(bins)
        return scores / weights, clicks / weights

    def _at_or_above(self) -> np.ndarray:
        """The weight of each class that scores at least each score, from the highest down."""
        if not self.has_both_classes:
            raise ValueError("AUC is undefined: the rows are all of one class.")
        return self._scores.counts[::-1].cumsum(axis=0)

    def _bins(self, bins: int) -> np.ndarray:
        """Three rows of sums for the bins that are not empty: weight, score and clicks."""
        counts = self._scores.counts
        of_cell = np.minimum(self._scores.before * bins // self.weight, bins - 1).astype(np.int64)
        parts = (counts.sum(axis=1), counts.sum(axis=1) * self._scores.starts, counts[:, 1])
        sums = np.stack([np.bincount(of_cell, part) for part in parts])
        return sums[:, sums[0] > 0]


def row_losses(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    clipped = np.clip(scores.astype(np.float64), _CLOSEST, 1 - _CLOSEST)
    return -np.log(np.where(labels == 1, clipped, 1 - clipped))
