"""Connecting to MLflow, and turning its errors into ctrflow's.

Nothing here touches MLflow's global state, which may be the user's. Nothing here retries either: MLflow's
client retries its own HTTP calls, and a flow retries its work after a `TransientError`.
"""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from ctrflow.environment import disable_telemetry, home
from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.registry.address import (
    TRACKING,
    check_addresses,
    hide_secrets,
    local_database,
    registry_uri,
    sqlite_file,
    tracking_uri,
)
from ctrflow.registry.relocation import relocate

disable_telemetry()
from mlflow import MlflowClient  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

__all__ = ["MlflowClient", "MlflowException"]

MAX_TAG = 5000  # the characters that fit in the narrowest of MLflow's columns for a tag
PAGE = 1000  # the largest page size that all of MLflow's searches allow
# The libraries whose errors MLflow lets through.
_STORES = ("boto", "requests", "s3transfer", "sqlalchemy", "sqlite3", "urllib3")
_SQL = re.compile(r"\(raised as a result[^)]*\)|\[SQL:.*|\(Background on.*", re.DOTALL)  # SQLAlchemy's asides
# A wrong login or bucket does not pass with time. s3transfer and the SQL drivers tell of one only in words.
_REFUSAL = re.compile(
    r"AccessDenied|InvalidAccessKey|SignatureDoesNotMatch|NoSuchBucket|credentials|authentication"
)


@contextmanager
def connect() -> Iterator[MlflowClient]:
    """Yield a client of the store that the environment names. The block runs under `explaining_errors`."""
    check_addresses()
    logging.getLogger("mlflow.store").setLevel(logging.CRITICAL)  # MLflow logs the errors that it also raises
    # MLflow would print each run's address, with any password, into the output of --json.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    home().mkdir(parents=True, exist_ok=True)
    with explaining_errors():
        with FileLock(home() / ".mlflow.lock"):  # the first client creates the tables
            try:
                client = MlflowClient(tracking_uri(), registry_uri())
            except ImportError as error:
                raise InputError(f"The database in {TRACKING} needs a driver: {error}. Install it.") from None
            except ValueError:  # SQLAlchemy quotes the port, which is the password if the host is missing
                raise InputError(
                    f"{TRACKING} is no valid address. Its form is KIND://USER:PASSWORD@HOST:PORT/NAME."
                ) from None
            if database := local_database():
                relocate(database)
        yield client


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Turn the errors of MLflow and its stores into a `CtrflowError` or `TransientError` with no secret."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MlflowException) or type(error).__module__.startswith(_STORES)):
            raise
        # The cause is dropped, since Prefect would log its traceback, with any password in an address.
        message = " ".join(hide_secrets(_SQL.sub("", str(error))).split()).rstrip(".")
        # MLflow gives this fault the code of any internal error, so only its words tell it from an outage.
        if "out-of-date database schema" in message:
            address = shlex.quote(tracking_uri()) if sqlite_file() else f'"${TRACKING}"'
            raise CtrflowError(
                "Another release of MLflow made the registry's tables. If it was an earlier one, "
                f"back them up and run: mlflow db upgrade {address}"
            ) from None
        kind = TransientError if _is_transient(error) else CtrflowError
        raise kind(f"MLflow failed: {message}.") from None


def create_tables() -> None:
    """Prepare the store for MLflow's own server: create its tables, or follow a home that has moved."""
    check_addresses()
    if not tracking_uri().startswith("http"):
        with connect() as client:
            client.search_registered_models(max_results=1)


def all_pages(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    """Yield every result of one of the client's `search_*` methods.

    Pages are offsets, so order the search by something that does not change meanwhile.
    """
    token = None
    while token != "":
        page = search(*arguments, max_results=PAGE, page_token=token, **options)
        yield from page
        token = page.token or ""


def _is_transient(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        return bool(error.get_http_status_code() >= 500 or error.error_code == "REQUEST_LIMIT_EXCEEDED")
    return not _REFUSAL.search(str(error))


def is_missing(error: MlflowException) -> bool:
    """Whether MLflow's error means that the model, version or run does not exist."""
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def unless_it_exists(create: Callable[[], object]) -> None:
    """Call `create`, and ignore MLflow's error that the thing to be created exists already."""
    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
