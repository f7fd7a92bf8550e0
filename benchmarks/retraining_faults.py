"""Sixty days of nightly retrains, with faults at random, beside the same days without them.

    python benchmarks/retraining_faults.py run results.jsonl [--seeds 0 1 2] [--days 60]
    python benchmarks/retraining_faults.py report results.jsonl

`run` adds a line for each seed and mode that the file lacks. To measure another commit, put its checkout on
PYTHONPATH. docs/benchmarks/reliability.md has the method.
"""

import argparse
import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from retraining_stand_ins import Registry, retrain_flow
from retraining_world import Logs, World, draw_faults

import ctrflow
from ctrflow.environment import skip_full_collections

LIMIT = 0.02
GOOD_DAYS = 3


def config_of(seed: int, is_timed: bool) -> dict[str, Any]:
    """The gate and the split keep their defaults. The model is small and trains briefly, for speed."""
    timing = {"time": "time", "label_delay": "6h"} if is_timed else {}
    return {
        "name": "shop",
        "data": {"path": "logs", "label": "clicked", **timing},
        "features": {"dense": ["price", "recent"], "categorical": ["user", "item"], "engine": "polars"},
        "model": {"embedding_dim": 4, "hidden": [16], "pairs": False},
        "train": {"seed": seed, "batch_size": 2048, "learning_rate": 0.01, "device": "cpu"},
        "retrain": {"epochs": 1},
        "evaluation": {"importance": False},
    }


def true_loss(scores: np.ndarray, chance: np.ndarray) -> float:
    scores = np.clip(scores.astype(np.float64), 1e-7, 1 - 1e-7)
    return float(-(chance * np.log(scores) + (1 - chance) * np.log1p(-scores)).mean())


def simulate(folder: Path, seed: int, days: int, has_faults: bool) -> dict[str, Any]:
    """Every fourth seed's log has no time column. Each night's champion is measured on the next day."""
    is_timed, world, registry = seed % 4 != 3, World(seed, days), Registry()
    faults = draw_faults(seed, days, is_timed) if has_faults else []
    logs, nights = Logs(folder / "logs", world, faults, is_timed), []
    (config := folder / "shop.yaml").write_text(json.dumps(config_of(seed, is_timed)))
    os.environ["CTRFLOW_HOME"] = str(folder / "home")
    with retrain_flow(registry) as retrain:
        for day in range(days):
            logs.export(day)
            before, told = registry.alias(), len(registry.notices)
            try:
                outcome = retrain(str(config)).outcome
            except ctrflow.InputError:
                outcome = "stopped"
            rows, chance = world.draw(day + 1, logs.rate(day), is_truth=True)
            old, new = (
                version and true_loss(registry.predict(version, pa.table(rows)), chance)
                for version in (before, registry.alias())
            )
            nights.append(
                {
                    "outcome": outcome,
                    "notices": registry.notices[told:],
                    "change": round(new / old - 1, 5) if old and before != registry.alias() else None,
                    # Over the least possible loss, so that runs with different click rates compare.
                    "loss": new and round(new / true_loss(chance, chance), 5),
                }
            )
    shutil.rmtree(folder)
    return {"seed": seed, "has_faults": has_faults, "faults": list(map(vars, faults)), "nights": nights}


def report(runs: list[dict[str, Any]]) -> dict[str, Any]:
    clean = {run["seed"]: run["nights"] for run in runs if not run["has_faults"]}
    changes = [night["change"] for run in runs for night in run["nights"] if night["change"] is not None]
    gaps = []
    for run in (run for run in runs if run["seed"] in clean):
        for fault in run["faults"]:
            day = fault["repaired"] + GOOD_DAYS - 1
            gaps.append((run["nights"][day]["loss"] / clean[run["seed"]][day]["loss"] - 1, fault["kind"]))
    nights = [night for some in clean.values() for night in some]
    return {
        "seeds": len(clean),
        "promotions": len(changes),
        "promotions over 2% worse": sum(change > LIMIT for change in changes),
        "worst promotion": max(changes),
        "repairs": len(gaps),
        "repairs over 2% behind": dict(Counter(kind for gap, kind in gaps if gap > LIMIT)),
        "worst gap after a repair": round(max((gap for gap, _ in gaps), default=0), 5),
        "fault-free nights": len(nights),
        "fault-free promotions": sum(night["outcome"] == "promoted" for night in nights),
        "fault-free loss over the least possible": round(
            np.mean([n["loss"] for n in nights if n["loss"]]), 5
        ),
        "fault-free notices": dict(Counter(notice for night in nights for notice in night["notices"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["run", "report"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(20))
    parser.add_argument("--days", type=int, default=60)
    options = parser.parse_args()
    skip_full_collections()
    logging.getLogger("ctrflow").setLevel(logging.ERROR)

    def finished() -> list[dict[str, Any]]:
        lines = options.results.read_text().splitlines() if options.results.exists() else []
        return list(map(json.loads, lines))

    for seed in options.seeds if options.what == "run" else ():
        for has_faults in (False, True):
            if not any((run["seed"], run["has_faults"]) == (seed, has_faults) for run in finished()):
                found = simulate(Path(tempfile.mkdtemp()), seed, options.days, has_faults)
                with options.results.open("a") as file:
                    file.write(json.dumps(found, separators=(",", ":")) + "\n")
    print(json.dumps(report(finished()), indent=1))


if __name__ == "__main__":
    main()
