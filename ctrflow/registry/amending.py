"""Adding to the run of a version that is already registered."""

import math
from dataclasses import replace
from typing import Any

from ctrflow.registry.client import MlflowClient, MlflowException, connect, is_missing
from ctrflow.registry.tracking import OpenRun, Point, RunIds, RunLog


def amend_run(name: str, version: int, run: RunLog) -> None:
    """Add `run` to the version's MLflow run, unless that run has all the tags of `run` already."""
    with connect() as client:
        if (stored := _run(client, name, version)) and not run.tags.items() <= stored.data.tags.items():
            OpenRun(client, RunIds.of(stored)).add(run)


def add_to_run(name: str, version: int, run: RunLog, replaces: tuple[str, ...] = ()) -> None:
    """Add `run` to the version's MLflow run.

    `replaces` lists prefixes of metric names. MLflow cannot delete a metric, so an earlier metric with such a
    prefix is set to NaN if `run` lacks it.
    """
    with connect() as client:
        if stored := _run(client, name, version):
            gone = stored.data.metrics.keys() - {point.metric for point in run.points}
            blanks = [Point(metric, math.nan) for metric in gone if metric.startswith(replaces)]
            OpenRun(client, RunIds.of(stored)).add(replace(run, points=[*run.points, *blanks]))


def run_of(name: str, version: int) -> RunIds | None:
    """The ids of the version's MLflow run, or None if a user has deleted that run."""
    with connect() as client:
        return RunIds.of(stored) if (stored := _run(client, name, version)) else None


def _run(client: MlflowClient, name: str, version: int) -> Any:
    """Fetch the version's run, or None if it was deleted. A deleted run takes no writes."""
    if not (run_id := client.get_model_version(name, str(version)).run_id):
        return None
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if not is_missing(error):
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None
