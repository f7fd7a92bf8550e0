"""Logging a run, and registering its bundle as a version."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ctrflow.bundle.manifest import DENSE_WEIGHTS, bundle_digest, verify
from ctrflow.environment import home
from ctrflow.registry.client import MlflowClient, MlflowException, connect, local_database, unless_it_exists
from ctrflow.registry.pyfunc import save_pyfunc
from ctrflow.registry.versions import AUC, DIGEST, FORMAT, LOGLOSS, REASON, WEIGHTS, RegisteredModel


class Point(NamedTuple):
    metric: str
    value: float
    step: int = 0


@dataclass(frozen=True)
class RunLog:
    params: Mapping[str, object]
    tags: Mapping[str, str]
    points: Sequence[Point]
    documents: Mapping[str, str]  # file name -> text
    plots: Mapping[str, Path]  # artifact folder -> local folder


def register(name: str, bundle: Path, run: RunLog, auc: float, logloss: float) -> int:
    """The version that holds this bundle. It is created last, so a crash leaves no half-uploaded version."""
    digest = bundle_digest(bundle)
    with connect() as client:
        model = RegisteredModel(client, name)
        unless_it_exists(lambda: client.create_registered_model(name, tags={FORMAT: "1"}))
        if (known := model.find(digest)) is not None:
            return known
        tags = {DIGEST: digest, WEIGHTS: verify(bundle).sha256[DENSE_WEIGHTS], AUC: auc, LOGLOSS: logloss}
        created = client.create_run(_experiment(client, name), tags=dict(run.tags)).info
        status = "FAILED"
        try:
            _log(client, created.run_id, run)
            with tempfile.TemporaryDirectory(dir=home(), prefix=".upload-") as scratch:
                saved = save_pyfunc(bundle, Path(scratch), created.run_id)
                client.log_artifacts(created.run_id, str(saved), "model")
            with model.lock():  # only now, so that a rollback never waits for an upload
                if (known := model.find(digest)) is not None:
                    client.delete_run(created.run_id)
                    return known
                source = f"{created.artifact_uri}/model"
                version = client.create_model_version(name, source, created.run_id, tags)
            status = "FINISHED"
        finally:
            with suppress(MlflowException):
                client.set_terminated(created.run_id, status)
        return int(version.version)


def log_stopped_run(name: str, run: RunLog, reason: str) -> None:
    """So that the profile of data which was refused can be looked at."""
    with connect() as client:
        run_id = client.create_run(
            _experiment(client, name), tags={**run.tags, REASON: reason[:5000]}
        ).info.run_id
        _log(client, run_id, run)
        client.set_terminated(run_id, "FAILED")


def _log(client: MlflowClient, run_id: str, run: RunLog) -> None:
    from mlflow.entities import Metric, Param
    from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        metrics=[Metric(point.metric, point.value, now, point.step) for point in run.points],
        params=[Param(key, str(value)[:MAX_PARAM_VAL_LENGTH]) for key, value in run.params.items()],
    )
    for file, text in run.documents.items():
        client.log_text(run_id, text, file)
    for name, folder in run.plots.items():
        client.log_artifacts(run_id, str(folder), name)


def _experiment(client: MlflowClient, name: str) -> str:
    location = (home() / "artifacts" / name).as_uri() if local_database() else None
    unless_it_exists(lambda: client.create_experiment(name, location))
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    return str(experiment.experiment_id)
