"""Time and peak memory of the replay stage, with three keys and three windows, as the log grows.

python benchmarks/live_replay.py FOLDER [--rows 2000000 5000000 20000000] [--pair item] [--peer-rows 5000000]

The rows are in no order. With `--pair item` the third key is the user with the item, so the keys grow with
the rows until `max_keys`. The peer computes the same kinds of features with Polars, all in memory: running
totals, and an as-of join for each end of each window. The floor only writes as many bytes as the features
take. Each measurement has a process of its own.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from live_rows import settings, write_rows

from ctrflow.config.schema import Config
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import live_columns, run_columns
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.live.stage import replay_log
from ctrflow.stages import flush


def split(config: Config) -> Path:
    return split_data(Source.open(config.data, Path()), run_columns(config))


def with_polars(config: Config, output: Path) -> None:
    import polars as pl

    rows = pl.read_parquet(f"{config.data.path}/*.parquet").with_row_index("row").sort("time")
    cutoff, found = pl.col("time") - 1000 * int(config.features.live.lag.seconds), []
    for counter in config.features.live.counters:
        by = list(counter.by)
        totals = rows.select(
            *by,
            at="time",
            rows=pl.col("time").cum_count().over(by),
            clicks=pl.col("clicked").cast(pl.Int32).cum_sum().over(by),
            first=pl.col("time").first().over(by),
        )

        def before(moment: pl.Expr, by: list[str] = by, totals: pl.DataFrame = totals) -> pl.DataFrame:
            asked = rows.select(*by, moment=moment)
            options = {"by": by, "allow_exact_matches": False, "check_sortedness": False}
            return asked.join_asof(totals, left_on="moment", right_on="at", **options)

        end = before(cutoff)
        for window in counter.windows:
            counts = end.select("rows", "clicks").fill_null(0)
            if window != "all":
                counts -= before(cutoff - 1000 * int(window.seconds)).select("rows", "clicks").fill_null(0)
            found += [counts["rows"], (counts["clicks"] + 5) / (0.07 * counts["rows"] + 5)]
        found += [end["moment"] - end["first"], end["moment"] - end["at"]]
    table = pl.DataFrame({str(number): column.cast(pl.Float32) for number, column in enumerate(found)})
    table[rows["row"].arg_sort()].write_ipc(output)
    flush(output)


def write_floor(config: Config, rows: int, output: Path) -> None:
    block = np.ones((100_000, len(live_columns(config.features, config.data))), np.float32)
    with output.open("wb") as file:
        for _ in range(rows // len(block)):
            file.write(block.data)
    flush(output)


def measure(what: str, rows: int, options: argparse.Namespace) -> list[float]:
    """Returns the seconds, the peak memory in MB, and for the replay the number of keys."""
    config, output = (
        Config(**settings(options.folder / str(rows), options.pair)),
        options.folder / "home" / what,
    )
    rows_folder, started = split(config), time.perf_counter()
    if what == "replay":
        output = replay_log(rows_folder, config)
    elif what == "polars":
        with_polars(config, output)
    elif what == "floor":
        write_floor(config, rows, output)
    seconds = time.perf_counter() - started
    # Not getrusage, whose peak starts from the parent's.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return [seconds, int(peak.split()[1]) / 1024, LiveFeatures(output).state.keys if what == "replay" else 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", type=lambda path: Path(path).resolve(), help="needs 0.5 GB for a million rows"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 5_000_000, 20_000_000])
    parser.add_argument("--pair", choices=["category", "item"], default="category")
    parser.add_argument(
        "--peer-rows", type=int, default=20_000_000, help="the most rows that Polars is given"
    )
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(measure(*options.child, options)))

    def in_child(what: str, rows: int) -> list[float]:
        command = [sys.executable, *sys.argv, "--child", json.dumps([what, rows])]
        return json.loads(subprocess.check_output(command, env=os.environ | {"CTRFLOW_HOME": str(home)}))

    home = options.folder / "home"
    write_rows(options.folder / "100000", 100_000)
    in_child("replay", 100_000)  # compiles the loops
    for rows in options.rows:
        write_rows(options.folder / str(rows), rows)
        in_child("split", rows)
        for what in ("replay", "polars", "floor") if rows <= options.peer_rows else ("replay", "floor"):
            seconds, megabytes, keys = in_child(what, rows)
            speed = f"{seconds:6.1f} s {rows / seconds:>11,.0f} rows/s {megabytes:6.0f} MB"
            print(f"{rows:>11,} rows  {what:7} {speed}" + f"  {keys:,} keys" * bool(keys), flush=True)
        shutil.rmtree(home)


if __name__ == "__main__":
    main()
