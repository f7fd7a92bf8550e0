"""Retraining against a frozen model and against training from scratch, through the real flows.

    python benchmarks/retraining.py quality [--seeds 0 1 2]   # the demo's ratings, in ten slices of time
    python benchmarks/retraining.py time                      # Criteo-shaped rows, by history and new rows

After each slice arrives, each model scores the next one, and the scores of all nine are pooled.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from criteo_rows import CATEGORICAL, DENSE, random_rows, write_rows
from movielens_features import movielens
from sklearn.metrics import log_loss, roc_auc_score

import ctrflow
from ctrflow.flows.embedded import prefect_api
from ctrflow.tasks.aliases import promote_by_hand

SLICES = 10
HISTORIES, INCREMENTS = (1_000_000, 4_000_000), (100_000, 400_000)


def timed(flow: Callable[[str], Any], folder: Path, config: dict[str, Any]) -> tuple[Any, float]:
    config = config | {"data": config["data"] | {"split": [0.8, 0.1, 0.1]}}
    (path := folder / f"{config['name']}.yaml").write_text(json.dumps(config))
    started = time.perf_counter()
    return flow(str(path)), time.perf_counter() - started


def replay(folder: Path, seed: int, changes: dict[str, Any]) -> dict[str, Any]:
    from ctrflow.flows.pipeline import retrain, train

    log, config = movielens()
    config |= {"train": {"seed": seed}, **changes}
    slices = [log.take(rows) for rows in np.array_split(np.arange(len(log)), SLICES)]
    (folder / "logs").mkdir(parents=True)
    scores, steps = {name: [] for name in ("frozen", "served", "retrained", "scratch")}, []
    for number, (arrived, coming) in enumerate(pairwise(slices)):
        pq.write_table(arrived, path := folder / "logs" / f"{number}.parquet")
        os.utime(path, (0, number * 3600))  # so that no run waits for it to settle
        warm, warm_seconds = timed(retrain, folder, config | {"name": f"warm-{seed}"})
        cold, cold_seconds = timed(train, folder, config | {"name": f"cold-{seed}"})
        models = {
            "frozen": f"{warm.name}/1",
            "served": warm.name,
            "retrained": warm.bundle,
            "scratch": cold.bundle,
        }
        for name, model in models.items():
            scores[name].append(ctrflow.load(model).predict(coming))
        steps.append(
            {
                "outcome": warm.outcome,
                "retrain_rows": warm.rows.train,
                "retrain_seconds": round(warm_seconds, 1),
                "scratch_rows": cold.rows.train,
                "scratch_seconds": round(cold_seconds, 1),
            }
        )
    labels = np.concatenate([piece["liked"].to_numpy() for piece in slices[1:]])
    pooled = {name: np.concatenate(pieces) for name, pieces in scores.items()}
    return {
        "seed": seed,
        "auc": {name: round(roc_auc_score(labels, own), 4) for name, own in pooled.items()},
        "logloss": {name: round(log_loss(labels, own), 4) for name, own in pooled.items()},
        "steps": steps,
    }


def scaling(folder: Path, history: int) -> list[dict[str, Any]]:
    """One epoch each, so that early stopping does not decide the time."""
    from ctrflow.flows.pipeline import retrain, train

    config = {
        "name": f"history-{history}",
        "data": {"path": "logs", "label": "label"},
        "features": {"dense": DENSE, "categorical": CATEGORICAL, "engine": "polars"},
        "model": {"embedding_dim": 16, "hidden": [64], "cross_layers": 1},
        "train": {"epochs": 1, "batch_size": 4096},
    }
    write_rows(folder / "logs", history)
    found = [{"history": history, "scratch_seconds": round(timed(train, folder, config)[1], 1)}]
    # The first retrain also takes the fifth of the history that was held out, and the next a fifth of that.
    for number, rows in enumerate([INCREMENTS[0]] * 3 + [INCREMENTS[1]], 1):
        pq.write_table(
            random_rows(np.random.default_rng([1, number]), rows), folder / "logs" / f"z{number}.parquet"
        )
        time.sleep(3)
        result, seconds = timed(retrain, folder, config)
        if not result.promoted:  # so that each retrain has one new file
            promote_by_hand(result.name, result.version, False)
        found.append({"new_rows": rows, "trained_rows": result.rows.train, "seconds": round(seconds, 1)})
    return [*found, {"new_rows": 0, "seconds": round(timed(retrain, folder, config)[1], 1)}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["quality", "time"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--histories", nargs="+", type=int, default=HISTORIES)
    parser.add_argument("--config", type=json.loads, default={}, help="sections to replace, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"CTRFLOW_HOME": f"{scratch}/home", "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "ERROR"}
        with prefect_api() as wait_until_ready:
            wait_until_ready()
            for value in options.seeds if options.what == "quality" else options.histories:
                folder = Path(scratch) / str(value)
                found = (
                    replay(folder, value, options.config)
                    if options.what == "quality"
                    else scaling(folder, value)
                )
                print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
