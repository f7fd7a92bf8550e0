import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from ctrflow.environment import disable_telemetry

# Triton reads this when a kernel is defined. With a GPU, the same tests run compiled.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tests never touch a developer's own servers.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
    os.environ.pop(name, None)
disable_telemetry()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
