"""Registering distinct versions without training each one."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.registry.address import local_database
from ctrflow.registry.client import connect
from ctrflow.registry.tracking import RunLog, register
from tests.processes import free_port, is_listening, running, wait_for

# The registry stores a handover without reading it, so one file of an example serves every bundle.
HANDOVER = Path(__file__).parents[1] / "stored/handover-2/handover/handover.json"
_empty = []


def create_registry():
    """MLflow takes seconds to create its tables, so later tests get a copy of the first empty database."""
    if (database := local_database()) is None or database.exists():
        return
    if _empty:
        database.parent.mkdir(parents=True, exist_ok=True)
        database.write_bytes(_empty[0])
    else:
        with connect() as client:
            client.search_registered_models()
        _empty.append(database.read_bytes())


@contextmanager
def mlflow_server(folder, *flags, port=None, **variables):
    """Yield the address of a real tracking server that also serves the artifacts, and kill it afterwards.

    Its database and its files are in `folder`, where a later server finds them.
    """
    port, database = port or free_port(), folder / "server.db"
    if _empty and not database.exists():
        database.write_bytes(_empty[0])
    store = ["--backend-store-uri", f"sqlite:///{database}", "--artifacts-destination", folder / "store"]
    command = [sys.executable, "-m", "mlflow", "server", "--workers", 1, "--port", port, *store, *flags]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | variables
    with (
        (log := folder / "server.log").open("w") as file,
        running(command, env=environment, cwd=folder, stdout=file, stderr=subprocess.STDOUT) as server,
    ):
        wait_for(lambda: is_listening(port) or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"
        for child in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    wait_for(lambda: not is_listening(port))


def add_bundle(bundle, parent=None, **params):
    """Register a bundle folder as a version of the model `ads`, and return the version's number."""
    with tempfile.TemporaryDirectory() as handover:
        shutil.copy(HANDOVER, handover)
        return register("ads", bundle, RunLog(params, {}, [], {}, {}), 0.7, 0.5, Path(handover), parent)


def add_version(built, folder, number):
    """Register a copy of the built bundle that differs by `number`, so that each number is a version."""
    create_registry()
    bundle = shutil.copytree(built.bundle, folder / f"bundle-{number}", dirs_exist_ok=True)
    manifest = Manifest.read(bundle)
    manifest.model_copy(update={"model": manifest.model.model_copy(update={"cross_rank": number})}).write(
        bundle
    )
    return add_bundle(bundle, n=number)
