"""Time and peak memory of each stage of a run, as Criteo-shaped rows grow tenfold.

    python benchmarks/run_scaling.py FOLDER [--rows 2000000 20000000] [--hash 100000] [--steps 2000]

Each stage runs in a process of its own. The rows are split by a time that is in no order. The model is small
and trains for one epoch. With --hash there are no vocabularies, and with --steps the training is equally long
at every size. With both, no stage's memory should grow at all.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from criteo_rows import CATEGORICAL, DENSE, write_rows

from ctrflow.config.schema import Config
from ctrflow.data.sources.source import Source
from ctrflow.data.values.columns import feature_columns
from ctrflow.features.fitting.automatic import with_automatic_options

STAGES = ("split", "profile", "features", "train", "export", "evaluate", "gate", "predict")


def run_stage(stage: str, config: Config, done: dict[str, Path]) -> Callable[[], object]:
    """The stage, ready to call. It imports only what it needs."""
    columns, source = feature_columns(config.features, config.data), Source.open(config.data, Path())
    match stage:
        case "split":
            from ctrflow.data.splitting.stage import split_data

            return lambda: split_data(source, columns)
        case "profile":
            from ctrflow.data.profiling.stage import profile_data

            return lambda: profile_data(done["split"])
        case "features":
            from ctrflow.features.stage import encode_data

            return lambda: encode_data(done["split"], config.features, columns)
        case "train":
            from ctrflow.training.stage import train_model

            return lambda: train_model(done["features"], config.model, config.train)
        case "export":
            from ctrflow.export.cache_stage import build_caches
            from ctrflow.export.stage import export_bundle

            caches = build_caches(config, done["features"], done["train"])
            return lambda: export_bundle(
                config, done["split"], done["profile"], done["features"], done["train"], caches
            )
        case "evaluate":
            from ctrflow.evaluation.stage import evaluate_bundle

            return lambda: evaluate_bundle(done["export"], done["split"])
        case "gate":
            from ctrflow.evaluation.gate.judge import judge

            return lambda: judge(done["export"], done["export"], source, done["split"], config.promotion)
    from ctrflow.cli.commands import predict

    return lambda: predict(
        str(done["export"]), config.data.path, done["split"].with_name("scores.csv"), False, None, None, "cpu"
    )


def config_for(files: Path, options: argparse.Namespace) -> Config:
    ids = {name: {"hash": options.hash} for name in CATEGORICAL}
    same_steps = {"batch_size": 8192, "max_steps": options.steps, "epochs": 100, "patience": 100}
    config = Config.model_validate(
        {
            "name": "scaling",
            "data": {
                "path": str(files),
                "label": "label",
                "time": None if options.untimed else "time",
                "split": [0.8, 0.1, 0.1],
            },
            "features": {"dense": DENSE, "categorical": ids, "engine": options.engine},
            "model": {"embedding_dim": 4, "hidden": [32], "cross_layers": 1, "linear": False},
            "train": {"epochs": 1, "device": "cpu", "average": False} | (same_steps if options.steps else {}),
        }
    )
    return config.model_copy(update={"features": with_automatic_options(config.features)})


def measure(rows: int, options: argparse.Namespace) -> dict[str, Any]:
    write_rows(options.folder / str(rows), rows)
    home, done, figures = options.folder / "home", {}, {}
    shutil.rmtree(home, ignore_errors=True)
    for stage in options.stages:
        command = [sys.executable, *sys.argv, "--child", json.dumps([stage, rows, done])]
        output = subprocess.check_output(command, env=os.environ | {"CTRFLOW_HOME": str(home)})
        done[stage], figures[stage] = json.loads(output)
    if "features" in done:
        coders = json.loads(Path(done["features"], "features/features.json").read_text())["coders"]
        print(f"{rows:,} rows: vocabularies of {sum(coder.get('size', 0) for coder in coders):,} ids")
    shutil.rmtree(home)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", type=lambda path: Path(path).resolve(), help="needs 1 GB for a million rows"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--hash", type=int, metavar="BUCKETS")
    parser.add_argument("--steps", type=int, help="of 8192 rows at every size, in place of one epoch")
    parser.add_argument("--untimed", action="store_true", help="split in file order")
    parser.add_argument("--engine", default="polars")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="the first few")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        stage, rows, done = options.child
        config = config_for(options.folder / str(rows), options)
        call, started = (
            run_stage(stage, config, {name: Path(p) for name, p in done.items()}),
            time.perf_counter(),
        )
        result, seconds = call(), time.perf_counter() - started
        # Not getrusage, whose peak starts from the parent's.
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        print(json.dumps([str(result), [seconds, int(peak.split()[1]) / 1024]]))
        return

    results = [measure(rows, options) for rows in options.rows]
    print(f"{'':<10}" + "".join(f"{rows:>22,}" for rows in options.rows))
    for stage in options.stages:
        print(
            f"{stage:<10}" + "".join("{:>10.1f} s {:>6.0f} MB".format(*result[stage]) for result in results)
        )
    totals = ((sum(s for s, _ in r.values()), max(mb for _, mb in r.values())) for r in results)
    print(f"{'all':<10}" + "".join("{:>10.1f} s {:>6.0f} MB".format(*total) for total in totals))


if __name__ == "__main__":
    main()
