"""How often an A/B test names a winner, on simulated traffic that is looked at every day.

    python benchmarks/ab_simulation.py [--tests 1000] [--days 28]

Users differ in how often they come and in how often they click, and they come back on later days. Each day
also has a click rate of its own. A test counts as decided if it was on any day. Beside ctrflow's interval
stand the two that are commonly used: a fixed 95% interval over users, and one that takes the rows for
independent.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctrflow.evaluation.ab_test.comparison import UserSums, compare_arms


class World(NamedTuple):
    """A population of users, and the canary's share of them."""

    title: str
    users: int = 20_000
    percent: float = 50
    click_rate: float = 0.05
    activity: float = 1.0  # the standard deviation of the logarithm of a user's daily rows
    daily_rows: float = 1.0  # of the median user
    taste: float = 0.7  # the standard deviation of the logarithm of a user's click rate
    robots: int = 0  # users with a thousand times the median's rows, who never click


WORLDS = (
    World("Half of the users"),
    World("5% of the users", percent=5),
    World("1% of the users, rare clicks", percent=1, click_rate=0.002),
    World("Very unequal users, 5%", percent=5, activity=2.0),
    World("Ten robots, 5%", percent=5, robots=10),
    World("500 users who all come daily", users=500, daily_rows=200, activity=0.3),
    World("The same, all with one click rate", users=500, daily_rows=200, activity=0.3, taste=0),
    World("Users who seldom come back", users=100_000, daily_rows=0.02, activity=0.5),
)
LIFTS = (1.1, 1.3)  # the challenger's click rate over the champion's
LOSSES = (0.2,)  # the share of the challenger's users whose labels are lost


def daily_arms(
    rng: np.random.Generator, world: World, days: int, lift: float = 1, lost: float = 0
) -> Iterator[tuple[UserSums, UserSums]]:
    """Yields the champion's and the challenger's sums so far, at the end of each day."""
    pace = world.daily_rows * rng.lognormal(0, world.activity, world.users)
    rate = world.click_rate * rng.lognormal(-(world.taste**2) / 2, world.taste, world.users)
    pace[: world.robots], rate[: world.robots] = 1000 * world.daily_rows, 0
    score = np.clip(np.sqrt(rate * world.click_rate), 1e-4, 0.9)  # both versions know half of a user's taste
    is_challenger = rng.random(world.users) < world.percent / 100
    pace[is_challenger & (rng.random(world.users) < lost)] = 0
    rows, clicks = np.zeros(world.users), np.zeros(world.users)
    for _ in range(days):
        today = rng.poisson(pace)
        chance = np.minimum(rate * np.where(is_challenger, lift, 1) * rng.lognormal(0, 0.1), 1)
        rows, clicks = rows + today, clicks + rng.binomial(today, chance)
        losses = -clicks * np.log(score) - (rows - clicks) * np.log1p(-score)
        champion, challenger = (np.flatnonzero((is_challenger == arm) & (rows > 0)) for arm in (False, True))
        yield (
            UserSums(rows[champion], clicks[champion], losses[champion]),
            UserSums(rows[challenger], clicks[challenger], losses[challenger]),
        )


def findings(arms: Iterator[tuple[UserSums, UserSums]], percent: float) -> set[str]:
    """Returns all that was reported on any day of one test."""
    found = set()
    for champion, challenger in arms:
        result = compare_arms(champion, challenger, percent, "click_rate")
        found.add(result.outcome)
        if not (result.click_rate and result.logloss):
            continue
        found |= {name for name in ("click_rate", "logloss") if getattr(result, name).better}
        for name, variance in (("fixed, by user", _by_user), ("fixed, by row", _by_row)):
            if abs(result.click_rate.value) > 1.96 * math.sqrt(variance(champion) + variance(challenger)):
                found.add(name)
    return found


def _by_user(arm: UserSums) -> float:
    rows = arm.rows.sum()
    return float(((arm.clicks - arm.clicks.sum() / rows * arm.rows) ** 2).sum() / rows**2)


def _by_row(arm: UserSums) -> float:
    rate = arm.clicks.sum() / arm.rows.sum()
    return float(rate * (1 - rate) / arm.rows.sum())


def rates(world: World, tests: int, days: int, seed: int = 0, **change: float) -> Counter[str]:
    """Returns in how many of the tests each finding was ever reported."""
    rng = np.random.default_rng(seed)
    runs = (findings(daily_arms(rng, world, days, **change), world.percent) for _ in range(tests))
    return Counter(finding for found in runs for finding in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tests", type=int, default=1000, help="for each world without a difference")
    parser.add_argument("--days", type=int, default=28)
    options = parser.parse_args()
    wrong = ("click_rate", "logloss", "challenger won", "split is off", "fixed, by user", "fixed, by row")
    changes = [
        *(("lift", n, "challenger won") for n in LIFTS),
        *(("lost", n, "split is off") for n in LOSSES),
    ]
    print("| Traffic |", " | ".join([*wrong, *(f"{key} {n}" for key, n, _ in changes)]), "|")
    for world in WORLDS:
        alike, fewer = rates(world, options.tests, options.days), options.tests // 10
        cells = [f"{alike[name] / options.tests:.1%}" for name in wrong]
        for key, value, wanted in changes:
            cells.append(f"{rates(world, fewer, options.days, **{key: value})[wanted] / fewer:.0%}")
        print(f"| {world.title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
