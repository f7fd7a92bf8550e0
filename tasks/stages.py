"""The Prefect tasks of the training pipeline: those of `steps`, and those that need the registry.

`rows` is the folder of the split. In a retrain, `parent` is the version that is continued.
"""

import logging
from contextlib import suppress
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.errors import TransientError
from ctrflow.evaluation.gate.verdict import Verdict
from ctrflow.evaluation.reports.evaluation import Evaluation
from ctrflow.registry.amending import amend_run
from ctrflow.registry.tracking import register as register_bundle
from ctrflow.registry.versions import CHALLENGER, open_model
from ctrflow.tasks import steps
from ctrflow.tasks.evaluation_log import describe_evaluation
from ctrflow.tasks.gate_notices import announce_verdict
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.promotion import compare_with_champion, promote_if_better
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.reporting import leave_artifact
from ctrflow.tasks.results import RunResult
from ctrflow.tasks.run_log import StageFolders, describe_run
from ctrflow.tasks.task import stage
from ctrflow.tasks.training_summary import TrainingSummary
from ctrflow.training.checkpoints.handover import Handover, Parent, write_handover

log = logging.getLogger(__name__)

find_data = stage(steps.find_data)
split = stage(steps.split)
replay = stage(steps.replay)
profile = stage(steps.profile)
preprocess = stage(steps.preprocess)
train = stage(steps.train)
build_cache = stage(steps.build_cache)
export = stage(steps.export)
evaluate = stage(steps.evaluate)


@stage
def check_schema(pipeline: Pipeline, source: Source, rows: Path, profile: Path) -> None:
    """Stops the run if the newest rows are broken, or do not fit the champion."""
    compare_with_champion(pipeline.config, source, rows, profile, provenance(pipeline))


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
    handover = Handover.read(folders.handover)
    trained = TrainingSummary.read(
        folders.split, folders.profile, folders.caches, folders.bundle, folders.evaluation, handover.training
    )
    champion = challenger = None
    with suppress(TransientError), open_model(config.name) as model:  # a retry would lose the verdict
        champion, challenger = model.alias(), model.alias(CHALLENGER)
    return RunResult(
        **dict(trained),
        version=version,
        promoted=verdict.outcome == "promoted",
        outcome=verdict.outcome,
        reason=verdict.reason,
        checks=verdict.checks,
        is_held=verdict.is_held,
        files=tuple(file for file in SplitSummary.read(folders.split).files if file.rows),
        judged_before=judged_before,
        champion=champion,
        challenger=challenger,
        continues=parent.version if parent else None,
        tuned=handover.tuned,
    )
