"""Platt scaling: the straight line through a model's logits that makes its scores fit held-out rows."""

import numpy as np
from pydantic import PositiveFloat

from ctrflow.records import Record

# Scores keep their order, also in float32, however little or much the rows say for them.
MIN_SCALE, MAX_SCALE = 0.05, 10.0
# Of a Cauchy prior around no change. Its peak holds against noise, and its tails give way to evidence.
_PRIOR_WIDTH = 0.15


class Calibration(Record):
    """The served logit is `scale * logit + shift`."""

    scale: PositiveFloat = 1.0
    shift: float = 0.0


def fit_calibration(logits: np.ndarray, others: np.ndarray, clicks: np.ndarray, rows: int) -> Calibration:
    """From a histogram: its bins' centres, and the weight of non-clicks and of clicks in each.

    `rows` says how much evidence that is, since weights can have any unit. Rows of one class change nothing.
    """
    used = (others + clicks > 0) & np.isfinite(logits)
    logits, others, clicks = logits[used], others[used], clicks[used]
    if not (others.any() and clicks.any()):
        return Calibration()
    others, clicks = np.stack([others, clicks]) * (rows / (others.sum() + clicks.sum()))
    # The line turns about the rarer class, which holds most of the evidence, so the changes interact little.
    pivot = np.average(logits, weights=clicks if clicks.sum() < others.sum() else others)
    design = np.stack([logits - pivot, np.ones(len(logits))])

    def cost(change: np.ndarray) -> float:
        served = logits + change @ design
        loss = others @ np.logaddexp(0, served) + clicks @ np.logaddexp(0, -served)
        return float(loss + np.log1p((change / _PRIOR_WIDTH) ** 2).sum())

    change = np.zeros(2)  # of the scale, and of the logit at the pivot
    low, high = np.array([MIN_SCALE - 1, -np.inf]), np.array([MAX_SCALE - 1, np.inf])
    for _ in range(200):  # Newton's method, with the prior replaced by a parabola that lies above it
        scores = np.exp(-np.logaddexp(0, -(logits + change @ design)))
        pull = 2 / (_PRIOR_WIDTH**2 + change**2)
        slope = design @ (others * scores - clicks * (1 - scores)) + pull * change
        curvature = (design * (others + clicks) * scores * (1 - scores)) @ design.T + np.diag(pull)
        step = np.linalg.solve(curvature, slope)
        if (change[0] <= low[0] and step[0] > 0) or (change[0] >= high[0] and step[0] < 0):
            step = np.array([0, slope[1] / curvature[1, 1]])
        if np.abs(step).max() < 1e-7:
            break
        now, tries = cost(change), (np.clip(change - step / 2**n, low, high) for n in range(50))
        if (better := next((tried for tried in tries if cost(tried) < now), None)) is None:
            break
        change = better
    return Calibration(scale=1 + change[0], shift=change[1] - change[0] * pivot)
