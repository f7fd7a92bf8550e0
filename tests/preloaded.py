"""The start of the process that `tests.forks` forks from: it imports the slow libraries, and warms them up.

Nothing is patched here, so a fork runs the same code as a new process.
"""

import gc
import importlib
import io
import os
import tempfile

from ctrflow.environment import disable_telemetry, skip_full_collections

skip_full_collections()
disable_telemetry()
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"  # as the command line sets it
os.environ["PREFECT_HOME"] = (_prefect_home := tempfile.TemporaryDirectory()).name
for name in (
    "ctrflow.flows.pipeline",
    "ctrflow.flows.upkeep",
    "ctrflow.features.engines.polars",
    "matplotlib.pyplot",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "prefect.server.api.server",
    "tests.forks",
    "tests.training.workers",
):
    importlib.import_module(name)

torch = importlib.import_module("torch")
torch.set_num_threads(1)  # a pool of threads would not survive a fork

# Each of these libraries sets itself up at its first use, and starts no thread for it.
torch.onnx.export(torch.nn.Linear(2, 1).eval(), (torch.zeros(3, 2),), dynamo=True, verbose=False)
importlib.import_module("numba").njit(lambda: 0)()
importlib.import_module("sqlalchemy.orm").configure_mappers()
figure = importlib.import_module("matplotlib.figure").Figure()
figure.subplots().plot([0, 1])
figure.savefig(io.BytesIO(), format="png")
gc.freeze()
