"""AUC of ctrflow's defaults against tuned logistic regression, LightGBM and CatBoost, on a folder of data.

    python benchmarks/quality.py FOLDER [--seeds 3] [--sets adult criteo] [--label clicked]

A set is an ordinary config: one that lies in FOLDER, or one of quality_sets/ whose file does. With --label,
any other file gets the config that `ctrflow init` drafts. Ours is scored by its exported bundle.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.config.loading import load_config
from ctrflow.config.location import Location
from ctrflow.config.model import ARCHITECTURES
from ctrflow.config.schema import Config
from ctrflow.config.train import Precision
from ctrflow.data.inference.draft import draft_config
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.errors import InputError
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import train_model
from ctrflow.wording import counted

KNOWN_SETS = Path(__file__).with_name("quality_sets")
BASELINES = ["logistic", "lightgbm", "catboost"]


class Run(NamedTuple):
    auc: float
    logloss: float
    train_seconds: float


class Result(NamedTuple):
    """Of one set."""

    rows: int  # that were scored
    clicks: int
    runs: dict[str, list[Run]]  # by precision, one for each seed
    baselines: dict[str, Any]  # by name, each a `Tuned`

    def auc(self, precision: str) -> float:
        return statistics.mean(run.auc for run in self.runs[precision])

    @property
    def to_beat(self) -> float:
        return max(tuned.auc for tuned in self.baselines.values())

    @property
    def standard_error(self) -> float:
        """Of the better baseline's AUC, or else of ours, by Hanley and McNeil's formula."""
        auc = self.to_beat if self.baselines else self.auc(next(iter(self.runs)))
        clicks, others = self.clicks, self.rows - self.clicks
        among_clicks, among_others = auc / (2 - auc) - auc**2, 2 * auc**2 / (1 + auc) - auc**2
        variance = auc * (1 - auc) + (clicks - 1) * among_clicks + (others - 1) * among_others
        return math.sqrt(max(variance, 0) / (clicks * others))


def find_sets(folder: Path, labels: list[str], scratch: Path) -> dict[str, Config]:
    configs = [load_config(path) for path in sorted(folder.glob("*.y*ml"))]
    own_files = {config.data.path for config in configs}
    for config in map(load_config, sorted(KNOWN_SETS.glob("*.yaml"))):
        if (folder / config.data.path).exists() and config.data.path not in own_files:
            configs.append(config)
    described = {path for config in configs for path in folder.glob(config.data.path)}
    for file in sorted(set(folder.glob("[!.]*")) - described - set(folder.glob("*.y*ml"))):
        cause = "it has no config, and no --label was given."
        for label in labels:
            try:
                text = draft_config(
                    Location(path=str(file)), [label], None, FileFormat(), folder / "config.yaml"
                )
            except InputError as error:
                cause = str(error)
            else:
                (scratch / "draft.yaml").write_text(text, encoding="utf-8")
                configs.append(load_config(scratch / "draft.yaml"))
                break
        else:
            print(f"Left out {file.name}: {cause}", file=sys.stderr)
    if len(sets := {config.name: config for config in configs}) < len(configs):
        raise InputError(f"Two sets in {folder} have one name. Give each a config with a name of its own.")
    return sets


def run_ours(config: Config, split: Path, part: Part) -> Run:
    shards = encode_data(split, config.features, feature_columns(config.features, config.data))
    started = time.perf_counter()
    weights = train_model(shards, config.model, config.train)
    seconds = time.perf_counter() - started
    caches = build_caches(config, shards, weights)
    bundle = Bundle(export_bundle(config, split, profile_data(split), shards, weights, caches))
    board, label = Scoreboard(), SplitSummary.read(split).label
    for table in read_part(split, part):
        board.add(table[label.key].to_numpy(), bundle.score_table(bundle.as_requests(table))[:, 0])
    metrics = board.metrics()
    train = config.train
    print(f"{config.name}, {train.precision}, seed {train.seed}: {metrics.auc:.4f}", file=sys.stderr)
    return Run(metrics.auc, metrics.logloss, round(seconds, 1))


def run_baselines(config: Config, split: Path, part: Part, names: list[str]) -> dict[str, Any]:
    from quality_baselines import tune_baselines  # only they need scikit-learn

    return tune_baselines(config, split, part, names)


def measure(sets: dict[str, Config], options: argparse.Namespace, pool: Executor) -> dict[str, Result]:
    def variant(config: Config, precision: str, seed: int) -> Config:
        train = config.train.model_copy(
            update={"device": options.device, "precision": precision, "seed": seed}
        )
        return config.model_copy(update={"train": train})

    started = {}
    for name, written in sets.items():
        model = written.model.model_copy(update={"type": options.model or written.model.type})
        config = resolve_config(written.model_copy(update={"model": model}), options.folder)
        source = Source.open(config.data, options.folder)
        split = replay_log(split_data(source, run_columns(config)), config)
        baselines = (
            pool.submit(run_baselines, config, split, options.on, options.baselines)
            if options.baselines
            else None
        )
        runs = {
            precision: [
                pool.submit(run_ours, variant(config, precision, seed), split, options.on)
                for seed in range(options.seeds)
            ]
            for precision in options.precision
        }
        started[name] = SplitSummary.read(split), runs, baselines
    return {
        name: Result(
            summary.rows[options.on],
            summary.clicks[options.on],
            {precision: [run.result() for run in some] for precision, some in runs.items()},
            baselines.result() if baselines else {},
        )
        for name, (summary, runs, baselines) in started.items()
    }


def table(results: dict[str, Result]) -> str:
    first = next(iter(results.values()))
    heads = [
        *first.baselines,
        *(f"ctrflow {precision}" for precision in first.runs),
        "seeds' range",
        "std. error",
    ]
    lines = [f"{'':<14}" + "".join(f"{head:>14}" for head in heads)]
    for name, result in results.items():
        spread = max(max(runs).auc - min(runs).auc for runs in result.runs.values())
        aucs = [*(tuned.auc for tuned in result.baselines.values()), *map(result.auc, result.runs)]
        lines.append(f"{name:<14}" + "".join(f"{x:14.4f}" for x in (*aucs, spread, result.standard_error)))
    return "\n".join(lines)


def verdicts(results: dict[str, Result]) -> list[str]:
    first, lines = next(iter(results.values())), []
    for precision in first.runs if first.baselines else []:
        leads = {name: result.auc(precision) - result.to_beat for name, result in results.items()}
        behind = [name for name, lead in leads.items() if lead < -results[name].standard_error]
        mean = statistics.mean(leads.values())
        word = "PASS" if mean > 0 and not behind else "FAIL"
        lines.append(
            f"{word} ({precision}): {mean:+.4f} on average against the "
            f"best baseline, and more than one standard error behind on {', '.join(behind) or 'none'}."
        )
    reference, *others = first.runs
    for precision in others:
        gap = max(abs(result.auc(precision) - result.auc(reference)) for result in results.values())
        lines.append(f"{precision} is within {gap:.4f} of {reference} on every set.")
    return lines


def as_json(result: Result) -> dict[str, Any]:
    return result._asdict() | {
        "runs": {precision: [run._asdict() for run in runs] for precision, runs in result.runs.items()},
        "baselines": {name: tuned._asdict() for name, tuned in result.baselines.items()},
        "standard_error": result.standard_error,
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--sets", nargs="+", help="by name; the default is all")
    parser.add_argument(
        "--label", nargs="+", default=[], help="for files without a config: the first that fits"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", choices=ARCHITECTURES, help="another architecture than the configs'")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", nargs="+", choices=["auto", *get_args(Precision)], default=["auto"])
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="may be none")
    parser.add_argument("--on", choices=["validation", "test"], default="test", help="the rows to score")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    options = parser.parse_args()
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be 1 or more")
    return options


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CTRFLOW_HOME"] = scratch  # so that no stage of older code is reused
        sets = find_sets(options.folder, options.label, Path(scratch))
        if not sets or not set(options.sets or []) <= set(sets):
            raise InputError(f"The sets in {options.folder} are: {', '.join(sets) or 'none'}.")
        pool = (
            ProcessPoolExecutor(options.jobs, get_context("spawn"))
            if options.jobs > 1
            else ThreadPoolExecutor(1)
        )
        try:
            results = measure({name: sets[name] for name in options.sets or sets}, options, pool)
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"AUC on the {options.on} rows. Ours is the mean of {counted(options.seeds, 'seed')}.")
    print(table(results), *verdicts(results), sep="\n")
    if options.json:
        figures = {name: as_json(result) for name, result in results.items()}
        record = {"on": options.on, "device": options.device, "verdicts": verdicts(results), "sets": figures}
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
