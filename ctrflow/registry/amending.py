"""Adding to the run of a version that is already registered."""

import math
from dataclasses import replace
from typing import Any

from ctrflow.registry.client import MlflowClient, MlflowException, connect, is_missing
from ctrflow.registry.tracking import OpenRun, Point, RunLog, RunPlace


def amend_run(name: str, version: int, run: RunLog) -> None:
    """Log `run` there too, unless its tags show that this has been done."""
    with connect() as client:
        if (its := _run(client, name, version)) and not run.tags.items() <= its.data.tags.items():
            OpenRun(client, RunPlace.of(its)).add(run)


def add_to_run(name: str, version: int, run: RunLog, replaces: tuple[str, ...] = ()) -> None:
    """MLflow deletes no metric, so those under a prefix in `replaces` become NaN if `run` lacks them."""
    with connect() as client:
        if its := _run(client, name, version):
            gone = its.data.metrics.keys() - {point.metric for point in run.points}
            blanks = [Point(metric, math.nan) for metric in gone if metric.startswith(replaces)]
            OpenRun(client, RunPlace.of(its)).add(replace(run, points=[*run.points, *blanks]))


def run_of(name: str, version: int) -> RunPlace | None:
    with connect() as client:
        return RunPlace.of(its) if (its := _run(client, name, version)) else None


def _run(client: MlflowClient, name: str, version: int) -> Any:
    """None if a user has deleted it. MLflow then refuses every write to it, but the version is still good."""
    if not (run_id := client.get_model_version(name, str(version)).run_id):
        return None
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if not is_missing(error):
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None
