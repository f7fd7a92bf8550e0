"""The addresses of this home's dashboards, and the secret that they ask for. This module is private.

`ctrflow up` writes both into the home, where the commands that run beside it find them.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar
from urllib.parse import quote, urlsplit
from uuid import UUID

from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.records import StoredRecord

PREFECT_PORT, MLFLOW_PORT = 4200, 5000
SECRET_FILE = "secret"


class Dashboards(StoredRecord):
    """Where `ctrflow up` serves Prefect and MLflow. The file outlasts the command, so links stay right."""

    FILE: ClassVar[str] = "dashboards.json"

    prefect: str = f"http://127.0.0.1:{PREFECT_PORT}"
    mlflow: str = f"http://127.0.0.1:{MLFLOW_PORT}"
    api: str | None = None  # the API of the Prefect server that `ctrflow up` started, if it started one
    shares_database: bool = False  # whether that server's database lies outside this home
    folder: str | None = None  # the home that this record was written in

    @classmethod
    def find(cls) -> "Dashboards":
        """Read the addresses of this home's last `ctrflow up`. A new or copied home has the defaults."""
        noted = cls.read(home()) if (home() / cls.FILE).exists() else cls()
        return noted if noted.folder in (None, str(home())) else cls()


def prefect_page(dashboard: str, path: str) -> str:
    """The address of a page, such as `runs/flow-run/ID`, in the current interface of Prefect's dashboard."""
    root = dashboard.rstrip("/").removesuffix("/v2")
    is_cloud = (urlsplit(root).hostname or "").endswith(".prefect.cloud")  # which has only one interface
    return f"{root}/{path}" if is_cloud else f"{root}/v2/{path}"


def form_page(dashboard: str, deployment: UUID, parameters: Mapping[str, object] | None = None) -> str:
    """The address of the form that runs a deployment. It shows `parameters` in place of the deployment's."""
    page = prefect_page(dashboard, f"deployments/deployment/{deployment}/run")
    return f"{page}?parameters={quote(json.dumps(parameters), safe='')}" if parameters else page


def mlflow_ui_url(dashboards: Dashboards) -> str:
    """Where a browser finds MLflow: at the address that the environment names, or else at `ctrflow up`'s."""
    store = os.environ.get("MLFLOW_TRACKING_URI", "")
    url = os.environ.get("CTRFLOW_MLFLOW_UI_URL") or (store if store.startswith("http") else None)
    return (url or dashboards.mlflow).rstrip("/")


def api_of_up() -> str | None:
    """The API of the Prefect server that `ctrflow up` is running in this home, if it is running one."""
    return Dashboards.find().api if is_up() else None


def is_same_api(configured: str, up_api: str | None) -> bool:
    """Whether the API address in a user's Prefect settings is `up_api`, the address of `ctrflow up`'s API."""
    return configured.replace("//localhost:", "//127.0.0.1:").rstrip("/") == up_api


def read_secret() -> str:
    """The secret of the `ctrflow up` that is running in this home."""
    try:
        return (home() / SECRET_FILE).read_text()
    except OSError as error:
        raise InputError(
            f"`ctrflow up` runs in {home()}, but its secret cannot be read: {error.strerror}. "
            "Use the account that started it, or restart it."
        ) from None


def is_up() -> bool:
    """Whether `ctrflow up` runs in this home."""
    try:
        with (home() / ".up.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


@contextmanager
def marked_as_up(dashboards: Dashboards, secret: str) -> Iterator[None]:
    """Make `is_up` true during the block, and store the addresses, and the secret for this account only."""
    home().mkdir(parents=True, exist_ok=True)
    path = home() / SECRET_FILE
    with (home() / ".up.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path.unlink(missing_ok=True)  # a file that was copied here may have other permissions
        path.touch(mode=0o600, exist_ok=False)
        path.write_text(secret)
        dashboards.model_copy(update={"folder": str(home())}).write(home())
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def refuse_second_up() -> None:
    """Raise `InputError` if `ctrflow up` is already running in this home."""
    if is_up():
        raise InputError(
            f"`ctrflow up` already runs in {home()}, with its dashboard at {Dashboards.find().prefect}. "
            "Stop it, and give one `ctrflow up` all the configs."
        )
