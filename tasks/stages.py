"""The tasks of the pipeline, in order. Stages keep their own results, so Prefect caches and stores none."""

import logging
import re
from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from ctrflow.config.schema import Config
from ctrflow.data.columns import feature_columns, run_columns
from ctrflow.data.profile import profile_data
from ctrflow.data.source import Source
from ctrflow.data.split import split_data
from ctrflow.evaluation.plots import LearningCurves
from ctrflow.evaluation.report import Evaluation
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.evaluation.verdict import Verdict
from ctrflow.features.stage import encode_data
from ctrflow.registry.amending import amend_run
from ctrflow.registry.tracking import register as register_bundle
from ctrflow.tasks.evaluation_log import describe_evaluation
from ctrflow.tasks.promotion import compare_with_champion, promote_if_better
from ctrflow.tasks.run_log import StageFolders, describe_run
from ctrflow.training.caching import build_caches
from ctrflow.training.export import export_bundle
from ctrflow.training.loop import train_model
from ctrflow.training.report import TrainingReport

log = logging.getLogger(__name__)

stage = task(cache_policy=NO_CACHE, persist_result=False)


@stage
def find_data(config: Config, base: Path) -> Source:
    return Source.open(config.data, base)


@stage
def split(config: Config, source: Source) -> Path:
    return split_data(source, run_columns(config))


@stage
def profile(rows: Path) -> Path:
    return profile_data(rows)


@stage
def check_schema(config: Config, source: Source, rows: Path, profile: Path) -> None:
    compare_with_champion(config, source, rows, profile)


@stage
def preprocess(config: Config, rows: Path) -> Path:
    return encode_data(rows, config.features, feature_columns(config.features, config.data))


@stage
def train(config: Config, shards: Path) -> Path:
    return train_model(shards, config.model, config.train)


@stage
def build_cache(config: Config, shards: Path, weights: Path) -> Path:
    return build_caches(config, shards, weights)


@stage
def export(config: Config, rows: Path, profile: Path, shards: Path, weights: Path, caches: Path) -> Path:
    return export_bundle(config, rows, profile, shards, weights, caches)


@stage
def evaluate(config: Config, bundle: Path, rows: Path, weights: Path) -> Path:
    training = TrainingReport.read(weights)
    curves = LearningCurves(
        epochs=tuple(check.epoch for check in training.history),
        train_logloss=tuple(check.train_logloss for check in training.history),
        validation_logloss=tuple(check.metrics.logloss for check in training.history),
        validation_auc=tuple(check.metrics.auc for check in training.history),
        kept_epoch=training.best.epoch,
    )
    return evaluate_bundle(bundle, rows, config.evaluation, curves)


@stage
def register(config: Config, folders: StageFolders) -> int:
    test = Evaluation.read(folders.evaluation).metrics
    version = register_bundle(
        config.name, folders.bundle, describe_run(config, folders), test.auc, test.logloss
    )
    # Other evaluation settings can give the same bundle, and so a version that was logged without them.
    amend_run(config.name, version, describe_evaluation(config.evaluation, folders.evaluation))
    log.info("%-9s %s, version %d", "register", config.name, version)
    return version


@stage
def gate(config: Config, version: int, source: Source, rows: Path) -> Verdict:
    verdict, report = promote_if_better(config, version, source, rows)
    log.info("%-9s %s", "gate", verdict.outcome)
    key = "gate-" + re.sub("[^a-z0-9]", "-", config.name.lower())  # all that Prefect allows
    try:
        create_markdown_artifact(report, key, f"Version {version}: {verdict.outcome}")
    except Exception as error:  # the alias may have moved, so the run must not look failed
        log.warning("Warning: the gate's report did not reach Prefect: %s", error)
    return verdict
