"""What ctrflow takes from, and sets in, the process environment. Private."""

import os
from pathlib import Path

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def home() -> Path:
    """The folder that holds all state."""
    return Path(os.environ.get("CTRFLOW_HOME") or ".ctrflow").expanduser().resolve()


def disable_telemetry() -> None:
    """Call before importing Prefect, MLflow or ONNX Runtime, which read these settings on import."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
