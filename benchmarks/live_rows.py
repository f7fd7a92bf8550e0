"""A made-up log for the benchmarks of live features, with skewed users and items over 30 days."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

START, SECONDS = 1_700_000_000, 30 * 86_400
USERS, ITEMS, CATEGORIES = 100_000, 20_000, 8
FILE_ROWS = 500_000
WINDOWS = ["1h", "1d", "all"]


def random_rows(rng: np.random.Generator, first: int, rows: int, start: float, seconds: float) -> pa.Table:
    """Returns rows with ids from `first` on, whose times are in no order."""
    user, item = ((size * rng.random(rows) ** 3).astype(np.int64) for size in (USERS, ITEMS))
    return pa.table(
        {
            "id": np.arange(first, first + rows),
            "time": np.rint(1000 * (start + seconds * rng.random(rows))).astype(np.int64),
            "user": user,
            "item": item,
            "category": item % CATEGORIES,
            "clicked": (rng.random(rows) < 0.02 + 0.01 * (item % 7 + user % 5)).astype(np.int8),
        }
    )


def write_rows(folder: Path, rows: int) -> None:
    """Writes a log of this many rows, unless the folder exists. Every file spans the whole 30 days."""
    if not folder.exists():
        folder.mkdir(parents=True)
        for first in range(0, rows, FILE_ROWS):
            table = random_rows(
                np.random.default_rng(first), first, min(FILE_ROWS, rows - first), START, SECONDS
            )
            pq.write_table(table, folder / f"{first:09}.parquet")


def settings(logs: Path, pair: str = "category", **live: Any) -> dict[str, Any]:
    """Returns a config with three keys and three windows. The third key is the user with `pair`."""
    counters = [{"by": by, "windows": WINDOWS} for by in ("user", "item", ["user", pair])]
    return {
        "name": "live",
        "data": {"path": str(logs), "label": "clicked", "time": "time", "id": "id"},
        "features": {"categorical": ["user", "item", "category"], "live": {"counters": counters, **live}},
        "train": {"max_steps": 60},  # speed does not depend on how well a model was trained
        "cache": {"enabled": False},
    }
