"""Train one model in more and more processes, and give the peak memory of the largest.

    python benchmarks/sharded_memory.py FOLDER [--processes N ...] [--json FILE]

It is the GPU's memory if there is one, which the processes share unless there are enough.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from timing import DEVICE
from training_cases import CASES, write_shards

from ctrflow.config.train import TrainConfig
from ctrflow.training.planner.hardware import find_hardware
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import plan_training, train_model

MOST_ROWS, BATCH, STEPS = 1_000_000, 1024, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--processes", metavar="N", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--json", type=Path, help="write the results here")
    options, case, results = parser.parse_args(), CASES["DCNv2"], {}
    options.folder.mkdir(parents=True, exist_ok=True)
    case = case._replace(
        workload=case.workload._replace(rows=[min(n, MOST_ROWS) for n in case.workload.rows])
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        write_shards(case, BATCH * STEPS, shards := Path(scratch), DEVICE)
        for count in options.processes:
            config = TrainConfig(batch_size=BATCH, epochs=1, placement="sharded", processes=count)
            with tempfile.TemporaryDirectory(dir=options.folder) as home:
                os.environ["CTRFLOW_HOME"] = home
                plan = plan_training(shards, case.model, config, find_hardware(config))
                report = TrainingReport.read(train_model(shards, case.model, config))
            results[count] = {
                "device": report.path.device,
                "table_gb": round(max(own.table_bytes for own in plan.processes) / 1e9, 2),
                "peak_gb": round(report.peak_memory_bytes / 1e9, 2),
            }
            print(count, results[count], flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
