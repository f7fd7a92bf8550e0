"""Run a config's stages from split to evaluation here, and report the path, speed and test scores.

    python benchmarks/train_stages.py CONFIG [--models dcn dlrm] [--devices auto cpu] [--seeds 0 1 2]

These are the stage functions of `ctrflow run`, without Prefect or MLflow. Finished stages in CTRFLOW_HOME
are reused, so a machine without NVTabular can train on a copy of that folder.
"""

import argparse
from itertools import product
from pathlib import Path

from ctrflow.config.loading import load_config
from ctrflow.config.model import ARCHITECTURES
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.training.report import TrainingReport
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import train_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--devices", nargs="+", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--seeds", nargs="+", type=int)
    options = parser.parse_args()
    config = resolve_config(load_config(options.config), options.config.absolute().parent)

    columns = feature_columns(config.features, config.data)
    split = split_data(Source.open(config.data, options.config.parent), run_columns(config))
    split = replay_log(split, config)
    profile, shards = profile_data(split), encode_data(split, config.features, columns)
    for kind, seed, device in product(
        options.models or [config.model.type],
        options.seeds or [config.train.seed],
        options.devices or [config.train.device],
    ):
        model = config.model.model_copy(update={"type": kind})
        weights = train_model(shards, model, config.train.model_copy(update={"seed": seed, "device": device}))
        bundle = export_bundle(config, split, profile, shards, weights, build_caches(config, shards, weights))
        report, test = TrainingReport.read(weights), Evaluation.read(evaluate_bundle(bundle, split)).metrics
        print(
            f"{kind:<10} seed {seed}  AUC {test.auc:.4f}  log loss {test.logloss:.4f}  "
            f"{report.rows_per_second:>9,.0f} rows/s  {report.path}  {weights.name} {bundle.name}",
            flush=True,
        )


if __name__ == "__main__":
    main()
