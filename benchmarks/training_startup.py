"""Time a small training job with the default settings, in a new process: with nothing compiled, then again.

python benchmarks/training_startup.py [--rows 100000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from training_cases import CASES, write_shards

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model


def train(shards: Path) -> None:
    started = time.perf_counter()
    report = TrainingReport.read(train_model(shards, ModelConfig(), TrainConfig()))
    print(
        f"{report.path}: first step after {report.startup_seconds:.1f} s, "
        f"{report.history[-1].step:,} steps done after {time.perf_counter() - started:.1f} s, "
        f"{report.rows_per_second:,.0f} rows/s, peak {report.peak_memory_bytes / 1e6:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--shards", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.shards:
        return train(options.shards)
    case = CASES["DeepFM"]
    workload = case.workload._replace(rows=tuple(min(size, options.rows) for size in case.workload.rows))
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(case._replace(workload=workload), options.rows, Path(scratch), "cpu")
        for cache in ("empty", "filled"):
            print(f"Triton's cache is {cache}. ", end="", flush=True)
            places = {"TRITON_CACHE_DIR": f"{scratch}/triton", "CTRFLOW_HOME": f"{scratch}/{cache}"}
            subprocess.run(
                [sys.executable, __file__, "--shards", scratch], env=os.environ | places, check=True
            )


if __name__ == "__main__":
    main()
