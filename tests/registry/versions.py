"""Registering distinct versions without training each one."""

import shutil

from ctrflow.bundle.manifest import Manifest
from ctrflow.registry.client import connect, local_database
from ctrflow.registry.tracking import RunLog, register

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


def add_version(built, folder, number):
    create_registry()
    bundle = shutil.copytree(built.bundle, folder / f"bundle-{number}", dirs_exist_ok=True)
    manifest = Manifest.read(bundle)
    manifest.model_copy(update={"model": manifest.model.model_copy(update={"cross_rank": number})}).write(
        bundle
    )
    return register("ads", bundle, RunLog({"n": number}, {}, [], {}, {}), auc=0.7, logloss=0.5)
