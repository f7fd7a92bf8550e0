"""How good scores are."""

import numpy as np

from ctrflow.data.histogram import Histogram
from ctrflow.records import Record

MAX_SCORES = 1 << 18
_CLOSEST = 1e-7  # float32 rounds a confident score to 0 or 1, whose loss would be infinite


class Metrics(Record):
    auc: float
    logloss: float


class Scoreboard:
    """Takes labels and scores a batch at a time. Its memory does not grow with the rows.

    Log loss is exact. So is AUC up to MAX_SCORES distinct scores; past that, the nearest count as ties.
    """

    def __init__(self) -> None:
        self._scores, self._loss = Histogram(MAX_SCORES, classes=2), 0.0
        self.rows = self.clicks = 0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> "Scoreboard":
        self._scores.add(scores, labels.astype(np.int8))
        self._loss += _total_loss(labels, scores)
        self.rows, self.clicks = self.rows + len(labels), self.clicks + int(np.count_nonzero(labels))
        return self

    def metrics(self) -> Metrics:
        false, true = self.roc_curve()
        return Metrics(auc=(np.diff(false) * (true[1:] + true[:-1]) / 2).sum(), logloss=self.log_loss())

    def log_loss(self) -> float:
        return self._loss / self.rows

    def constant_log_loss(self, score: float) -> float:
        """Of giving every row this score."""
        losses = (_total_loss(np.array([label]), np.array([score])) for label in (0, 1))
        return float(np.average(list(losses), weights=[self.rows - self.clicks, self.clicks]))

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates, from (0, 0), with one point for each distinct score."""
        if self.clicks in (0, self.rows):
            raise ValueError("AUC is undefined: the rows are all of one class.")
        false, true = np.vstack([[0, 0], self._scores.counts[::-1].cumsum(axis=0)]).T
        return false / false[-1], true / true[-1]

    def calibration_curve(self, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Mean score and click rate, in bins of about equal numbers of rows."""
        counts, of_cell = self._scores.counts, self._scores.before * bins // self.rows
        rows, clicks, scores = (
            np.bincount(of_cell, weights)
            for weights in (counts.sum(axis=1), counts[:, 1], counts.sum(axis=1) * self._scores.starts)
        )
        return scores[rows > 0] / rows[rows > 0], clicks[rows > 0] / rows[rows > 0]


def _total_loss(labels: np.ndarray, scores: np.ndarray) -> float:
    clipped = np.clip(scores.astype(np.float64), _CLOSEST, 1 - _CLOSEST)
    return float(-np.log(np.where(labels == 1, clipped, 1 - clipped)).sum())
