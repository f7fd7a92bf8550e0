"""The Prefect tasks of the training pipeline, in order.

Most tasks return a stage's folder, which later tasks take: `rows` is the split, `shards` holds the encoded
rows, and `weights` holds the trained model. In a retrain, `parent` is the version that is continued.
"""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.data.values.quarantine import QUARANTINE
from ctrflow.errors import TransientError
from ctrflow.evaluation.gate.verdict import Verdict
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.evaluation.reports.plots import LearningCurves
from ctrflow.evaluation.stage import PLOTS, evaluate_bundle
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.preloading import preload
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.registry.amending import amend_run
from ctrflow.registry.tracking import register as register_bundle
from ctrflow.registry.versions import CHALLENGER, open_model
from ctrflow.tasks.evaluation_log import describe_evaluation
from ctrflow.tasks.gate_notices import announce_verdict
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.promotion import compare_with_champion, promote_if_better
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.reporting import leave_artifact
from ctrflow.tasks.results import Rows, RunResult
from ctrflow.tasks.run_log import StageFolders, describe_run
from ctrflow.tasks.task import stage
from ctrflow.training.checkpoints.handover import Handover, Parent, write_handover
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model

log = logging.getLogger(__name__)


@stage
def find_data(config: Config, base: Path) -> Source:
    """Finds the config's log files and side tables. `base` is the config's folder."""
    return Source.open(config.data, base)


@stage
def split(config: Config, source: Source) -> Path:
    """Reads, checks and joins the rows, and splits them into train, validation and test rows."""
    return split_data(source, run_columns(config), meanwhile=partial(preload, config.train))


@stage
def replay(config: Config, rows: Path, parent: Parent | None) -> Path:
    """Gives each row its live features, if the config has any. A retrain goes on from the parent's state."""
    return replay_log(rows, config, parent.live_state if parent else None)


@stage
def profile(rows: Path) -> Path:
    """Describes and plots each column of the train and test rows."""
    return profile_data(rows)


@stage
def check_schema(pipeline: Pipeline, source: Source, rows: Path, profile: Path) -> None:
    """Stops the run if the newest rows are broken, or do not fit the champion."""
    compare_with_champion(pipeline.config, source, rows, profile, provenance(pipeline))


@stage
def preprocess(config: Config, rows: Path, parent: Parent | None) -> Path:
    """Fits the features, or extends the parent's, and encodes the rows into shards."""
    return encode_data(
        rows,
        config.features,
        feature_columns(config.features, config.data),
        parent.features if parent else None,
        config.train.device,
    )


@stage
def train(config: Config, shards: Path, parent: Parent | None) -> Path:
    """Trains the model from scratch, or continues the parent for at most `retrain.epochs`."""
    if not parent:
        return train_model(shards, config.model, config.train)
    settings = config.train.model_copy(update={"epochs": min(config.retrain.epochs, config.train.epochs)})
    return train_model(shards, config.model, settings, parent.start)


@stage
def build_cache(config: Config, shards: Path, weights: Path) -> Path:
    """Fits the partial-sum caches of the multi-hot features, and times them."""
    return build_caches(config, shards, weights)


@stage
def export(
    config: Config,
    rows: Path,
    profile: Path,
    shards: Path,
    weights: Path,
    caches: Path,
    parent: Parent | None,
) -> Path:
    """Writes the bundle that is registered, judged and served."""
    return export_bundle(config, rows, profile, shards, weights, caches, parent.bundle if parent else None)


@stage
def evaluate(config: Config, bundle: Path, rows: Path, training: TrainingReport) -> Path:
    """Measures the bundle on the test rows, and draws its plots and the learning curves."""
    curves = LearningCurves(
        epochs=tuple(check.epoch for check in training.history),
        train_logloss=tuple(check.train_logloss for check in training.history),
        validation_logloss=tuple(check.metrics.logloss for check in training.history),
        validation_auc=tuple(check.metrics.auc for check in training.history),
        kept_epoch=training.best.epoch,
    )
    return evaluate_bundle(bundle, rows, config.evaluation, curves, config.train.device)


@stage
def hand_over(
    config: Config,
    tuned: Choices,
    source: Source,
    rows: Path,
    shards: Path,
    weights: Path,
    parent: Parent | None,
) -> Path:
    """Writes the handover, which holds what a later retrain needs to continue this model."""
    return write_handover(config, tuned, source, rows, shards, weights, parent)


@stage
def register(pipeline: Pipeline, config: Config, folders: StageFolders, parent: Parent | None) -> int:
    """Logs the run to MLflow, and registers the bundle. Returns its version, which may exist already."""
    tags = provenance(pipeline) | ({"ctrflow.continues": str(parent.version)} if parent else {})
    test = Evaluation.read(folders.evaluation).metrics
    version = register_bundle(
        config.name,
        folders.bundle,
        describe_run(config, folders, tags),
        test.auc,
        test.logloss,
        folders.handover,
        parent.bundle if parent else None,
    )
    # Other evaluation settings can give the same bundle, and so a version that was logged without them.
    amend_run(config.name, version, describe_evaluation(config.evaluation, folders.evaluation))
    log.info("%-9s %s, version %d", "register", config.name, version)
    return version


def was_judged(name: str, version: int) -> bool:
    """Whether the version already has a verdict, as when a run repeats with the same data and settings."""
    with open_model(name) as model:
        return model.version(version).reason is not None


@stage
def gate(config: Config, version: int, source: Source, rows: Path) -> Verdict:
    """Judges the version, promotes it if it passes, and reports the verdict to Prefect."""
    verdict, report = promote_if_better(config, version, source, rows)
    log.info("%-9s %s", "gate", verdict.outcome)
    announce_verdict(config.name, version, verdict)
    leave_artifact("gate", config.name, version, report, f"{verdict.outcome}, version {version}")
    return verdict


def summarise(
    config: Config,
    version: int,
    verdict: Verdict,
    judged_before: bool,
    folders: StageFolders,
    parent: Parent | None,
) -> RunResult:
    """Gathers the run's result from the stages' folders, the verdict and the registry."""
    data, found = SplitSummary.read(folders.split), Evaluation.read(folders.evaluation)
    handover = Handover.read(folders.handover)
    champion = challenger = None
    with suppress(TransientError), open_model(config.name) as model:  # a retry would lose the verdict
        champion, challenger = model.alias(), model.alias(CHALLENGER)
    caches = CacheReport.read(folders.caches) if folders.caches else None
    return RunResult(
        name=config.name,
        version=version,
        promoted=verdict.outcome == "promoted",
        outcome=verdict.outcome,
        reason=verdict.reason,
        checks=verdict.checks,
        is_held=verdict.is_held,
        files=tuple(file for file in data.files if file.rows),
        judged_before=judged_before,
        champion=champion,
        challenger=challenger,
        continues=parent.version if parent else None,
        tuned=handover.tuned,
        bundle=folders.bundle,
        profile=folders.profile,
        plots=folders.evaluation / PLOTS,
        rows=Rows(**data.rows),
        trained_through=Manifest.read(folders.bundle).data.trained_through,
        bad_rows=data.bad_rows,
        quarantine=folders.split / QUARANTINE if data.bad_rows else None,
        withheld_rows=data.withheld_rows,
        events=data.events,
        weight=found.weight,
        metrics=found.metrics,
        tasks=found.tasks,
        users=found.users,
        ranking=found.ranking,
        slices=found.slices,
        importance=found.importance,
        trained_on=handover.training.path,
        cache=caches.caches if caches else (),
        host_reads=caches.host_reads if caches else (),
    )
