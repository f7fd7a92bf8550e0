"""How long the monitor takes to measure an A/B test, and how much memory.

    python benchmarks/ab_reading.py FOLDER [--days 7] [--rows 1000]

The log has a file for each minute and each version, as one worker writes it, and every row has a label. The
floor reads the same files with Arrow, and does nothing with them.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.values.columns import Column
from ctrflow.evaluation.ab_test import draws
from ctrflow.evaluation.ab_test.measuring import Contenders, measure_ab_test
from ctrflow.evaluation.drift.request_labels import RequestLabels
from ctrflow.evaluation.drift.window import files_so_far

USERS = 1_000_000


def write_day(folder: Path, day: int, rows: int) -> None:
    rng, labels = np.random.default_rng(day), []
    (folder / "requests" / str(day)).mkdir(parents=True)
    for minute in range(1440 * day, 1440 * (day + 1)):
        for parity, role in enumerate(("champion", "challenger")):
            log = {
                "ctrflow_request_id": [f"0123456789abcde{parity}-{minute * rows + n}" for n in range(rows)],
                "ctrflow_row": np.zeros(rows, np.int32),
                "ctrflow_time": pa.repeat(pa.scalar(minute * 60_000_000, pa.timestamp("us", "UTC")), rows),
                "ctrflow_role": [role] * rows,
                "ctrflow_score": rng.random(rows, np.float32),
                draws.KEY: 2 * rng.integers(USERS // 2, size=rows) + parity,
            }
            fixed = {draws.ARM: role, draws.CHAMPION: 1, draws.CHALLENGER: 2, draws.PERCENT: 50}
            table = pa.table(
                log | {name: pa.array([v] * rows, draws.TYPES[name]) for name, v in fixed.items()}
            )
            pq.write_table(table, folder / "requests" / str(day) / f"{minute:06}-{role}.parquet")
            labels.append(table.select([0, 1]).append_column("clicked", [rng.binomial(1, 0.05, rows)]))
    pq.write_table(pa.concat_tables(labels), folder / f"labels-{day}.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", type=Path, help="for the files. A second run reuses them, and shows the memory"
    )
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--rows", type=int, default=1000, help="in each file")
    options = parser.parse_args()
    for day in range(options.days if not (options.folder / "requests").exists() else 0):
        write_day(options.folder, day, options.rows)
    began = time.perf_counter()
    files, label_files = (files_so_far(name, options.folder) for name in ("requests", "labels-*.parquet"))
    labels = RequestLabels.read(label_files, Column(name="clicked", role="label"))
    test = measure_ab_test(Contenders(1, [1], 2), files, "clicked", lambda: labels, "click_rate")
    assert test and test.champion.rows + test.challenger.rows == len(labels)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    began = time.perf_counter()
    for file in (*files, *label_files):
        pq.ParquetFile(file.url).read()
    floor = time.perf_counter() - began
    print(
        f"{len(labels):,} rows in {len(files):,} files: {seconds:.1f} s, {peak:.2f} GB; floor {floor:.1f} s"
    )


if __name__ == "__main__":
    main()
