"""A shop's log, in which a click depends on the order of the user's past.

A user clicks items of the kind that they last searched for, and clicks more just after a click.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.config.schema import Config
from ctrflow.training.resolving import resolve_config
from tests.synthetic import run_stages

START, ITEMS, KINDS, USERS = 1_700_000_000, 24, 3, 40
SETTINGS = {
    "name": "shop",
    "data": {"path": "logs", "label": "clicked", "time": "time"},
    "features": {
        "categorical": ["item"],
        "sequences": {"searches": {"vocabulary": "item", "last": 6}},
        "live": {"lag": 0, "histories": {"seen": {"of": "item", "by": "user", "last": 5}}},
    },
    "model": {"hidden": [16], "embedding_dim": 8},
    "train": {"epochs": 6, "learning_rate": 0.01, "device": "cpu"},
    "evaluation": {"importance": False},
}


def shop_log(rows=6000, first=0):
    rng, last_label, records = np.random.default_rng(first), np.zeros(USERS), []
    for row in range(first, first + rows):
        user, item, searches = (
            rng.integers(USERS),
            rng.integers(ITEMS),
            rng.integers(ITEMS, size=rng.integers(9)),
        )
        is_wanted = len(searches) and searches[-1] % KINDS == item % KINDS
        last_label[user] = rng.logistic() < 4 * is_wanted + 2 * last_label[user] - 2.5
        ids = {"user": f"u{user}", "item": f"i{item}", "searches": [f"i{one}" for one in searches]}
        records.append({"time": START + 10 * row, **ids, "clicked": int(last_label[user])})
    return pa.Table.from_pylist(records)


def build_shop(folder, log, parent=None, **changes):
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    pq.write_table(log, folder / "logs" / f"{log['time'][0]}.parquet")
    written = SETTINGS | {key: SETTINGS.get(key, {}) | value for key, value in changes.items()}
    return run_stages(resolve_config(Config.model_validate(written), folder), folder, parent)
