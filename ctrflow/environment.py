"""What ctrflow reads from the process's environment, and what it sets there. This module is private."""

import atexit
import gc
import importlib.util
import os
import urllib.request
from pathlib import Path

DEFAULT_HOME = ".ctrflow"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def home() -> Path:
    """Returns the absolute path of CTRFLOW_HOME, the folder that holds all of ctrflow's state."""
    return Path(os.environ.get("CTRFLOW_HOME") or DEFAULT_HOME).expanduser().resolve()


def is_serving_install() -> bool:
    """Whether this install has only the server's requirements, as the serving image does."""
    return importlib.util.find_spec("prefect") is None


def make_private_folder(folder: Path) -> None:
    """Creates the folder if it is missing, and closes it to other accounts."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid == os.getuid():
        folder.chmod(0o700)


def keep_loopback_off_proxies() -> None:
    """Adds 127.0.0.1 to `no_proxy`. Prefect's client would otherwise send local requests to HTTP_PROXY."""
    proxies = urllib.request.getproxies_environment()
    if proxies and proxies.get("no") != "*" and "127.0.0.1" not in proxies.get("no", "").split(","):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))


def skip_full_collections() -> None:
    """Makes full garbage collections rare. Call it only in ctrflow's own processes, never in a user's.

    A full collection walks the millions of objects that torch, Prefect and MLflow import, which costs seconds
    at the start and again at the exit. Cycles among young objects are still collected.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def disable_telemetry() -> None:
    """Turns off the telemetry of Prefect, MLflow and ONNX Runtime, unless the user has set its variables.

    Call it before importing those libraries, which read the variables on import.
    """
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
