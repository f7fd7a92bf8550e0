"""Writes the simulated click log that the manual's examples use, as one CSV file for each day.

    python examples/click_log.py            # logs/day-1.csv to logs/day-7.csv, and new-rows.csv
    python examples/click_log.py --days 8   # adds logs/day-8.csv, which is yesterday's

A shop shows five ads for each request. A user clicks more often on cheap items of a favourite category, and
on the top positions. New items come out every day and fade within a few days, so a model goes stale.
"""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

LAST_DAY = 8
USERS, NEW_ITEMS_A_DAY, DAYS_ON_SALE, SLOTS = 400, 15, 4, 5
CATEGORIES = np.array(["books", "games", "garden", "kitchen", "music", "shoes"])

world = np.random.default_rng(0)
ITEMS = NEW_ITEMS_A_DAY * (LAST_DAY + DAYS_ON_SALE)
item_appeal = world.normal(0, 0.9, ITEMS)
item_category = world.integers(len(CATEGORIES), size=ITEMS)
item_price = world.lognormal(3, 0.7, ITEMS).round(2)
user_eagerness = world.normal(0, 0.6, USERS)
user_favourite = world.integers(len(CATEGORIES), size=USERS)


def simulate_day(day: int, requests: int) -> pl.DataFrame:
    """Returns the ads that were shown on one day, in order of time."""
    rng = np.random.default_rng(day)
    on_sale = NEW_ITEMS_A_DAY * (day - 1) + np.arange(NEW_ITEMS_A_DAY * DAYS_ON_SALE)
    user = rng.integers(USERS, size=requests)
    item = np.array([rng.choice(on_sale, SLOTS, replace=False) for _ in user]).ravel()
    history = [_viewed_items(rng, one, on_sale) for one in user]
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    start = midnight - timedelta(days=LAST_DAY + 1 - day)
    times = [start + timedelta(seconds=int(s)) for s in np.sort(rng.integers(86_400, size=requests))]

    request, position = np.arange(requests).repeat(SLOTS), np.tile(np.arange(1, SLOTS + 1), requests)
    user, price = user[request], (item_price[item] * rng.choice([1, 0.9, 0.7], len(item))).round(2)
    is_favourite = user_favourite[user] == item_category[item]
    logit = -1.8 + item_appeal[item] + user_eagerness[user] + 1.2 * is_favourite
    logit -= 0.5 * (np.log(price) - 3) + 0.15 * position
    clicked = rng.random(len(item)) < 1 / (1 + np.exp(-logit))
    bought = clicked & (rng.random(len(item)) < np.where(price < 20, 0.35, 0.15))
    return pl.DataFrame(
        {
            "timestamp": [f"{times[n]:%Y-%m-%d %H:%M:%S}" for n in request],
            "request": [f"r{day}-{n}" for n in request],
            "position": position,
            "user": [f"u{n}" for n in user],
            "item": [f"a{n}" for n in item],
            "category": CATEGORIES[item_category[item]],
            "price": price,
            "history": [history[n] for n in request],
            "clicked": clicked.astype(int),
            "bought": bought.astype(int),
        }
    )


def _viewed_items(rng: np.random.Generator, user: int, on_sale: np.ndarray) -> str:
    """Returns the items that a user looked at lately, as in `a7|a21`, mostly of the favourite category."""
    odds = np.where(item_category[on_sale] == user_favourite[user], 10.0, 1.0)
    return "|".join(f"a{n}" for n in rng.choice(on_sale, rng.integers(1, 6), False, odds / odds.sum()))


def main() -> None:
    """Writes the days that logs/ lacks, and five rows without labels to score."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, choices=range(1, LAST_DAY + 1), default=7)
    parser.add_argument("--requests", type=int, default=1500, help="how many requests a day has")
    options = parser.parse_args()
    Path("logs").mkdir(exist_ok=True)
    for day in range(1, options.days + 1):
        if not (path := Path(f"logs/day-{day}.csv")).exists():
            simulate_day(day, options.requests).write_csv(path)
            print(f"Wrote {path}")
    simulate_day(7, 1).drop("timestamp", "clicked", "bought").write_csv("new-rows.csv")


if __name__ == "__main__":
    main()
