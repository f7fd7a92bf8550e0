import os

import pytest

import ctrflow
from tests.processes import serving
from tests.serving.traffic import ROWS

NOT_FOR_SERVING = ["torch", "prefect", "mlflow", "nvtabular", "polars", "triton"]


@pytest.fixture(scope="session")
def server(built, tmp_path_factory):
    """A server of a bundle's folder, none of whose processes can import the training stack."""
    hidden = tmp_path_factory.mktemp("hidden")
    for name in NOT_FOR_SERVING:
        (hidden / f"{name}.py").write_text("raise ImportError")
    with serving(built.bundle, env=os.environ | {"PYTHONPATH": str(hidden)}) as running:
        yield running


@pytest.fixture(scope="session")
def model(built):
    return ctrflow.load(built.bundle)


@pytest.fixture(scope="session")
def expected(model):
    return model.predict(ROWS)
