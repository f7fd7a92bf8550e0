"""Adding to the run of a version that is already registered."""

from ctrflow.registry.client import connect
from ctrflow.registry.tracking import RunLog, _log


def amend_run(name: str, version: int, run: RunLog) -> None:
    """Log `run` there too, unless its tags show that this has been done."""
    with connect() as client:
        run_id = client.get_model_version(name, str(version)).run_id
        if run_id and not run.tags.items() <= client.get_run(run_id).data.tags.items():
            add_to_run(name, version, run)


def add_to_run(name: str, version: int, run: RunLog) -> None:
    with connect() as client:
        if run_id := client.get_model_version(name, str(version)).run_id:
            _log(client, run_id, run)
            for key, value in run.tags.items():  # last, so that a failure is made good by the next run
                client.set_tag(run_id, key, value)
