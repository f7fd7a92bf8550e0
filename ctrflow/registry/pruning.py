"""Cleaning the registry: deleting versions that nothing needs, and the large files that they leave."""

import logging
import time
from pathlib import Path

from ctrflow.environment import home
from ctrflow.registry.address import sqlite_file
from ctrflow.registry.artifacts import artifact_store
from ctrflow.registry.client import all_pages, connect
from ctrflow.registry.entries import HANDOVER, MODEL
from ctrflow.registry.relocation import local_path
from ctrflow.registry.versions import RegisteredModel, open_model

log = logging.getLogger(__name__)

CLEANED = "ctrflow.cleaned"  # the tag of a run whose model and handover have been deleted
UPLOAD_SECONDS = 86_400  # a run that has not ended after this long is taken to be dead
VERDICT_SECONDS = 86_400  # so is a run that has not judged its version after this long


def prune_versions(name: str, newest: int, seconds: float, dry_run: bool) -> list[int]:
    """Delete the model's versions that nothing needs, and return their numbers.

    The `newest` versions stay, and so do those younger than `seconds`. With `dry_run`, nothing is deleted.
    """
    with open_model(name) as model:
        versions, needed = model.versions(), _needed(model)
        unneeded = [
            version.version
            for version in versions[: max(len(versions) - newest, 0)]
            if version.version not in needed and time.time() - version.created.timestamp() > seconds
        ]
        return [number for number in unneeded if dry_run or _delete_unless_needed(model, number)]


def _needed(model: RegisteredModel) -> set[int]:
    """The versions that have any alias, wait for a verdict or for approval, or that a rollback can reach."""
    return {
        *model.awaiting_verdict(since=time.time() - VERDICT_SECONDS),
        *model.approvable(),
        *map(int, model.read().aliases.values()),
        *model.all_champions(),
    }


def _delete_unless_needed(model: RegisteredModel, number: int) -> bool:
    """Check again under the lock, since the version may have been promoted meanwhile."""
    with model.lock() as writer:
        if number in _needed(model):
            return False
        writer.delete_version(number)
        return True


def prune_runs(name: str, project: Path) -> None:
    """Delete the model and the handover of each run that has no version. `project` is the config's folder.

    Metrics, plots and reports stay. This also finds what a killed upload or a killed cleaning left.
    """
    from mlflow.entities import ViewType

    with connect() as client:
        if not (experiment := client.get_experiment_by_name(name)):
            return
        # Deleted runs keep their files. `register` deletes its run if another registered the bundle first.
        for run in all_pages(client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL):
            info, is_over = run.info, run.info.status != "RUNNING"
            is_dead = time.time() - info.start_time / 1000 > UPLOAD_SECONDS
            if CLEANED in run.data.tags or "ctrflow.data_fingerprint" not in run.data.tags:
                continue
            # The search covers all models, since a user may have registered this run under another name.
            if not (is_over or is_dead) or client.search_model_versions(f"run_id = '{info.run_id}'"):
                continue
            if _may_be_shared(info.artifact_uri, project):
                log.warning("Warning: %s stays, since it is outside this project.", info.artifact_uri)
                continue
            store = artifact_store(client, info.artifact_uri)
            for path in {file.path for file in store.list_artifacts()} & {MODEL, HANDOVER}:
                store.delete_artifacts(path)
            if info.lifecycle_stage != "active":  # MLflow refuses writes to a deleted run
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
