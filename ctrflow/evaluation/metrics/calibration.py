"""Platt scaling, which scales and shifts a model's logits so that its scores match held-out rows."""

import numpy as np
from pydantic import PositiveFloat

from ctrflow.records import Record

# These bounds on the scale keep the order of scores, also in float32, whatever the rows say.
MIN_SCALE, MAX_SCALE = 0.05, 10.0
# The width of a Cauchy prior centred on no change. Its peak resists noise, and its tails yield to evidence.
_PRIOR_WIDTH = 0.15


class Calibration(Record):
    """A linear correction of a model's logits. The served logit is `scale * logit + shift`."""

    scale: PositiveFloat = 1.0
    shift: float = 0.0


def fit_calibration(logits: np.ndarray, non_clicks: np.ndarray, clicks: np.ndarray, rows: int) -> Calibration:
    """Fits a calibration to a histogram of logits. If the rows are all of one class, it changes nothing.

    The arrays are [bins]: each bin's centre, and the weight of its non-clicks and of its clicks. Weights can
    have any unit, so the number of `rows` says how much evidence there is against the prior.
    """
    used = (non_clicks + clicks > 0) & np.isfinite(logits)
    logits, non_clicks, clicks = logits[used], non_clicks[used], clicks[used]
    if not (non_clicks.any() and clicks.any()):
        return Calibration()
    non_clicks, clicks = np.stack([non_clicks, clicks]) * (rows / (non_clicks.sum() + clicks.sum()))
    # The line pivots on the rarer class, which holds most of the evidence, so scale and shift barely interact
    # in the fit.
    pivot = np.average(logits, weights=clicks if clicks.sum() < non_clicks.sum() else non_clicks)
    design = np.stack([logits - pivot, np.ones(len(logits))])

    def cost(change: np.ndarray) -> float:
        served = logits + change @ design
        loss = non_clicks @ np.logaddexp(0, served) + clicks @ np.logaddexp(0, -served)
        return float(loss + np.log1p((change / _PRIOR_WIDTH) ** 2).sum())

    change = np.zeros(2)  # the change in the scale, and the change in the logit at the pivot
    low, high = np.array([MIN_SCALE - 1, -np.inf]), np.array([MAX_SCALE - 1, np.inf])
    for _ in range(200):  # Newton's method, with the prior replaced by a parabola that lies above it
        scores = np.exp(-np.logaddexp(0, -(logits + change @ design)))
        pull = 2 / (_PRIOR_WIDTH**2 + change**2)
        slope = design @ (non_clicks * scores - clicks * (1 - scores)) + pull * change
        curvature = (design * (non_clicks + clicks) * scores * (1 - scores)) @ design.T + np.diag(pull)
        step = np.linalg.solve(curvature, slope)
        if (change[0] <= low[0] and step[0] > 0) or (change[0] >= high[0] and step[0] < 0):
            step = np.array([0, slope[1] / curvature[1, 1]])
        if np.abs(step).max() < 1e-7:
            break
        current_cost = cost(change)
        halved_steps = (np.clip(change - step / 2**n, low, high) for n in range(50))
        better = next((tried for tried in halved_steps if cost(tried) < current_cost), None)
        if better is None:
            break
        change = better
    return Calibration(scale=1 + change[0], shift=change[1] - change[0] * pivot)
