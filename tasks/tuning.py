"""The task that searches for better settings, and logs each trial as a nested MLflow run."""

import logging
import time
from contextlib import closing
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.config.tuning import Choices
from ctrflow.errors import CtrflowError
from ctrflow.progress import progress
from ctrflow.registry.tracking import Point, RunLog, log_run, open_run
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.run_log import describe_training_curves
from ctrflow.tasks.task import stage
from ctrflow.training.report import metric_key
from ctrflow.training.search import Trial, best_trial, search, stored_trials

log = logging.getLogger(__name__)


@stage
def find_best(pipeline: Pipeline, shards: Path, count: int) -> Choices:
    """Runs up to `count` trials on the encoded rows in `shards`, and returns the best trial's settings."""
    config, started = pipeline.config, time.monotonic()
    trials: list[Trial] = []
    seconds = config.tune.timeout.seconds if config.tune.timeout else float("inf")
    space = pipeline.search_space()
    coming = search(config, space, shards, pipeline.tuned)
    stored = min(len(stored_trials(config, space, shards)), count)
    with (
        open_run(config.name, "tune", provenance(pipeline)) as parent,
        closing(coming),
        progress(
            "tune", count, unit="trials", done=stored, is_upper_bound=bool(config.tune.timeout)
        ) as advance,
    ):
        for trial in coming:
            trials.append(trial)
            if len(trials) > stored:
                advance(1)
            log.info("%-9s trial %d %s", "tune", trial.number, _in_a_line(trial))
            status = {"complete": "FINISHED", "pruned": "KILLED", "diverged": "FAILED"}[trial.state]
            log_run(config.name, f"trial {trial.number}", _describe(trial, config, parent.place.run), status)
            if len(trials) >= count or time.monotonic() - started > seconds:
                break
        if not (best := best_trial(trials, config)):
            raise CtrflowError("Every trial diverged. Lower the learning rates, also in tune.space.")
        summary = _describe(best, config, None)
        points = [point for point in summary.points if point.metric.startswith("best/")]
        points += [Point("trials", len(trials)), Point("pruned", sum(t.state == "pruned" for t in trials))]
        parent.add(RunLog(summary.params, {"ctrflow.best_trial": str(best.number)}, points, {}, {}))
    log.info("%-9s trial %d is the best of %d", "tune", best.number, len(trials))
    return best.choices


def _in_a_line(trial: Trial) -> str:
    auc = f" at AUC {max(check.metrics.auc for check in trial.history):.4f}" if trial.history else ""
    values = (
        f"{key} {value:{'.3g' if isinstance(value, float) else ''}}" for key, value in trial.choices.items()
    )
    return f"{trial.state}{auc}: {', '.join(values) or 'the config as it is'}"


def _describe(trial: Trial, config: Config, parent: str | None) -> RunLog:
    """Returns what to log to MLflow about a trial. `parent` is the id of the run to nest it under."""
    points = describe_training_curves(trial.history)
    if trial.history:
        best = min(
            (check.metrics for check in trial.history), key=lambda m: metric_key(m, config.train.monitor)
        )
        points += [Point("best/validation_auc", best.auc), Point("best/validation_logloss", best.logloss)]
    return RunLog(
        trial.choices, {"ctrflow.trial": trial.state, "mlflow.parentRunId": parent or ""}, points, {}, {}
    )
