"""What the forks of `project` have imported and set up already."""

import gc
import importlib
import os

from ctrflow.environment import disable_telemetry, skip_full_collections

skip_full_collections()
disable_telemetry()
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # as the command line sets it
for name in (
    "ctrflow.flows.pipeline",
    "ctrflow.flows.upkeep",
    "ctrflow.features.engines.polars",
    "matplotlib.pyplot",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "tests.flows.project",
):
    importlib.import_module(name)

torch = importlib.import_module("torch")
torch.set_num_threads(1)  # a pool of threads would not survive a fork
torch.onnx.export(torch.nn.Linear(2, 1).eval(), (torch.zeros(3, 2),), dynamo=True, verbose=False)
gc.freeze()
