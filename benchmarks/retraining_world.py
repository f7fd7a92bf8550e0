"""A simulated shop whose true click probabilities are known, and the faults of its daily logs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

START, HOUR, DAY, YEAR = 1_700_006_400, 3600, 86_400, 365 * 86_400
USERS, ITEMS, DAY_ROWS, TRUTH_ROWS = 400, 200, 10_000, 10_000
DRIFT = 0.08  # the standard deviation of each item's daily step, in the logit
FALL = 2.5  # the factor by which lost clicks, or a lasting change, move the click rate
CLICK_DELAY = 6 * HOUR  # with a time column, a click arrives up to this long after its row

Rows = dict[str, np.ndarray]


class World:
    """Users keep their taste, and items drift. `recent` counts a user's clicks of the last hour."""

    def __init__(self, seed: int, days: int) -> None:
        self.seed, rng = seed, np.random.default_rng([seed, 0])
        self._users = rng.normal(0, 0.7, USERS)
        self._items = rng.normal(0, 0.7, ITEMS) + rng.normal(0, DRIFT, (days + 1, ITEMS)).cumsum(axis=0)

    def draw(self, day: int, rate: float, is_truth: bool = False) -> tuple[Rows, np.ndarray]:
        """A day's rows and their click probabilities, scaled by `rate`. No file holds the truth's rows."""
        rng, count = (
            np.random.default_rng([self.seed, 1 + is_truth, day]),
            TRUTH_ROWS if is_truth else DAY_ROWS,
        )
        user, item = ((size * rng.random(count) ** 2).astype(int) for size in (USERS, ITEMS))
        price = rng.lognormal(2, 0.7, count).round(2)
        logit = self._users[user] + self._items[day, item] - 0.6 * (np.log(price) - 2) - 1.6
        chance = rate / (1 + np.exp(-logit))
        rows = {
            "time": START + day * DAY + np.sort(rng.integers(DAY, size=count)),
            "user": user,
            "item": item,
            "price": price,
            "recent": rng.poisson(0.1 * np.exp(self._users[user])),
            "clicked": (rng.random(count) < chance).astype(int),
        }
        return rows, chance


def _take(rows: Rows, chosen: np.ndarray) -> Rows:
    return {name: values[chosen] for name, values in rows.items()}


def _shifted(rows: Rows, chosen: np.ndarray | int, seconds: np.ndarray | int) -> Rows:
    times = rows["time"].copy()
    times[chosen] += seconds
    return rows | {"time": times}


def _without_clicks(rows: Rows, lost: np.ndarray) -> Rows:
    return rows | {"clicked": rows["clicked"] * ~lost}


# Each turns a day's right rows into those that its file holds until the fault is repaired.
SPOILERS: dict[str, Callable[[Rows, np.random.Generator], Rows]] = {
    "leaky counter": lambda rows, rng: rows | {"recent": rows["recent"] + rows["clicked"]},
    "lost clicks": lambda rows, rng: _without_clicks(rows, rng.random(DAY_ROWS) > 1 / FALL),
    "late clicks": lambda rows, rng: _without_clicks(rows, rng.random(DAY_ROWS) < 0.1),
    "sorted by label": lambda rows, rng: _take(rows, np.argsort(rows["clicked"], kind="stable")),
    "one row two days ahead": lambda rows, rng: _shifted(rows, -1, 2 * DAY),
    "one row a year ahead": lambda rows, rng: _shifted(rows, -1, YEAR),
    "one row at time 3600": lambda rows, rng: _shifted(rows, 0, 3600 - rows["time"][0]),
    "3% from wrong clocks": lambda rows, rng: _shifted(
        rows,
        rng.choice(DAY_ROWS, count := DAY_ROWS * 3 // 100, replace=False),
        rng.integers(YEAR, size=count),
    ),
    "a day stamped next year": lambda rows, rng: _shifted(rows, np.arange(DAY_ROWS), YEAR),
}
RESORTED, OVERLAP, LASTING = "re-sorted copy", "overlapping export", "lasting change of the click rate"
ANY_LOG = [RESORTED, OVERLAP, LASTING, "leaky counter", "lost clicks", "late clicks"]
UNTIMED_FAULTS = [*ANY_LOG, "sorted by label"]
TIMED_FAULTS = [*ANY_LOG, *(name for name in SPOILERS if name not in UNTIMED_FAULTS)]


@dataclass(frozen=True)
class Fault:
    kind: str
    start: int
    repaired: int  # the first good day, on whose morning the spoilt files are written again


def draw_faults(seed: int, days: int, is_timed: bool) -> list[Fault]:
    """Each lasts a day or two, and three to five good days follow it. A lasting change is never undone."""
    rng, faults, day = np.random.default_rng([seed, 3]), [], 4
    while day + 5 <= days:
        fault = Fault(str(rng.choice(TIMED_FAULTS if is_timed else UNTIMED_FAULTS)), day, day + 1)
        if fault.kind != LASTING:
            fault = replace(fault, repaired=day + int(rng.integers(1, 3)))
        faults.append(fault)
        day = fault.repaired + int(rng.integers(3, 6))
    return faults


class Logs:
    """A folder of daily files, as an exporter with these faults writes it each midnight."""

    def __init__(self, folder: Path, world: World, faults: list[Fault], is_timed: bool) -> None:
        folder.mkdir(parents=True)
        self._folder, self._world, self._faults, self._is_timed = folder, world, faults, is_timed

    def rate(self, day: int) -> float:
        """Lasting changes take turns to lower the click rate and to restore it."""
        changes = sum(fault.kind == LASTING and fault.start <= day for fault in self._faults)
        return 1 / FALL if changes % 2 else 1.0

    def export(self, today: int) -> None:
        """Writes today's file, and writes again those of the last days that have changed."""
        for day in range(max(today - 2, 0), today + 1):
            rows, rng = self._right_rows(day), np.random.default_rng([self._world.seed, 4, day])
            arrives = rows["time"] + rng.integers(CLICK_DELAY, size=DAY_ROWS)
            if self._is_timed:
                rows = _without_clicks(rows, arrives > START + (today + 1) * DAY)
            kind = next((f.kind for f in self._faults if f.start <= day <= today < f.repaired), None)
            self._write(f"day-{day:02}.parquet", SPOILERS[kind](rows, rng) if kind in SPOILERS else rows)
            extra = self._folder / f"day-{day:02}x.parquet"
            if kind in (RESORTED, OVERLAP):
                share = 1 if kind == RESORTED else 0.5
                copied = _take(self._right_rows(day - 1), rng.permutation(DAY_ROWS)[: int(share * DAY_ROWS)])
                self._write(extra.name, copied)
            else:
                extra.unlink(missing_ok=True)

    def _right_rows(self, day: int) -> Rows:
        return self._world.draw(day, self.rate(day))[0]

    def _write(self, name: str, rows: Rows) -> None:
        pq.write_table(pa.table(rows), path := self._folder / name)
        os.utime(path, (0, 0))  # so that no run waits for it to settle
