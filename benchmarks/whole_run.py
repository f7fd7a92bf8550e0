"""A default run from raw logs to a judged model: each stage's time, busy cores, GPU share and floor.

    python benchmarks/whole_run.py FOLDER [--rows 30000000] [--format tsv] [--live] [--beside CHECKOUT]

The rows are Criteo-shaped, and are split by a time that is in no order. The stages are those of `ctrflow run`
without Prefect and MLflow, in one new process with an empty CTRFLOW_HOME. The gate's champion is a renamed
copy of the challenger, so that it too must be scored. A small run first fills the caches of Triton and Numba.
With --beside, the same run is made by the code in another checkout, such as that of a release. A few kernels
are compiled for the tables' sizes, so only a repeated run finds all of them in the cache.

A stage's floor is the longer of the time for which it kept the GPU busy, and the time that this disk takes to
write as many bytes. For the split, Arrow's time to decode the files on all cores counts too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
from criteo_rows import CATEGORICAL, DENSE, random_rows

FILE_ROWS, WARM_UP_ROWS = 500_000, 4_000_000
COLUMNS = ["label", "time", *DENSE, *CATEGORICAL]
LIVE = {"counters": [{"by": by, "windows": ["1h", "1d", "all"]} for by in ("C10", "C24", ["C7", "C9"])]}


class Stage(NamedTuple):
    name: str
    start: float  # by the clock that nvidia-smi's samples are stamped with
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the main process so far
    written_bytes: int


def write_file(path: Path, seed: int) -> None:
    if not path.exists():
        rows, draft = random_rows(np.random.default_rng(seed), FILE_ROWS), path.with_name(f".{path.name}")
        if path.suffix == ".tsv":  # as Criteo writes them, but with a time
            arrow_csv.write_csv(
                rows,
                draft,
                arrow_csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none"),
            )
        else:
            pq.write_table(rows, draft)
        draft.rename(path)


def write_logs(folder: Path, rows: int, form: str) -> Path:
    """Returns a folder of files. Those of a smaller run are the first ones of a larger run."""
    (store := folder / "files").mkdir(parents=True, exist_ok=True)
    paths = [store / f"part-{number}.{form}" for number in range(rows // FILE_ROWS)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_file, paths, range(len(paths))))
    shutil.rmtree(logs := folder / f"{rows}-{form}", ignore_errors=True)
    logs.mkdir()
    if form == "parquet":
        for path in paths:
            os.link(path, logs / path.name)
        return logs
    with (logs / "train.tsv").open("wb") as out:  # Criteo's is one file
        for path in paths:
            out.write(path.read_bytes())
            path.unlink()
    return logs


def run(checkout: Path, logs: Path, options: argparse.Namespace, **train: Any) -> dict[str, Any]:
    """Runs the stages of a checkout in a new process, and returns what `whole_run_stages.py` reports."""
    layout = {"columns": COLUMNS, "separator": "\t"} if options.format == "tsv" else {}
    config = {
        "name": "whole-run",
        "data": {"path": str(logs), "label": "label", "time": "time", "split": [0.8, 0.1, 0.1], **layout},
        "features": {"dense": DENSE, "categorical": CATEGORICAL, "engine": "polars"}
        | ({"live": LIVE} if options.live else {}),
        "train": train,
    }
    shutil.rmtree(home := options.folder / "home", ignore_errors=True)
    os.sync()
    environment = os.environ | {"CTRFLOW_HOME": str(home)}
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, str(Path(__file__).with_name("whole_run_stages.py")), json.dumps(config)]
    with GpuSamples() as gpu:
        report: dict[str, Any] = json.loads(
            subprocess.check_output(command, env=environment).splitlines()[-1]
        )
    shutil.rmtree(home)
    return report | {"gpu": gpu}


class GpuSamples:
    """Samples the GPU's utilisation during a block, if there is a GPU."""

    def __enter__(self) -> "GpuSamples":
        self.card, self._samples = "no GPU", list[tuple[float, float]]()
        self._process = None
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--id=0", "--format=csv,noheader,nounits", "--query-gpu"]
            name, watts = subprocess.check_output([*query, "name,power.limit"], text=True).split(",")
            self.card = f"{name} at {float(watts):.0f} W"
            self._process = subprocess.Popen(
                [*query, "utilization.gpu", "-lms", "50"], stdout=subprocess.PIPE
            )
            lines = ((time.time(), float(line) / 100) for line in self._process.stdout or ())
            ThreadPoolExecutor(1).submit(lambda: [self._samples.append(sample) for sample in lines])
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.terminate()

    def busy_seconds(self, stage: Stage) -> float:
        shares = [share for at, share in self._samples if 0 <= at - stage.start <= stage.seconds]
        return stage.seconds * float(np.mean(shares or [0]))


def disk_bytes_per_second(folder: Path) -> float:
    block, paths = os.urandom(64 << 20), [folder / f".floor-{number}" for number in range(16)]

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.write(block)
            os.fsync(file.fileno())

    started = time.perf_counter()
    list(ThreadPoolExecutor().map(write, paths))
    seconds = time.perf_counter() - started
    for path in paths:
        path.unlink()
    return len(paths) * len(block) / seconds


def decoding_seconds(logs: Path) -> float:
    """Returns Arrow's time to decode the logs, without any check. Text is timed on its first gigabyte."""
    paths, started = sorted(logs.iterdir()), time.perf_counter()
    if paths[0].suffix == ".parquet":
        list(
            ThreadPoolExecutor(pa.cpu_count()).map(
                lambda p: len(pq.ParquetFile(p).read(use_threads=False)), paths
            )
        )
        return time.perf_counter() - started
    with paths[0].open("rb") as file:
        text = file.read(1 << 30) + file.readline()
    started, reading = time.perf_counter(), arrow_csv.ReadOptions(column_names=COLUMNS)
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(CATEGORICAL, pa.string()))
    arrow_csv.read_csv(pa.BufferReader(text), reading, arrow_csv.ParseOptions(delimiter="\t"), as_text)
    return (time.perf_counter() - started) * paths[0].stat().st_size / len(text)


def show(title: str, report: dict[str, Any], rows: int, disk: float, decoding: float) -> float:
    """Prints a run's table, and returns its seconds."""
    print(f"\n{title}: {rows:,} rows, {report['gpu'].card}, {len(os.sched_getaffinity(0))} cores")
    print(f"{'':<10}{'seconds':>9}{'cores':>7}{'GPU':>6}{'floor':>7}{'bytes/row':>11}{'peak MB':>9}")
    lines = []
    for stage in map(Stage._make, report["stages"]):
        busy = report["gpu"].busy_seconds(stage)
        floor = max(busy, stage.written_bytes / disk, decoding * (stage.name == "split"))
        lines.append(
            (stage.name, stage.seconds, stage.cpu_seconds, busy, floor, stage.written_bytes, stage.peak_bytes)
        )
    _, *summed, peaks = zip(*lines, strict=True)
    lines.append(("all", *map(sum, summed), max(peaks)))
    for name, seconds, cpu, busy, floor, size, peak in lines:
        shares = f"{cpu / seconds:>7.1f}{busy / seconds:>6.0%}"
        print(f"{name:<10}{seconds:>9.1f}{shares}{floor:>7.1f}{size / rows:>11.0f}{peak / 1e6:>9.0f}")
    print(
        "Test AUC {auc:.4f} after {epochs:.2f} epochs. The gate's verdict: {verdict}".format(**report),
        flush=True,
    )
    return lines[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", type=lambda path: Path(path).resolve(), help="needs 0.5 GB for a million rows"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000_000])
    parser.add_argument("--format", choices=["parquet", "tsv"], default="parquet")
    parser.add_argument("--live", action="store_true", help="with three counters of three windows each")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--is-warm", action="store_true", help="leave out the small first run")
    parser.add_argument("--repeats", type=int, default=2, help="of this checkout's run. The last one counts")
    options = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], *([options.beside.resolve()] if options.beside else [])]
    for checkout in () if options.is_warm else checkouts:
        run(
            checkout,
            write_logs(options.folder, min(WARM_UP_ROWS, *options.rows), options.format),
            options,
            max_steps=30,
        )
    for rows in options.rows:
        logs = write_logs(options.folder, rows, options.format)
        floors = disk_bytes_per_second(options.folder), decoding_seconds(logs)
        for _ in range(options.repeats):
            ours = show("This checkout", run(checkouts[0], logs, options), rows, *floors)
        for checkout in checkouts[1:]:
            other = show("The other checkout", run(checkout, logs, options), rows, *floors)
            print(f"\nThis checkout is {other / ours:.2f} times as fast.")


if __name__ == "__main__":
    main()
