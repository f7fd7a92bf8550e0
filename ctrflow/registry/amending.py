"""Adding to the run of a version that is already registered."""

from typing import Any

from ctrflow.registry.client import MlflowClient, MlflowException, connect, is_missing
from ctrflow.registry.tracking import OpenRun, RunLog, RunPlace


def amend_run(name: str, version: int, run: RunLog) -> None:
    """Log `run` there too, unless its tags show that this has been done."""
    with connect() as client:
        if (its := _run(client, name, version)) and not run.tags.items() <= its.data.tags.items():
            OpenRun(client, RunPlace.of(its)).add(run)


def add_to_run(name: str, version: int, run: RunLog) -> None:
    with connect() as client:
        if its := _run(client, name, version):
            OpenRun(client, RunPlace.of(its)).add(run)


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
