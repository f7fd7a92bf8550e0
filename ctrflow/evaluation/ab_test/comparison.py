"""Comparing the two arms of an A/B test, in a way that stays valid however often it is repeated.

The draw assigns users, and one user's rows are alike, so each variance is taken over users. The interval is
the asymptotic confidence sequence of Waudby-Smith et al., "Time-uniform central limit theory and asymptotic
confidence sequences" (2024): the usual standard error, times a factor of about 3 in place of 1.96.
benchmarks/ab_simulation.py measures the error rates.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from ctrflow.config.operations import AbMetric
from ctrflow.evaluation.ab_test.result import Arm, Difference, Outcome

FALSE_VERDICTS = 0.05  # the chance that an interval ever misses the true difference
FALSE_SPLIT_ALARMS = 0.001  # the chance that a fair split is ever called off its ratio
# Below these the normal approximation is poor: users in each arm, and the clicks and the non-clicks that the
# smaller arm would have at the rate of both.
MIN_USERS, MIN_CLICKS = 100, 20
# The interval's factor is smallest at about eight times this many rows, and grows very slowly from there. Any
# value is valid, as long as it is fixed before the test.
TUNING_ROWS = 2000
SPLIT_PRIOR_USERS = 100  # the weight of the intended share in the mixture that the split is tested against


class UserSums(NamedTuple):
    """The sums over each user's labelled rows in one arm. Each array is [users]."""

    rows: np.ndarray
    clicks: np.ndarray
    losses: np.ndarray  # log losses

    def summary(self, version: int, logged_rows: int) -> Arm:
        """Returns the arm's totals. `logged_rows` also counts the rows that have no label."""
        rows = int(self.rows.sum())
        rate, loss = (float(sums.sum() / rows) if rows else None for sums in (self.clicks, self.losses))
        return Arm(
            version=version,
            users=len(self.rows),
            rows=rows,
            logged_rows=logged_rows,
            click_rate=rate,
            logloss=loss,
        )


class Comparison(NamedTuple):
    """The outcome of a test, and both differences if there is enough data."""

    outcome: Outcome
    click_rate: Difference | None = None
    logloss: Difference | None = None


def compare_arms(champion: UserSums, challenger: UserSums, percent: float, metric: AbMetric) -> Comparison:
    """Compares two arms, of which the challenger's was to get `percent` of the users. `metric` decides."""
    if is_split_off(len(champion.rows), len(challenger.rows), percent / 100):
        return Comparison("split is off")
    if not _has_enough(champion, challenger):
        return Comparison("too early")
    rows = champion.rows, challenger.rows
    click_rate = _difference(rows, (champion.clicks, challenger.clicks), is_higher_better=True)
    logloss = _difference(rows, (champion.losses, challenger.losses), is_higher_better=False)
    better = (click_rate if metric == "click_rate" else logloss).better
    if better is None:
        return Comparison("undecided", click_rate, logloss)
    return Comparison("challenger won" if better == "challenger" else "champion won", click_rate, logloss)


def is_split_off(champion_users: int, challenger_users: int, share: float) -> bool:
    """Whether the challenger's share of the users is further from `share` than chance allows.

    This is a sequential test for a sample ratio mismatch. It compares the counts' likelihood under a beta
    mixture of shares with that under `share`. By Ville's inequality, that ratio ever exceeds 1 / p with a
    chance of at most p.
    """
    if not 0 < share < 1:
        return False
    ours, theirs = SPLIT_PRIOR_USERS * share, SPLIT_PRIOR_USERS * (1 - share)
    mixture = betaln(ours + challenger_users, theirs + champion_users) - betaln(ours, theirs)
    intended = challenger_users * math.log(share) + champion_users * math.log1p(-share)
    return bool(mixture - intended > -math.log(FALSE_SPLIT_ALARMS))


def _has_enough(*arms: UserSums) -> bool:
    if min(len(arm.rows) for arm in arms) < MIN_USERS:
        return False
    rate = sum(arm.clicks.sum() for arm in arms) / sum(arm.rows.sum() for arm in arms)
    return bool(min(rate, 1 - rate) * min(arm.rows.sum() for arm in arms) >= MIN_CLICKS)


def _difference(
    rows: tuple[np.ndarray, np.ndarray], sums: tuple[np.ndarray, np.ndarray], is_higher_better: bool
) -> Difference:
    """Returns the challenger's mean over rows minus the champion's. Both pairs have the champion's arm first.

    A small arm that has so far met no heavy user, or few clicks, underrates its own variance. So an arm's
    variance is at least what as many users would have if they were drawn from both arms.
    """
    all_rows, all_sums = np.concatenate(rows), np.concatenate(sums)
    residuals = (all_sums - all_sums.sum() / all_rows.sum() * all_rows) / all_rows.mean()
    pooled = float(np.mean(residuals**2))
    variance = sum(max(_jackknife(*arm), pooled / len(arm[0])) for arm in zip(rows, sums, strict=True))
    value = float(sums[1].sum() / rows[1].sum() - sums[0].sum() / rows[0].sum())
    margin = math.sqrt(variance) * _width_factor(1 / sum(1 / float(own.sum()) for own in rows))
    if abs(value) <= margin:
        return Difference(value=value, low=value - margin, high=value + margin, better=None)
    is_better = (value > 0) == is_higher_better
    return Difference(
        value=value, low=value - margin, high=value + margin, better="challenger" if is_better else "champion"
    )


def _jackknife(rows: np.ndarray, sums: np.ndarray) -> float:
    """Returns the variance of an arm's mean. Unlike the delta method's, it holds if one user dominates."""
    without_each = (sums.sum() - sums) / (rows.sum() - rows)
    return float((len(rows) - 1) * without_each.var())


def _width_factor(rows: float) -> float:
    """Returns the interval's half-width in standard errors, by the boundary of a normal mixture.

    Time is counted in rows, and not in users, since the same users come back and add evidence.
    """
    time = rows / TUNING_ROWS
    return math.sqrt((1 + 1 / time) * math.log((1 + time) / FALSE_VERDICTS**2))
