"""The area under the ROC curve (AUC), for every part of ctrflow that ranks rows against their labels."""

import numpy as np


def auc(scores: np.ndarray, clicks: np.ndarray, non_clicks: np.ndarray) -> float:
    """Returns the chance that a click scores above a non-click. Equal scores count as half.

    The arrays have one entry for each row, or for each group of rows with one score. `clicks` and
    `non_clicks` are the entry's counts or weights, and each must sum to more than 0.
    """
    ranks = np.unique(scores, return_inverse=True)[1]
    clicks, non_clicks = np.bincount(ranks, clicks), np.bincount(ranks, non_clicks)
    beaten = np.cumsum(non_clicks) - non_clicks / 2
    return float((clicks * beaten).sum() / (clicks.sum() * non_clicks.sum()))
