"""What the processes of `forks` have imported and set up already."""

import gc
import importlib
import io
import os
import tempfile

from ctrflow.environment import disable_telemetry, skip_full_collections

skip_full_collections()
disable_telemetry()
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # as the command line sets it
os.environ.pop("PREFECT_API_URL", None)  # of the test that happened to come first
os.environ["PREFECT_HOME"] = (_prefect_home := tempfile.TemporaryDirectory()).name
for name in (
    "ctrflow.flows.pipeline",
    "ctrflow.flows.upkeep",
    "ctrflow.features.engines.polars",
    "matplotlib.pyplot",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "tests.forks",
    "tests.training.workers",
):
    importlib.import_module(name)

torch = importlib.import_module("torch")
torch.set_num_threads(1)  # a pool of threads would not survive a fork

# Each of these libraries sets itself up at its first use, and starts no thread for it.
layer, opset = torch.nn.Linear(2, 1).eval(), importlib.import_module("ctrflow.export.onnx_graph").OPSET
torch.onnx.export(layer, (torch.zeros(3, 2),), opset_version=opset, dynamo=True, verbose=False)
importlib.import_module("numba").njit(lambda: 0)()
importlib.import_module("sqlalchemy.orm").configure_mappers()
importlib.import_module("mlflow.utils.requirements_utils").warn_dependency_requirement_mismatches(["mlflow"])
figure = importlib.import_module("matplotlib.figure").Figure()
figure.subplots().plot([0, 1])
figure.savefig(io.BytesIO(), format="png")
gc.freeze()
