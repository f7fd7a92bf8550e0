"""Replay a log day by day, to measure what holding out rows costs on the day after.

python benchmarks/freshness.py CONFIG [--days 7] [--seeds 1] [--jobs 1]

CONFIG has one Parquet file. For each of the log's last days, models are trained from scratch on all earlier
rows, and score that day. A last pass is one epoch of a retrain on the rows that the model held out, so it
also adds their new ids to the vocabularies.
"""

import argparse
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import HeldOut
from ctrflow.config.loading import load_config
from ctrflow.config.schema import Config
from ctrflow.data.incremental.arrivals import find_arrivals, increment
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.clocks import DAY
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.training.checkpoints.handover import Parent, write_handover
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import train_model
from ctrflow.wording import counted

RATE_SHARES = (1, 0.2)  # of the model's learning rates, in a last pass
SLIVER = 0.02  # of the held-out rows, since a retrain needs some rows for validation and test


class Day(NamedTuple):
    """How one model did on the day after its log."""

    auc: float
    logloss: float


def train(config: Config, sizes: HeldOut | None, folder: Path, parent: Parent | None = None) -> Parent:
    """Runs the stages of a run on the log in `folder`, or with a `parent` those of a retrain of one epoch."""
    config = config.model_copy(update={"data": config.data.model_copy(update={"split": sizes})})
    source, settings = Source.open(config.data, folder), config.train
    if parent:
        source = increment(find_arrivals(source, parent.past.entries, 0, []), parent.past)
        source, settings = replace(source, needs_new_rows=False), settings.model_copy(update={"epochs": 1})
    split = replay_log(split_data(source, run_columns(config)), config, parent and parent.live_state)
    columns = feature_columns(config.features, config.data)
    shards = encode_data(split, config.features, columns, parent and parent.features)
    weights = train_model(shards, config.model, settings, parent and parent.start)
    caches = build_caches(config, shards, weights)
    bundle = export_bundle(
        config, split, profile_data(split), shards, weights, caches, parent and parent.bundle
    )
    return Parent(1, bundle, write_handover(config, {}, source, split, shards, weights, parent))


def slowed(config: Config, parent: Parent, share: float) -> Config:
    """Returns the config with this share of the parent's learning rates."""
    rates = {
        "learning_rate": share * config.train.learning_rate,
        "embedding_learning_rate": share * parent.handover.training.embedding_learning_rate,
    }
    return config.model_copy(update={"train": config.train.model_copy(update=rates)})


def replay_day(
    config: Config, base: Path, whole: Path, days_back: int, seed: int, has_tenths: bool
) -> dict[str, Day]:
    """Trains on the rows before one day, and scores that day. `whole` is a split of the whole log."""
    data, rows = SplitSummary.read(whole), pa.concat_tables(read_part(whole, *PARTS))
    times = rows[data.time.key].to_numpy()
    start = times.max() - days_back * DAY
    day = compact(rows.filter((start < times) & (times <= start + DAY)))
    config = config.model_copy(update={"train": config.train.model_copy(update={"seed": seed})})
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch), pq.read_table(base / config.data.path).sort_by(config.data.time)
        pq.write_table(log[: np.count_nonzero(times <= start)], folder / config.data.path)
        if has_tenths:
            models = {"80/10/10": train(config, HeldOut(), folder)}
        else:
            first = train(config, None, folder)
            held = Bundle(first.bundle).manifest.data.rows
            tested = HeldOut(validation=SLIVER, test=held["test"] / (held["validation"] + held["test"]))
            both = HeldOut(validation=SLIVER, test=SLIVER)
            models = {"default split": first} | {
                f"last pass over {parts}, rates x {share}": train(
                    slowed(config, first, share), sizes, folder, first
                )
                for parts, sizes in (("validation", tested), ("both parts", both))
                for share in RATE_SHARES
            }
    boards = {
        name: Scoreboard()
        .add(data.main_task.labels(day), Bundle(model.bundle).score_table(day)[:, 0])
        .metrics()
        for name, model in models.items()
    }
    return {name: Day(metrics.auc, metrics.logloss) for name, metrics in boards.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    base = options.config.absolute().parent
    config = resolve_config(load_config(options.config), base)
    whole = replay_log(split_data(Source.open(config.data, base), run_columns(config)), config)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        started = [
            pool.submit(replay_day, config, base, whole, back, seed, has_tenths)
            for has_tenths in (False, True)
            for back in range(options.days, 0, -1)
            for seed in range(options.seeds)
        ]
        found = defaultdict(list)
        for run in started:
            for name, day in run.result().items():
                found[name].append(day)
    print(f"{config.name}: the next day's AUC and log loss, as the mean of {counted(options.seeds, 'seed')}")
    for name, days in found.items():
        by_day = np.reshape(days, (options.days, options.seeds, 2)).mean(1)
        auc, logloss = by_day.mean(0)
        print(f"{name:40} {auc:.4f} {logloss:.4f}   by day:", *(f"{value:.4f}" for value in by_day[:, 0]))


if __name__ == "__main__":
    main()
