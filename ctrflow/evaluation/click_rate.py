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
from ctrflow.data.clocks import DAY, are_real
from ctrflow.data.parts import PARTS
from ctrflow.data.split import SplitSummary, read_part
from ctrflow.evaluation.evidence import STRICT_CONFIDENCE, Evidence
from ctrflow.evaluation.verdict import CLICK_RATE, Check, Status

LASTING_PERIODS = 3  # days, or files where the log has no real times


def check_click_rate(
    evidence: Evidence,
    config: PromotionConfig,
    champions: SplitSummary,
    recent_rates: Callable[[], Sequence[float]],
    earlier_data: Iterable[SplitSummary] = (),
) -> Check:
    """`champions` is the champion's data, and `earlier_data` that of the champions before it. `recent_rates`
    gives the click rates of the last periods. Both are read only if the rate has changed.
    """
    rate, limit = evidence.challenger.click_rate(), config.max_click_rate_change
    usual, shown = _nearest_rate(evidence, champions)
    # More rows of a kind that is often clicked are no change in the labels. The champion foresees that.
    shown = min(shown, _least_factor(evidence, evidence.rival_mean_score))
    reason = f"the click rate is {rate:.3g}, which is {rate / usual:.3g} times that of the champion's data"

    def result(status: Status, finding: str = "") -> Check:
        figures = {"click_rate_change": rate / usual, "click_rate_factor_shown": shown}
        return Check(name=CLICK_RATE, status=status, reason=reason + finding, figures=figures)

    if shown <= limit:
        return result("passed")
    # Faults mostly lose clicks, so only a rise is taken for a repair.
    if rate > usual and any(_nearest_rate(evidence, data)[1] <= math.sqrt(limit) for data in earlier_data):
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


def recent_click_rates(split: Path, champions: SplitSummary) -> list[float]:
    """Of the last periods that have rows which are new to the champion, up to LASTING_PERIODS of them."""
    data, sums = SplitSummary.read(split), dict[int, np.ndarray]()
    by_day = data.time and are_real(data.tested_until or 0, data.time.time_format)
    # One file that is appended to would otherwise be one period for ever.
    period_rows = min(median(file.rows for file in data.files if file.rows), sum(champions.rows.values()))
    rows_left = sum(data.rows.values())
    for table in read_part(split, *PARTS):
        periods = np.arange(rows_left - 1, (rows_left := rows_left - len(table)) - 1, -1) // period_rows
        weights = data.weights(table).astype(np.float64)
        if data.time:
            times = table[data.time.key].to_numpy()
            periods = ((data.tested_until or 0) - times) // DAY if by_day else periods
            if (champions.tuned_until or math.inf) < (data.tested_until or 0):
                weights *= times > champions.tuned_until
        found, places = np.unique(periods, return_inverse=True)
        totals = np.stack([np.bincount(places, weights * data.labels(table)), np.bincount(places, weights)])
        for period, total in zip(found.tolist(), totals.T, strict=True):
            sums[period] = sums.get(period, 0) + total
    return [float(clicks / weight) for _, (clicks, weight) in sorted(sums.items()) if weight][
        :LASTING_PERIODS
    ]


def _nearest_rate(evidence: Evidence, data: SplitSummary) -> tuple[float, float]:
    """The click rate of one of this data's parts that is nearest to today's, and the least factor between."""
    z, rate = NormalDist().inv_cdf(STRICT_CONFIDENCE), evidence.challenger.click_rate()
    part = min(PARTS, key=lambda part: abs(math.log(data.click_rates[part] / rate)))
    noise = math.exp(z * math.sqrt(1 / data.clicks[part] - 1 / data.rows[part]))
    return data.click_rates[part], max(_least_factor(evidence, data.click_rates[part]) / noise, 1)


def _least_factor(evidence: Evidence, other_rate: float) -> float:
    """By how much the judged rows' click rate is shown to differ from this one, in either direction."""
    found, change = evidence.observed_over_predicted, evidence.challenger.click_rate() / max(other_rate, 1e-7)
    return max(change * found.low / found.estimate, found.estimate / (change * found.high), 1)
