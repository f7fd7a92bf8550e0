"""AUC, log loss and calibration of one task's scores, summed up a batch at a time."""

import numpy as np

from ctrflow.data.auc import auc
from ctrflow.data.storage.histogram import Histogram
from ctrflow.records import Record

MAX_SCORES = 1 << 18
_CLOSEST = 1e-7  # float32 rounds a confident score to 0 or 1, whose loss would be infinite


class Metrics(Record):
    """The two metrics by which training and the registry compare models."""

    auc: float
    logloss: float  # the mean binary cross-entropy, in nats


class Scoreboard:
    """Takes labels and scores a batch at a time, and gives their metrics, in bounded memory.

    Sums are exact. The curves and AUCs are exact up to `limit` distinct scores, and past that the nearest
    scores count as ties. `rows` and `clicks` count rows, and every other figure is weighted. The AUCs and
    their curves raise a ValueError unless `has_both_classes`.
    """

    def __init__(self, limit: int = MAX_SCORES) -> None:
        self._scores = Histogram(limit, classes=2)
        self._loss = self._predicted = 0.0  # weighted sums of the log losses and of the scores
        self._classes = np.zeros(2)  # the total weight of the non-clicks and of the clicks
        self.rows = self.clicks = 0

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> "Scoreboard":
        """Adds a batch, and returns this board.

        The arrays are [rows]: labels of 0 and 1, probabilities, and weights, which default to 1.
        """
        self.rows += len(labels)
        self.clicks += int(np.count_nonzero(labels))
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
        """The total weight of all rows."""
        return float(self._classes.sum())

    @property
    def has_both_classes(self) -> bool:
        """Whether clicks and non-clicks both have some weight, without which AUC is undefined."""
        return bool(self._classes.all())

    def metrics(self) -> Metrics:
        """Returns the AUC and the log loss as one record."""
        return Metrics(auc=self.auc(), logloss=self.log_loss())

    def auc(self) -> float:
        """Returns the area under the ROC curve. Tied scores count as half."""
        non_clicks, clicks = self._class_weights().T
        return auc(self._scores.starts, clicks, non_clicks)

    def pr_auc(self) -> float:
        """Returns the average precision. Straight lines between the curve's points would overstate it."""
        recall, precision = self.precision_recall_curve()
        return float((np.diff(recall, prepend=0) * precision).sum())

    def log_loss(self) -> float:
        """Returns the mean binary cross-entropy, in nats."""
        return self._loss / self.weight

    def constant_log_loss(self, score: float) -> float:
        """Returns the log loss that these rows would have if every row got this score."""
        return float(np.average(row_losses(np.arange(2), np.full(2, score)), weights=self._classes))

    def normalized_entropy(self) -> float:
        """Returns the log loss divided by that of the best constant score. A model without skill has 1."""
        return self.log_loss() / self.constant_log_loss(self.click_rate())

    def click_rate(self) -> float:
        """Returns the clicks' share of the total weight."""
        return float(self._classes[1]) / self.weight

    def mean_score(self) -> float:
        """Returns the weighted mean of the scores, which is the click rate that the model predicts."""
        return self._predicted / self.weight

    def calibration_error(self) -> float:
        """Returns the mean distance between score and click rate in the ten bins of `calibration_curve`."""
        weights, scores, clicks = self._bins(10)
        return float(np.abs(scores - clicks).sum() / weights.sum())

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and true positive rates: (0, 0), and then a point for each distinct score."""
        false, true = np.vstack([[0, 0], self._at_or_above()]).T
        return false / false[-1], true / true[-1]

    def precision_recall_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the recall and the precision, with one point for each distinct score."""
        false, true = self._at_or_above().T
        return true / true[-1], true / (true + false)

    def calibration_curve(self, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean score and the click rate in up to `bins` score ranges of about equal weight."""
        weights, scores, clicks = self._bins(bins)
        return scores / weights, clicks / weights

    def _at_or_above(self) -> np.ndarray:
        """Returns [distinct scores, 2]: each class's weight at or above each score, highest score first."""
        return self._class_weights()[::-1].cumsum(axis=0)

    def _class_weights(self) -> np.ndarray:
        """Returns [distinct scores, 2]: each class's weight at each score, lowest score first."""
        if not self.has_both_classes:
            raise ValueError("AUC is undefined: the rows are all of one class.")
        return self._scores.counts

    def _bins(self, bins: int) -> np.ndarray:
        """Returns [3, bins that are not empty]: the sums of the weights, the scores and the clicks."""
        counts = self._scores.counts
        of_cell = np.minimum(self._scores.before * bins // self.weight, bins - 1).astype(np.int64)
        parts = (counts.sum(axis=1), counts.sum(axis=1) * self._scores.starts, counts[:, 1])
        sums = np.stack([np.bincount(of_cell, part) for part in parts])
        return sums[:, sums[0] > 0]


def row_losses(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns each row's log loss as [rows] float64, from labels of 0 and 1 and from probabilities."""
    clipped = np.clip(scores.astype(np.float64), _CLOSEST, 1 - _CLOSEST)
    return -np.log(np.where(labels == 1, clipped, 1 - clipped))
