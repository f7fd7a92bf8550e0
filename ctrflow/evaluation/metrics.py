"""How good scores are."""

import numpy as np

from ctrflow.records import Record

_CLOSEST = 1e-7  # float32 rounds a confident score to 0 or 1, whose loss would be infinite


class Metrics(Record):
    auc: float
    logloss: float


def measure(labels: np.ndarray, scores: np.ndarray) -> Metrics:
    return Metrics(auc=auc(labels, scores), logloss=log_loss(labels, scores))


def log_loss(labels: np.ndarray, scores: np.ndarray | float) -> float:
    clipped = np.clip(np.asarray(scores, np.float64), _CLOSEST, 1 - _CLOSEST)
    return float(-np.log(np.where(labels == 1, clipped, 1 - clipped)).mean())


def roc_curve(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates, from (0, 0), with one point for each distinct score."""
    if len(np.unique(labels)) < 2:
        raise ValueError("AUC is undefined: the rows are all of one class.")
    _, rank = np.unique(-scores, return_inverse=True)
    false, true = (np.cumsum(np.bincount(rank + 1, weights=labels == label)) for label in (0, 1))
    return false / false[-1], true / true[-1]


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    false, true = roc_curve(labels, scores)
    return float((np.diff(false) * (true[1:] + true[:-1]) / 2).sum())


def calibration_curve(
    labels: np.ndarray, scores: np.ndarray, bins: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Mean score and click rate, in bins of equal numbers of rows."""
    groups = np.array_split(np.argsort(scores, kind="stable"), min(bins, len(scores)))
    return np.array([scores[rows].mean() for rows in groups]), np.array(
        [labels[rows].mean() for rows in groups]
    )
