"""The connection to MLflow. Nothing here touches MLflow's global state, which may be the user's."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ctrflow.environment import disable_telemetry, home
from ctrflow.errors import CtrflowError

disable_telemetry()
from mlflow import MlflowClient  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

__all__ = ["MlflowClient", "MlflowException"]


def local_database() -> Path | None:
    """None when the user has named a store of their own."""
    return None if os.environ.get("MLFLOW_TRACKING_URI") else home() / "mlflow.db"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_database()}"


@contextmanager
def connect() -> Iterator[MlflowClient]:
    logging.getLogger("mlflow.store").setLevel(logging.WARNING)
    home().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home() / ".mlflow.lock"):  # the first client creates the tables
            client = MlflowClient(tracking_uri(), os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())
        yield client
    except MlflowException as error:
        raise CtrflowError(f"MLflow failed: {error.message}") from error


def is_missing(error: MlflowException) -> bool:
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def unless_it_exists(create: Callable[[], object]) -> None:
    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
