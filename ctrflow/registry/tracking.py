"""Logging a run, and registering its bundle as a version."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ctrflow.bundle.format.copies import copy_folder
from ctrflow.bundle.format.manifest import Manifest, bundle_digest, verify
from ctrflow.data.sources.urls import without_secrets
from ctrflow.environment import home
from ctrflow.features.live.features import LiveFeatures
from ctrflow.registry.artifacts import artifact_store
from ctrflow.registry.client import (
    MAX_TAG,
    MlflowClient,
    MlflowException,
    connect,
)
from ctrflow.registry.entries import (
    AUC,
    BUNDLE,
    DIGEST,
    HANDOVER,
    HANDOVER_DIGEST,
    LIVE,
    LOGLOSS,
    MODEL,
    OUTCOME,
    PARENT_WEIGHTS,
    TRAINED_THROUGH,
    WEIGHTS,
    LiveTag,
)
from ctrflow.registry.experiments import OPERATIONS, open_experiment
from ctrflow.registry.pyfunc import save_pyfunc
from ctrflow.registry.relocation import local_path
from ctrflow.registry.versions import RegisteredModel
from ctrflow.stages import digest as digest_of
from ctrflow.stages import file_digest, link

MAX_PARAM = 6000  # the characters that MLflow stores of a parameter's value


class Point(NamedTuple):
    """One value of a metric. The steps of a metric make a curve in MLflow."""

    metric: str
    value: float
    step: int = 0


@dataclass(frozen=True)
class RunLog:
    """What is to be written to an MLflow run. Tags are cut to the length that MLflow stores."""

    params: Mapping[str, object]
    tags: Mapping[str, str]
    points: Sequence[Point]
    documents: Mapping[str, str]  # file name -> text
    plots: Mapping[str, Path]  # artifact folder -> local folder

    def __post_init__(self) -> None:
        object.__setattr__(self, "tags", {key: value[:MAX_TAG] for key, value in self.tags.items()})


def register(
    name: str,
    bundle: Path,
    run: RunLog,
    auc: float,
    logloss: float,
    handover: Path,
    parent: Path | None = None,
) -> int:
    """Register a bundle as a version of the model `name`, and return the version's number.

    A bundle that is registered already keeps its version. A new version is created only after its files are
    uploaded, so a crash leaves no incomplete one. Cleaning spares the version until the gate has judged it.

    Args:
        name: The registered model, which is created if it is missing.
        bundle: The bundle's folder.
        run: The parameters, metrics and reports of the version's MLflow run.
        auc: The bundle's AUC on its test rows.
        logloss: The bundle's log loss on its test rows.
        handover: The folder from which a retrain continues this version.
        parent: The folder of the bundle that this one was retrained from, if any.
    """
    digest = bundle_digest(bundle)
    with connect() as client:
        (model := RegisteredModel(client, name)).create()
        if (known := model.find(digest)) is not None:
            with model.lock():
                if model.find(digest) == known:  # cleaning may have just deleted the version
                    model.await_verdict(known)
                    return known
        tags = {DIGEST: digest, WEIGHTS: verify(bundle).scores_digest, AUC: auc, LOGLOSS: logloss}
        tags |= {PARENT_WEIGHTS: Manifest.read(parent).scores_digest} if parent else {}
        if (through := Manifest.read(bundle).data.trained_through) is not None:
            tags[TRAINED_THROUGH] = str(through)
        if live := LiveFeatures.of(bundle):
            newest = live.limits.newest / 1000
            tags[LIVE] = LiveTag(newest=newest, store=Manifest.read(bundle).store).model_dump_json()
        created = client.create_run(open_experiment(client, name).experiment_id, tags=dict(run.tags)).info
        status = "FAILED"
        try:
            _log(client, created.run_id, run)
            with tempfile.TemporaryDirectory(dir=home(), prefix=".upload-") as scratch:
                saved = save_pyfunc(bundle, Path(scratch), created.run_id)
                client.log_artifacts(created.run_id, str(saved), MODEL)
            _store_files(client, created, bundle, handover)
            tags[HANDOVER_DIGEST] = digest_of([digest, *sorted(map(file_digest, handover.glob("*.json")))])
            with model.lock():  # taken only now, so that a rollback never waits for an upload
                if (known := model.find(digest)) is not None:
                    client.set_terminated(created.run_id, "KILLED")  # so that cleaning deletes the files
                    client.delete_run(created.run_id)
                    model.await_verdict(known)
                    return known
                source = f"{created.artifact_uri}/{MODEL}"
                version = client.create_model_version(name, source, created.run_id, tags)
                model.await_verdict(int(version.version))
                with suppress(MlflowException):
                    client.update_run(created.run_id, name=f"version {version.version}")
            status = "FINISHED"
        finally:
            with suppress(MlflowException):
                client.set_terminated(created.run_id, status)
        return int(version.version)


def _store_files(client: MlflowClient, run: Any, bundle: Path, handover: Path) -> None:
    """Put a bundle and its handover among the artifacts of a run, given as MLflow's `RunInfo`.

    In the home, the handover is linked, since only ctrflow opens it. The bundle is always copied: users are
    shown the stage's folder, and a change there must not reach the version. `onnx.load` also refuses links.
    """
    if (folder := local_path(run.artifact_uri)) and folder.is_relative_to(home()):
        copy_folder(bundle, folder / BUNDLE)
        shutil.copytree(handover, folder / HANDOVER, copy_function=link)
    else:
        client.log_artifacts(run.run_id, str(bundle), BUNDLE)
        client.log_artifacts(run.run_id, str(handover), HANDOVER)


class RunIds(NamedTuple):
    """The ids of an MLflow run and of its experiment, from which a link to the run is made."""

    experiment: str
    run: str

    @classmethod
    def of(cls, run: Any) -> "RunIds":
        """Take the ids from MLflow's record of a run."""
        return cls(run.info.experiment_id, run.info.run_id)


@dataclass(frozen=True)
class OpenRun:
    """An MLflow run to which more can be logged."""

    client: MlflowClient
    place: RunIds

    def add(self, run: RunLog) -> None:
        """Log `run`. The tags go last, so that `amend_run` repeats a write that failed halfway."""
        _log(self.client, self.place.run, run)
        for key, value in run.tags.items():
            self.client.set_tag(self.place.run, key, value)


def operations_experiment(name: str) -> str:
    """The name of the experiment for a model's runs that make no version. No model can have this name."""
    return f"{name}{OPERATIONS}"


@contextmanager
def open_run(
    experiment: str, title: str, tags: Mapping[str, str], status: str = "FINISHED"
) -> Iterator[OpenRun]:
    """Start an MLflow run that has no version. The run ends with `status`, or fails if the block raises.

    Its name is `title`, followed by its outcome if `tags` have one, since MLflow lists no tags by default.
    """
    with connect() as client:
        name = f"{title}: {tags[OUTCOME]}" if OUTCOME in tags else title
        experiment_id = open_experiment(client, experiment).experiment_id
        info = client.create_run(experiment_id, tags=dict(tags), run_name=name).info
        end = "FAILED"
        try:
            yield OpenRun(client, RunIds(info.experiment_id, info.run_id))
            end = status
        finally:
            with suppress(MlflowException):
                client.set_terminated(info.run_id, end)


def log_run(experiment: str, title: str, run: RunLog, status: str = "FINISHED") -> RunIds:
    """Log a whole MLflow run that has no version, and end it with `status`."""
    with open_run(experiment, title, run.tags, status) as opened:
        _log(opened.client, opened.place.run, run)
        return opened.place


def _log(client: MlflowClient, run_id: str, run: RunLog) -> None:
    from mlflow.entities import Metric, Param

    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        metrics=[Metric(point.metric, point.value, now, point.step) for point in run.points],
        params=[Param(key, without_secrets(str(value))[:MAX_PARAM]) for key, value in run.params.items()],
    )
    store = artifact_store(client, client.get_run(run_id).info.artifact_uri)
    with tempfile.TemporaryDirectory() as scratch:
        for file, text in run.documents.items():
            (path := Path(scratch, file)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        store.log_artifacts(scratch)
    for name, folder in run.plots.items():
        store.log_artifacts(str(folder), name)
