"""Fit, transform and write Criteo-shaped rows with both engines and with stock NVTabular, on the same cores.

    python benchmarks/preprocessing.py FOLDER [--rows 1000000] [--repeats 3] [--systems polars stock]

Every system starts from the same raw Parquet, fits on the first 80% of the rows, and writes all of them.
Each runs in a process of its own, after a small run that leaves out the cost of imports.
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from criteo_rows import CATEGORICAL, DENSE, FILE_ROWS, write_rows

from ctrflow.config.schema import Config
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns
from ctrflow.features.stage import encode_data

CORES = len(os.sched_getaffinity(0))
PATCHES = "ctrflow.features.engines.nvtabular_patches"
Seconds = dict[str, float]


def config_for(files: Path, engine: str) -> Config:
    features = {"dense": {name: {"fill": 0} for name in DENSE}, "categorical": CATEGORICAL, "engine": engine}
    data = {"path": str(files), "label": "label", "split": [0.8, 0.1, 0.1]}
    return Config.model_validate({"name": "criteo", "data": data, "features": features})


def ours(engine: str, files: Path, scratch: Path) -> Seconds:
    """With checksums, checks of every cell, and a flush to disk, none of which the peers do."""
    os.environ["CTRFLOW_HOME"], config = str(scratch), config_for(files, engine)
    columns, started = feature_columns(config.features, config.data), time.perf_counter()
    split = split_data(Source.open(config.data, files), columns)
    checked = time.perf_counter()
    encode_data(split, config.features, columns)
    return {"total": time.perf_counter() - started, "engine": time.perf_counter() - checked}


def stock_nvtabular() -> Any:
    """Alone, it cannot be imported on later releases of Python 3.11. The cures leave its operators alone."""
    return importlib.import_module(PATCHES).nvt


def stock_workflow(scratch: Path) -> Any:
    nvt = stock_nvtabular()
    dense = DENSE >> nvt.ops.FillMissing(0) >> nvt.ops.LogOp() >> nvt.ops.Normalize()
    ids = CATEGORICAL >> nvt.ops.Categorify(freq_threshold=2, out_path=str(scratch), dtype="int32")
    return nvt.Workflow(dense + ids + ["label"])


def stock(processes: int, files: Path, scratch: Path) -> Seconds:
    from distributed import Client, LocalCluster

    nvt = stock_nvtabular()
    if processes > 1 and not _clients:  # started once, outside the clock
        cluster = LocalCluster(
            n_workers=processes, threads_per_worker=1, dashboard_address=None, memory_limit=0
        )
        _clients.append(Client(cluster))
        _clients[0].run(lambda: bool(importlib.import_module(PATCHES)))
    paths, started = sorted(map(str, files.glob("*.parquet"))), time.perf_counter()
    workflow, count = stock_workflow(scratch), round(0.8 * len(paths))
    workflow.fit(nvt.Dataset(paths[:count], cpu=True))
    workflow.transform(nvt.Dataset(paths, cpu=True)).to_parquet(str(scratch / "out"))
    return {"total": time.perf_counter() - started}


def floor(files: Path, scratch: Path) -> Seconds:
    """Decode the Parquet, with ids left as dictionaries, and write about as many bytes as the shards hold."""
    started = time.perf_counter()
    for path in files.glob("*.parquet"):
        rows = len(pq.ParquetFile(path, read_dictionary=CATEGORICAL).read(["label", *DENSE, *CATEGORICAL]))
        (scratch / path.name).write_bytes(bytes(rows * (1 + 4 * len(DENSE) + 2 * len(CATEGORICAL))))
    return {"total": time.perf_counter() - started}


_clients: list[Any] = []
SYSTEMS: dict[str, Callable[[Path, Path], Seconds]] = {
    "floor": floor,
    "polars": partial(ours, "polars"),
    "nvtabular": partial(ours, "nvtabular"),
    "stock": partial(stock, 1),
    "stock-dask": partial(stock, CORES),
}


def measure(system: str, folder: Path, rows: int, repeats: int) -> None:
    warnings.simplefilter("ignore")
    runs = []
    for count in (5000, *[rows] * repeats):
        scratch = Path(tempfile.mkdtemp(dir=folder))
        runs.append(SYSTEMS[system](folder / str(count), scratch))
        shutil.rmtree(scratch)
    print(json.dumps(sorted(runs[1:], key=lambda run: run["total"])[repeats // 2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the generated rows, which later runs reuse")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.resolve()
    if options.child:
        return measure(options.child, folder, options.rows, options.repeats)

    for count in (5000, options.rows):
        write_rows(folder / str(count), count, min(FILE_ROWS, count // 5))
    results = {}
    for system in options.systems:
        command = [sys.executable, *sys.argv, "--child", system]
        results[system] = json.loads(subprocess.check_output(command).splitlines()[-1])
    peer = min((result["total"] for name, result in results.items() if name.startswith("stock")), default=0)
    print(f"{options.rows:,} rows, {CORES} cores. Seconds, and how many times as fast as the best stock run.")
    for system, result in results.items():
        cells = (
            f"{step} {seconds:6.2f}" + f" ({peer / seconds:4.1f}x)" * bool(peer)
            for step, seconds in result.items()
        )
        print(f"{system:<24}{'   '.join(cells)}")


if __name__ == "__main__":
    main()
