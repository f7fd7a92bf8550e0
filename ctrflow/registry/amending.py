"""Adding to the run of a version that is already registered."""

from ctrflow.registry.client import connect
from ctrflow.registry.tracking import OpenRun, RunLog, RunPlace


def amend_run(name: str, version: int, run: RunLog) -> None:
    """Log `run` there too, unless its tags show that this has been done."""
    with connect() as client:
        run_id = client.get_model_version(name, str(version)).run_id
        if run_id and not run.tags.items() <= client.get_run(run_id).data.tags.items():
            add_to_run(name, version, run)


def add_to_run(name: str, version: int, run: RunLog) -> None:
    if place := run_of(name, version):
        with connect() as client:
            OpenRun(client, place).add(run)


def run_of(name: str, version: int) -> RunPlace | None:
    with connect() as client:
        run_id = client.get_model_version(name, str(version)).run_id
        return RunPlace(client.get_run(run_id).info.experiment_id, run_id) if run_id else None
