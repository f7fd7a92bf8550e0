"""What the forks of `project` have imported already."""

import importlib
import os

from ctrflow.environment import disable_telemetry

disable_telemetry()
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # as the command line sets it
for name in (
    "ctrflow.flows.pipeline",
    "ctrflow.flows.upkeep",
    "ctrflow.features.engines.polars",
    "matplotlib.pyplot",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "onnxscript.function_libs.torch_lib.ops",
    "tests.flows.project",
    "torch._dynamo",
    "torch.onnx._internal.exporter._core",
):
    importlib.import_module(name)
