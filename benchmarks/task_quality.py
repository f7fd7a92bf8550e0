"""Measure each task's AUC in one model of all tasks, against a default model of that task alone.

python benchmarks/task_quality.py CONFIG [--labels A B C] [--models ple dcn_v2] [--seeds 3] [--on validation]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
from live_quality import train

from ctrflow.config.loading import load_config
from ctrflow.config.model import ModelConfig
from ctrflow.config.schema import Config
from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.storage.dictionaries import compact
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.wording import counted


def aucs(config: Config, base: Path, seed: int, part: Part) -> list[float]:
    """Trains a model, and returns the AUC of each of its tasks."""
    bundle, split = train(config, base, seed)
    rows = compact(pa.concat_tables(read_part(split, part)))
    pairs = zip(SplitSummary.read(split).tasks, bundle.score_table(rows).T, strict=True)
    return [Scoreboard().add(task.labels(rows), scores, task.weights(rows)).auc() for task, scores in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--labels", nargs="+", help="in place of the config's")
    parser.add_argument("--models", nargs="+", default=["ple", "dcn_v2"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--on", choices=["validation", "test"], default="test")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    config, base = load_config(options.config), options.config.absolute().parent
    labels = tuple(options.labels or config.data.labels)

    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:

        def start(label: str | tuple[str, ...], model: ModelConfig) -> list:
            changes = {"data": config.data.model_copy(update={"label": label}), "model": model}
            own = config.model_copy(update=changes)
            return [pool.submit(aucs, own, base, seed, options.on) for seed in range(options.seeds)]

        started = {
            kind: [start(labels, config.model.model_copy(update={"type": kind}))] for kind in options.models
        }
        started["alone"] = [start(label, ModelConfig()) for label in labels]
        found = {
            name: np.hstack([[run.result() for run in runs] for runs in own]) for name, own in started.items()
        }
    print(f"{config.name}, {options.on} rows: the mean AUC of {counted(options.seeds, 'seed')}, and its gain")
    print(f"{'':8}" + "".join(f"{label:>20}" for label in labels))
    for name, by_seed in found.items():
        pairs = zip(by_seed.mean(0), by_seed.mean(0) - found["alone"].mean(0), strict=True)
        print(f"{name:8}" + "".join(f"{auc:12.4f} {gain:+.4f}" for auc, gain in pairs))


if __name__ == "__main__":
    main()
