"""The connection to MLflow. Nothing here touches MLflow's global state, which may be the user's."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from ctrflow.data.locations import without_secrets
from ctrflow.environment import disable_telemetry, home
from ctrflow.errors import CtrflowError, TransientError

disable_telemetry()
from mlflow import MlflowClient  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

__all__ = ["MlflowClient", "MlflowException"]

MAX_TAG = 5000  # characters, in the narrowest of MLflow's columns for a tag
PAGE = 1000  # the most that every search allows
_STORES = ("boto", "requests", "s3transfer", "sqlalchemy", "urllib3")  # whose errors MLflow lets through
_SQL = re.compile(r"\(raised as a result[^)]*\)|\[SQL:.*|\(Background on.*", re.DOTALL)  # SQLAlchemy's asides
_REFUSAL = re.compile(
    r"AccessDenied|InvalidAccessKey|SignatureDoesNotMatch|NoSuchBucket|credentials|authentication"
)


def local_database() -> Path | None:
    """None when the user has named a store of their own."""
    return None if os.environ.get("MLFLOW_TRACKING_URI") else home() / "mlflow.db"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_database()}"


@contextmanager
def connect() -> Iterator[MlflowClient]:
    logging.getLogger("mlflow.store").setLevel(logging.CRITICAL)  # it logs what it also raises
    # It would print each run's address into our JSON, with any password.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    home().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home() / ".mlflow.lock"):  # the first client creates the tables
            client = MlflowClient(tracking_uri(), os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())
        yield client
    except Exception as error:
        if not (isinstance(error, MlflowException) or type(error).__module__.startswith(_STORES)):
            raise
        # Without its cause, whose traceback Prefect would log with any password in an address.
        message = " ".join(without_secrets(_SQL.sub("", str(error))).split()).rstrip(".")
        if "out-of-date database schema" in message:  # an internal error to MLflow, but it will not pass
            raise CtrflowError(
                "Another release of MLflow made the registry's tables. If it was an earlier one, "
                f"back them up and run: mlflow db upgrade {shlex.quote(without_secrets(tracking_uri()))}"
            ) from None
        raise (TransientError if _may_pass(error) else CtrflowError)(f"MLflow failed: {message}.") from None


def create_tables() -> None:
    if not tracking_uri().startswith(("http", "databricks")):
        with connect() as client:
            client.search_registered_models(max_results=1)


def every(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    """All pages of one of the client's searches. They are offsets, so order by what does not change."""
    token = None
    while token != "":
        page = search(*arguments, max_results=PAGE, page_token=token, **options)
        yield from page
        token = page.token or ""


def _may_pass(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        return bool(error.get_http_status_code() >= 500 or error.error_code == "REQUEST_LIMIT_EXCEEDED")
    return not _REFUSAL.search(str(error))


def is_missing(error: MlflowException) -> bool:
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def unless_it_exists(create: Callable[[], object]) -> None:
    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
