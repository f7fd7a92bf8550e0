"""The gate's check that the newest labels can be trusted.

When click tracking breaks, a model that learnt the broken labels wins every other check on them. So the click
rate is compared with that of earlier data, and a change is believed only once it has lasted.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import NormalDist, median

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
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
    champion_task: Task,
    expected_rate: Callable[[], float],
    recent_rates: Callable[[], Sequence[float]],
    earlier_data: Iterable[Task] = (),
) -> Check:
    """Checks that one task's click rate is near that of the champion's data, or that a change is real.

    `champion_task` is the task in the champion's data, and `earlier_data` has the same task in the data of
    earlier champions. `expected_rate` returns the rate that the champion predicts without seeing any new
    label, and `recent_rates` the click rates of the last periods. These two and `earlier_data` are slow to
    get, so they are read only if the rate has changed.
    """
    rate, limit = evidence.challenger.click_rate(), config.max_click_rate_change
    usual, usual_error = _nearest_rate(champion_task, rate)
    reason = f"the click rate is {rate:.3g}, which is {rate / usual:.3g} times that of the champion's data"

    def result(status: Status, finding: str = "") -> Check:
        figures = {"click_rate_change": rate / usual}
        return Check(name=CLICK_RATE, status=status, reason=reason + finding, figures=figures)

    def differs_from(other: float, error: float) -> bool:
        return _factor(rate, other) > max(limit, _chance_factor(evidence, other, error))

    # A shift towards rows that are often clicked is no fault in the labels. The champion's scores predict it.
    if not (differs_from(usual, usual_error) and differs_from(max(expected_rate(), 1e-7), 0)):
        return result("passed")
    # Faults mostly lose clicks, so only a rise back to an earlier rate counts as a repair.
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


def rate_without_new_events(champion: Bundle, output: int, task: Task, tables: Iterable[pa.Table]) -> float:
    """Returns the champion's mean score in one output, with live features from its own bundle's state.

    Replayed live features count the newest labels. If clicks are lost, those features fall, and the champion
    seems to have expected the loss. `tables` are the judged rows, and `task` gives their weights.
    """
    assert champion.live
    replayed, total, weight = [column.key for column in champion.live.definitions.outputs], 0.0, 0.0
    for table in tables:
        weights = task.weights(table).astype(np.float64)
        total += weights @ champion.score_table(champion.as_requests(table.drop_columns(replayed)))[:, output]
        weight += weights.sum()
    return total / weight


def recent_click_rates(split: Path, champion_data: SplitSummary, task: Task) -> list[float]:
    """Returns a task's click rates in the last LASTING_PERIODS periods, newest first.

    A period is a day, or a typical file's worth of rows if the log has no real times. With a time column,
    only the rows that are new to the champion count.
    """
    data, sums = SplitSummary.read(split), dict[int, np.ndarray]()
    by_day = data.time and are_real(data.tested_until or 0, data.time.time_format)
    # One file that is appended to would otherwise be one period for ever.
    period_rows = min(median(file.rows for file in data.files if file.rows), sum(champion_data.rows.values()))
    rows_left = sum(data.rows.values())
    for table in read_part(split, *PARTS, keys={c.key for c in (task.label, task.weight, data.time) if c}):
        rows_left -= len(table)
        periods = (rows_left + np.arange(len(table)))[::-1] // period_rows  # period 0 is the newest
        weights = task.weights(table).astype(np.float64)
        if data.time:
            times = table[data.time.key].to_numpy()
            periods = ((data.tested_until or 0) - times) // DAY if by_day else periods
            if (champion_data.tuned_until or math.inf) < (data.tested_until or 0):
                weights *= times > champion_data.tuned_until
        found, places = np.unique(periods, return_inverse=True)
        totals = np.stack([np.bincount(places, weights * task.labels(table)), np.bincount(places, weights)])
        for period, total in zip(found.tolist(), totals.T, strict=True):
            sums[period] = sums.get(period, 0) + total
    rates = [float(clicks / weight) for _, (clicks, weight) in sorted(sums.items()) if weight]
    return rates[:LASTING_PERIODS]


def _nearest_rate(data: Task, rate: float) -> tuple[float, float]:
    """Returns the click rate of the train rows or of the held-out rows, whichever is nearer to `rate`.

    The second result is the standard error of that rate's logarithm.
    """
    found = []
    for parts in (PARTS[:1], PARTS[1:]):
        rows, clicks = sum(data.rows[part] for part in parts), sum(data.clicks[part] for part in parts)
        part_rate = sum(data.click_rates[part] * data.rows[part] for part in parts) / rows
        found.append((part_rate, math.sqrt(1 / clicks - 1 / rows)))
    return min(found, key=lambda pair: _factor(rate, pair[0]))


def _chance_factor(evidence: Evidence, other_rate: float, other_error: float) -> float:
    """Returns the factor by which chance can set the judged rows' click rate apart from `other_rate`.

    `other_error` is the standard error of the logarithm of `other_rate`.
    """
    found = evidence.observed_over_predicted
    bound = found.low if evidence.challenger.click_rate() > other_rate else found.high
    log_error = math.log(_factor(found.estimate, max(bound, 1e-7)))
    return math.exp(math.hypot(log_error, NormalDist().inv_cdf(STRICT_CONFIDENCE) * other_error))


def _factor(first: float, second: float) -> float:
    """Returns the larger of two rates divided by the smaller."""
    return max(first / second, second / first)
