"""Time `ctrflow status`, and `ctrflow predict` on 100 rows, from the start of the process to its end.

    python benchmarks/command_startup.py FOLDER [--repeats 9] [--beside CHECKOUT]

A first call trains a model on 20,000 Criteo-shaped rows, and registers it in a home in FOLDER. The floor is
Python importing only the libraries that the command cannot do without. With `--beside`, another checkout of
ctrflow runs the same commands, in turns with this one. A first round is not counted, since it fills the
caches of Python's bytecode and of compiled functions.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from criteo_rows import CATEGORICAL, DENSE, random_rows, write_rows
from pyarrow import csv

TRAINED_ROWS, SCORED_ROWS = 20_000, 100
STATUS_FLOOR = "import sqlite3, pydantic.main"
PREDICT_FLOOR = f"{STATUS_FLOOR}, numba, onnx, onnxruntime, pyarrow.compute, pyarrow.csv"


def python(folder: Path, checkout: Path, *arguments: str) -> str:
    """Runs Python in `folder` with the ctrflow of `checkout`, and returns what it prints."""
    # Bytecode is cached as after an installation, but outside the checkouts, which may be read-only.
    variables = os.environ | {
        "PYTHONPATH": str(checkout),
        "CTRFLOW_HOME": str(folder / "home"),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=variables, text=True)


def prepare(folder: Path, checkout: Path) -> str:
    """Writes the rows and registers the model `ads`, once. Returns the folder of its bundle."""
    if not (result := folder / "result.json").exists():
        write_rows(folder / "logs", TRAINED_ROWS, TRAINED_ROWS)
        csv.write_csv(random_rows(np.random.default_rng(1), SCORED_ROWS), folder / "rows.csv")
        config = {
            "name": "ads",
            "data": {"path": "logs", "label": "label", "time": "time"},
            "features": {"dense": DENSE, "categorical": CATEGORICAL},
        }
        (folder / "ads.yaml").write_text(yaml.safe_dump(config))
        result.write_text(python(folder, checkout, "-m", "ctrflow", "run", "ads.yaml", "--json"))
    return str(json.loads(result.read_text())["bundle"])


def seconds(folder: Path, checkout: Path, *arguments: str) -> float:
    started = time.perf_counter()
    python(folder, checkout, *arguments)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    options = parser.parse_args()
    folder, here = options.folder.absolute(), Path(__file__).resolve().parents[1]
    commands = {
        "status": (["status", "ads"], STATUS_FLOOR),
        "predict by name": (["predict", "ads", "rows.csv"], PREDICT_FLOOR),
        "predict by folder": (["predict", prepare(folder, here), "rows.csv"], PREDICT_FLOOR),
    }
    for name, (words, floor) in commands.items():
        systems = {"ctrflow": (here, "-m", "ctrflow", *words), "floor": (here, "-c", floor)}
        systems |= {"beside": (options.beside.absolute(), "-m", "ctrflow", *words)} if options.beside else {}
        rounds = [[seconds(folder, *one) for one in systems.values()] for _ in range(1 + options.repeats)]
        medians = (round(statistics.median(times), 2) for times in zip(*rounds[1:], strict=True))
        print(json.dumps({"command": name, **dict(zip(systems, medians, strict=True))}), flush=True)


if __name__ == "__main__":
    main()
