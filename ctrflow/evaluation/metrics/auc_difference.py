"""Confidence bounds on the difference between two models' AUCs on the same rows.

An AUC is the mean of the clicks' *placements*, where a click's placement is the share of non-clicks that it
outranks. It is also the mean of the non-clicks' placements. So, to first order, its error is a sum with one
term for each row (DeLong et al., 1988), and that sum can be resampled by blocks as the log loss is.
"""

import numpy as np

from ctrflow.evaluation.metrics.resampling import BLOCKS, Interval, resample_ratio


def auc_difference(
    labels: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    other_scores: np.ndarray,
    blocks: np.ndarray,
    confidence: float,
) -> Interval:
    """Returns the AUC of `scores` minus that of `other_scores`. All arrays are [rows], with both classes."""
    is_click = labels == 1
    weights = weights.astype(np.float64)
    shares = weights / np.where(is_click, weights[is_click].sum(), weights[~is_click].sum())  # of its class
    gains = _placements(is_click, shares, scores) - _placements(is_click, shares, other_scores)
    estimate = (shares * gains)[is_click].sum()
    sizes = np.bincount(blocks, weights / weights.sum(), BLOCKS)
    errors = np.bincount(blocks, shares * (gains - estimate), BLOCKS)
    return resample_ratio(estimate * sizes + errors, sizes, confidence)


def _placements(is_click: np.ndarray, shares: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the share of the other class that each row is rightly ordered with. A tie counts as half."""
    _, ranks = np.unique(scores, return_inverse=True)
    clicks, others = (np.bincount(ranks, shares * chosen) for chosen in (is_click, ~is_click))
    others_below, clicks_above = others.cumsum() - others / 2, 1 - clicks.cumsum() + clicks / 2
    return np.where(is_click, others_below[ranks], clicks_above[ranks])
