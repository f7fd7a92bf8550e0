"""Measure what live features are worth on a log, and what is left of that when their feed is dead.

python benchmarks/live_quality.py CONFIG [--group COLUMN] [--seeds 3] [--on validation]

CONFIG is a config with `features.live`, such as `ctrflow init` drafts. It is trained as it is, and again
without its live features. With `--group`, the AUC is also measured within each value of that column, such as
an impression, and these AUCs are averaged plainly.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.loading import load_config
from ctrflow.config.schema import Config, EvaluationConfig
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.values.columns import Column, feature_columns, run_columns
from ctrflow.evaluation.metrics.groups import GroupBoard
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.evaluation.stage import columns_by_name
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.events import key_hashes, milliseconds
from ctrflow.features.live.stage import TRAINED_STATE, replay_log
from ctrflow.features.live.state.state import LiveState
from ctrflow.features.stage import encode_data
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import train_model
from ctrflow.wording import counted

YEAR = 365 * 86_400_000  # in milliseconds


def train(config: Config, base: Path, seed: int) -> tuple[Bundle, Path]:
    """Returns the bundle that `ctrflow run` would register, and its split."""
    config = resolve_config(config, base)
    split = replay_log(split_data(Source.open(config.data, base), run_columns(config)), config)
    shards = encode_data(split, config.features, feature_columns(config.features, config.data))
    weights = train_model(shards, config.model, config.train.model_copy(update={"seed": seed}))
    caches = build_caches(config, shards, weights)
    return Bundle(export_bundle(config, split, profile_data(split), shards, weights, caches)), split


def with_dead_feed(bundle: Bundle, split: Path, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yields the rows with the features that they get if no event comes after some moment."""
    definitions = bundle.live.definitions
    hashes, times = key_hashes(rows, definitions.keys), milliseconds(rows[definitions.time.key].to_numpy())
    trained = LiveState.open(definitions, split / TRAINED_STATE)
    cases: dict[str, Callable] = {
        "feed dead since the first of these rows": lambda: bundle.live.state.look_up(
            hashes, times, outages=times - times.min()
        ),
        "feed dead since the last training row": lambda: trained.look_up(hashes, times),
        "feed dead for a year since then": lambda: trained.look_up(hashes, times + YEAR),
    }
    keys = [column.key for column in definitions.outputs]
    for name, look_up in cases.items():
        others = rows.drop_columns(keys)
        yield name, pa.table([*others.columns, *look_up().columns()], [*others.column_names, *keys])


def mean_auc_within(group: Column, rows: pa.Table, labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns the plain mean of the AUCs of the groups that have both classes."""
    with TemporaryDirectory() as scratch:
        board = GroupBoard(group, Path(scratch), len(rows))
        board.add(rows, labels, scores, np.ones(len(rows)))
        return board.ranking().auc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--group")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--on", choices=["validation", "test"], default="test")
    parser.add_argument("--only-live", action="store_true", help="skip the model without live features")
    options = parser.parse_args()
    live = load_config(options.config).model_copy(update={"evaluation": EvaluationConfig(user=options.group)})
    plain = live.model_copy(update={"features": live.features.model_copy(update={"live": None})})

    found = defaultdict(list)
    for config in [live] if options.only_live else [live, plain]:
        for seed in range(options.seeds):
            bundle, split = train(config, options.config.absolute().parent, seed)
            data, rows = SplitSummary.read(split), compact(pa.concat_tables(read_part(split, options.on)))
            cases = [("with live features" if bundle.live else "without live features", rows)]
            for name, table in [*cases, *(with_dead_feed(bundle, split, rows) if bundle.live else ())]:
                labels, scores = data.main_task.labels(rows), bundle.score_table(table)[:, 0]
                metrics, within = Scoreboard().add(labels, scores).metrics(), np.nan
                if options.group:
                    within = mean_auc_within(columns_by_name(data)[options.group], rows, labels, scores)
                found[name].append((metrics.auc, within, metrics.logloss))
    print(f"{live.name}, {options.on} rows, mean of {counted(options.seeds, 'seed')}")
    print(f"{'':42} {'AUC':>7} {'within':>7} {'log loss':>9}   AUC of each seed")
    for name, runs in found.items():
        auc, within, logloss = np.mean(runs, axis=0)
        print(
            f"{name:42} {auc:7.4f} {within:7.4f} {logloss:9.4f}   {' '.join(f'{run[0]:.4f}' for run in runs)}"
        )


if __name__ == "__main__":
    main()
