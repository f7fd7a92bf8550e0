"""The gate's check that the newest labels can be trusted.

When click tracking breaks, a model that learnt the broken labels wins every other check on them. So the click
rate is compared with that of earlier data, and a change is believed only once it has lasted.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import NormalDist, median

import numpy as np

from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.clocks import DAY, are_real
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.tasks import Task
from ctrflow.evaluation.gate.evidence import STRICT_CONFIDENCE, Evidence
from ctrflow.evaluation.gate.verdict import CLICK_RATE, Check, Status

LASTING_PERIODS = 3  # days, or files where the log has no real times


def check_click_rate(
    evidence: Evidence,
    config: PromotionConfig,
    champions: Task,
    recent_rates: Callable[[], Sequence[float]],
    earlier_data: Iterable[Task] = (),
) -> Check:
    """`champions` is the task in the champion's data, and `earlier_data` in that of the champions before it.
    `recent_rates` gives the click rates of the last periods. Both are read only if the rate has changed.
    """
    rate, limit = evidence.challenger.click_rate(), config.max_click_rate_change
    usual, usual_error = _nearest_rate(champions, rate)
    reason = f"the click rate is {rate:.3g}, which is {rate / usual:.3g} times that of the champion's data"

    def result(status: Status, finding: str = "") -> Check:
        figures = {"click_rate_change": rate / usual}
        return Check(name=CLICK_RATE, status=status, reason=reason + finding, figures=figures)

    def differs_from(other: float, error: float) -> bool:
        return _factor(rate, other) > max(limit, _chance_factor(evidence, other, error))

    # More rows of a kind that is often clicked are no change in the labels. The champion foresees that.
    if not (differs_from(usual, usual_error) and differs_from(max(evidence.rival_mean_score, 1e-7), 0)):
        return result("passed")
    # Faults mostly lose clicks, so only a rise is taken for a repair.
    earlier = (_nearest_rate(data, rate)[0] for data in earlier_data)
    if rate > usual and any(_factor(rate, other) <= math.sqrt(limit) for other in earlier):
        return result("passed", ", but an earlier champion's data had this rate")
    rates, halfway = recent_rates(), math.sqrt(rate * usual)
    if len(rates) == LASTING_PERIODS and all((recent > halfway) == (rate > usual) for recent in rates):
        return result("passed", ", and the change has lasted")
    return result(
        "inconclusive",
        f", past promotion.max_click_rate_change of {limit:g}, so labels may be missing, late or doubled. "
        f"Repair them if so. A real change is accepted once it has lasted for {LASTING_PERIODS} days of "
        "the log, or as many files if it has no real times",
    )


def recent_click_rates(split: Path, champions: SplitSummary, task: Task) -> list[float]:
    """The click rates of the last LASTING_PERIODS periods with rows new to the champion, newest first."""
    data, sums = SplitSummary.read(split), dict[int, np.ndarray]()
    by_day = data.time and are_real(data.tested_until or 0, data.time.time_format)
    # One file that is appended to would otherwise be one period for ever.
    period_rows = min(median(file.rows for file in data.files if file.rows), sum(champions.rows.values()))
    rows_left = sum(data.rows.values())
    for table in read_part(split, *PARTS):
        periods = np.arange(rows_left - 1, (rows_left := rows_left - len(table)) - 1, -1) // period_rows
        weights = task.weights(table).astype(np.float64)
        if data.time:
            times = table[data.time.key].to_numpy()
            periods = ((data.tested_until or 0) - times) // DAY if by_day else periods
            if (champions.tuned_until or math.inf) < (data.tested_until or 0):
                weights *= times > champions.tuned_until
        found, places = np.unique(periods, return_inverse=True)
        totals = np.stack([np.bincount(places, weights * task.labels(table)), np.bincount(places, weights)])
        for period, total in zip(found.tolist(), totals.T, strict=True):
            sums[period] = sums.get(period, 0) + total
    rates = [float(clicks / weight) for _, (clicks, weight) in sorted(sums.items()) if weight]
    return rates[:LASTING_PERIODS]


def _nearest_rate(data: Task, rate: float) -> tuple[float, float]:
    """The click rate of this data's train rows or of its held-out rows, whichever is nearer to `rate`, and
    the standard error of its logarithm.
    """
    found = []
    for parts in (PARTS[:1], PARTS[1:]):
        rows, clicks = sum(data.rows[part] for part in parts), sum(data.clicks[part] for part in parts)
        own = sum(data.click_rates[part] * data.rows[part] for part in parts) / rows
        found.append((own, math.sqrt(1 / clicks - 1 / rows)))
    return min(found, key=lambda pair: _factor(rate, pair[0]))


def _chance_factor(evidence: Evidence, other_rate: float, other_error: float) -> float:
    """The factor by which chance can set the judged rows' click rate apart from another, measured rate."""
    found = evidence.observed_over_predicted
    bound = found.low if evidence.challenger.click_rate() > other_rate else found.high
    own = math.log(_factor(found.estimate, max(bound, 1e-7)))
    return math.exp(math.hypot(own, NormalDist().inv_cdf(STRICT_CONFIDENCE) * other_error))


def _factor(first: float, second: float) -> float:
    return max(first / second, second / first)
