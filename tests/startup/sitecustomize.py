"""Python runs this at the start of each process that the tests start, and of each that those start.

Prefect's, MLflow's and Dask's programs spend a quarter of their start on collecting garbage among their
imports. Our own commands keep the settings that users get.
"""

import atexit
import gc
import re
import sys

if re.search(r"(-m |bin/|uvicorn .*)(prefect|mlflow|dask)", " ".join(sys.orig_argv)):
    gc.set_threshold(50_000, 20, 1000)
    atexit.register(gc.freeze)
