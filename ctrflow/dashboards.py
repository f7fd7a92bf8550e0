"""Where the dashboards of this home are. `ctrflow up` notes that for the commands beside it. Private."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.records import StoredRecord

PREFECT_PORT, MLFLOW_PORT = 4200, 5000


class Dashboards(StoredRecord):
    FILE: ClassVar[str] = "dashboards.json"

    prefect: str = f"http://127.0.0.1:{PREFECT_PORT}"
    mlflow: str = f"http://127.0.0.1:{MLFLOW_PORT}"
    api: str | None = None  # of the Prefect server that `ctrflow up` started, if it did

    @classmethod
    def find(cls) -> "Dashboards":
        """By the environment; else where `ctrflow up` had them last, or will have them by default."""
        noted = cls.read(home()) if (home() / cls.FILE).exists() else cls()
        api, store = os.environ.get("PREFECT_API_URL", ""), os.environ.get("MLFLOW_TRACKING_URI", "")
        prefect = os.environ.get("PREFECT_UI_URL") or api.rstrip("/").removesuffix("/api") or noted.prefect
        mlflow = os.environ.get("CTRFLOW_MLFLOW_UI_URL") or (
            store if store.startswith("http") else noted.mlflow
        )
        return cls(prefect=prefect.rstrip("/"), mlflow=mlflow.rstrip("/"))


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
def being_up(dashboards: Dashboards) -> Iterator[None]:
    home().mkdir(parents=True, exist_ok=True)
    dashboards.write(home())
    with (home() / ".up.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def refuse_a_second() -> None:
    if is_up():
        raise InputError(
            f"`ctrflow up` already runs in {home()}, with its dashboard at {Dashboards.find().prefect}. "
            "Stop it, and give one `ctrflow up` all the configs."
        )
