"""What ctrflow takes from, and sets in, the process environment. Private."""

import atexit
import gc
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
    """The folder that holds all state."""
    return Path(os.environ.get("CTRFLOW_HOME") or DEFAULT_HOME).expanduser().resolve()


def make_private_folder(folder: Path) -> None:
    """Creates the folder if it is missing, and closes it to other accounts."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid == os.getuid():
        folder.chmod(0o700)


def keep_loopback_off_proxies() -> None:
    """Prefect's client would send even requests for 127.0.0.1 to a company's HTTP_PROXY."""
    proxies = urllib.request.getproxies_environment()
    if proxies and proxies.get("no") != "*" and "127.0.0.1" not in proxies.get("no", "").split(","):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))


def skip_full_collections() -> None:
    """For processes of our own, not a user's. Each full collection walks the millions of objects that torch,
    Prefect and MLflow import, which is seconds at the start and again at the exit. Young cycles still go.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def disable_telemetry() -> None:
    """Call before importing Prefect, MLflow or ONNX Runtime, which read these settings on import."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
