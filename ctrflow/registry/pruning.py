"""Deleting the versions that nothing needs, and the models' files of runs that have no version."""

import logging
import time
from pathlib import Path

from ctrflow.environment import home
from ctrflow.registry.address import sqlite_file
from ctrflow.registry.artifacts import HANDOVER, MODEL, artifact_store
from ctrflow.registry.client import connect, every
from ctrflow.registry.relocation import local_path
from ctrflow.registry.versions import open_model

log = logging.getLogger(__name__)

CLEANED = "ctrflow.cleaned"  # a tag of a run
UPLOAD_SECONDS = 86_400  # after which a run that has not ended is taken to be dead


def prune_versions(name: str, newest: int, seconds: float, is_trial: bool) -> list[int]:
    """It spares the `newest` versions, and those of the last `seconds`. A trial deletes nothing."""
    with open_model(name) as model:
        versions, needed = model.versions(), model.needed()
        unneeded = [
            version.version
            for version in versions[: max(len(versions) - newest, 0)]
            if version.version not in needed and time.time() - version.created.timestamp() > seconds
        ]
        return [number for number in unneeded if is_trial or model.delete(number)]


def prune_runs(name: str, project: Path) -> None:
    """Delete the model and the handover of each run that has no version. `project` is the config's folder.

    Metrics, plots and reports stay. This also finds what a killed upload or a killed cleaning left.
    """
    from mlflow.entities import ViewType

    with connect() as client:
        if not (experiment := client.get_experiment_by_name(name)):
            return
        # Deleted runs keep their files. Of two uploads of one bundle at once, the later is such a run.
        for run in every(client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL):
            info, is_over = run.info, run.info.status != "RUNNING"
            is_dead = time.time() - info.start_time / 1000 > UPLOAD_SECONDS
            if CLEANED in run.data.tags or "ctrflow.data_fingerprint" not in run.data.tags:
                continue
            # Under any name, since a user may have registered the model again.
            if not (is_over or is_dead) or client.search_model_versions(f"run_id = '{info.run_id}'"):
                continue
            if _may_be_shared(info.artifact_uri, project):
                log.warning("Warning: %s stays, since it is outside this project.", info.artifact_uri)
                continue
            store = artifact_store(client, info.artifact_uri)
            for path in {file.path for file in store.list_artifacts()} & {MODEL, HANDOVER}:
                store.delete_artifacts(path)
            if info.lifecycle_stage != "active":  # it takes no writes
                continue
            client.set_tag(info.run_id, CLEANED, "true")
            if not is_over:
                client.set_terminated(info.run_id, "KILLED")


def _may_be_shared(uri: str, project: Path) -> bool:
    """Whether another copy of an SQLite store may still need these local files.

    In a store that the user named, MLflow chose the folder, and a copy of the project keeps its address.
    """
    if not (database := sqlite_file()) or not (folder := local_path(uri)):
        return False
    return not any(folder.is_relative_to(root) for root in (home(), database.parent, project.resolve()))
