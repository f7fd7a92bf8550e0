"""The flows that train a model. They turn raw logs into a registered version that the gate has judged."""

from pathlib import Path

from prefect import flow
from prefect.client.schemas.objects import State
from pydantic import PositiveInt

from ctrflow.config.schema import Config
from ctrflow.data.profiling.stage import profiling_meanwhile
from ctrflow.data.sources.source import Source
from ctrflow.flows.running import options, run_flow
from ctrflow.tasks import stages
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.progress import files_digest, note_progress
from ctrflow.tasks.results import IdleResult, RunResult
from ctrflow.tasks.retraining import NewData, find_new_data
from ctrflow.tasks.run_log import StageFolders
from ctrflow.tasks.tuning import find_best
from ctrflow.training.checkpoints.handover import Parent
from ctrflow.training.report import TrainingReport


def _from_scratch(pipeline: Pipeline, trials: int | None) -> RunResult:
    """Trains on all the data. With `trials`, a search first chooses the settings."""
    source = stages.find_data(pipeline.config, pipeline.base)
    return _build(pipeline, source, stages.split(pipeline.config, source), None, trials)


def _build(
    pipeline: Pipeline, source: Source, rows: Path, parent: Parent | None, trials: int | None
) -> RunResult:
    """Runs every stage from the split in `rows` to the verdict.

    A retrain passes the `parent` that it continues, and a search passes its number of `trials`.
    """
    rows = stages.replay(pipeline.config, rows, parent)
    with profiling_meanwhile(rows):
        shards = stages.preprocess(pipeline.config, rows, parent)
    profile = stages.profile(rows)
    stages.check_schema(pipeline, source, rows, profile)

    inherited = parent.handover.tuned if parent else {}
    tuned = find_best(pipeline, shards, trials) if trials else inherited
    config = pipeline.tuned(tuned)
    weights = stages.train(config, shards, parent)

    caches = stages.build_cache(config, shards, weights)
    bundle = stages.export(config, rows, profile, shards, weights, caches, parent)
    evaluation = stages.evaluate(config, bundle, rows, TrainingReport.read(weights))
    handover = stages.hand_over(config, tuned, source, rows, shards, weights, parent)

    return _submit(
        pipeline, config, source, StageFolders(rows, profile, caches, bundle, evaluation, handover), parent
    )


def _with_new_side_tables(pipeline: Pipeline, new_data: NewData, bundle: Path, parent: Parent) -> RunResult:
    """Judges `bundle`, which has the champion's weights with today's side tables. Nothing is trained."""
    config = pipeline.tuned(parent.handover.tuned)
    rows = stages.replay(config, new_data.split, parent)
    profile = stages.profile(rows)
    stages.check_schema(pipeline, new_data.source, rows, profile)
    evaluation = stages.evaluate(config, bundle, rows, parent.handover.training)
    folders = StageFolders(rows, profile, None, bundle, evaluation, parent.folder)
    return _submit(pipeline, config, new_data.source, folders, parent)


def _submit(
    pipeline: Pipeline, config: Config, source: Source, folders: StageFolders, parent: Parent | None
) -> RunResult:
    """Registers the bundle, and sends the new version through the gate."""
    version = stages.register(pipeline, config, folders, parent)
    judged_before = stages.was_judged(config.name, version)
    verdict = stages.gate(config, version, source, folders.split)
    return stages.summarise(config, version, verdict, judged_before, folders, parent)


def _retrain(pipeline: Pipeline) -> RunResult | IdleResult:
    """Does what the new data calls for: nothing, a swap of side tables, or a training."""
    new_data = find_new_data(pipeline)
    if isinstance(new_data, IdleResult):
        return new_data
    if not (new_data.bundle and new_data.parent):
        return _build(pipeline, new_data.source, new_data.split, new_data.parent, trials=None)
    result = _with_new_side_tables(pipeline, new_data, new_data.bundle, new_data.parent)
    # If the tables have changed too much for the old weights, a new training may still pass.
    return result if result.outcome in ("promoted", "waiting") else _from_scratch(pipeline, trials=None)


@flow(**options("train"))
def train(config: str) -> State[RunResult]:
    """Train from scratch on all the data, and promote the model if the gate agrees.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
    """
    return run_flow(config, lambda pipeline: _from_scratch(pipeline, trials=None))


@flow(**options("tune"))
def tune(config: str, trials: PositiveInt | None = None) -> State[RunResult]:
    """Search for better settings, and send the best trial through the gate.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
        trials: How many settings to try. The default is the config's tune.trials.
    """
    return run_flow(config, lambda pipeline: _from_scratch(pipeline, trials or pipeline.written.tune.trials))


@flow(**options("retrain"))
def retrain(config: str) -> State[RunResult | IdleResult]:
    """Continue the champion on the rows that it has not learnt, if any file has changed.

    Args:
        config: The path of the pipeline's YAML file, on the worker.
    """

    def work(pipeline: Pipeline) -> RunResult | IdleResult:
        files = files_digest(pipeline)
        return note_progress(_retrain(pipeline), files)

    return run_flow(config, work)
