"""Loads an MLflow model of ctrflow, also where ctrflow is not installed.

Each registered model carries a copy of this file as `code/ctrflow_loader.py`, beside `code/ctrflow.zip`. The
source is one archive because MLflow uploads file by file, and because MLflow puts `code` first on Python's
path, where a folder named ctrflow would hide the installed package from the rest of the user's program.
"""

import atexit
import importlib
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any


def _load_pyfunc(data_path: str) -> Any:
    """MLflow calls this function by its name, with the model's `data/bundle` folder."""
    if importlib.util.find_spec("ctrflow") is None:
        folder = tempfile.mkdtemp(prefix="ctrflow-")  # Numba's cache needs the source in real files
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        shutil.unpack_archive(Path(data_path).parents[1] / "code" / "ctrflow.zip", folder)
        sys.path.append(folder)
    return importlib.import_module("ctrflow.registry.pyfunc")._load_pyfunc(data_path)
