"""Read and check every cell of Criteo-shaped rows, in each format.

    python benchmarks/reading.py FOLDER [--rows 1000000] [--repeats 5] [--beside CHECKOUT]

The floor is the format's own library alone, on the same cores. It decodes the rows and checks nothing. With
`--beside`, another checkout of ctrflow reads the same files, in turns with this one. Every read runs in a
process of its own, after a read of a few rows that leaves out the cost of imports.
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from criteo_rows import CATEGORICAL, DENSE, FILE_ROWS, random_rows
from pyarrow import csv, feather, orc

from ctrflow.config.data import DataConfig
from ctrflow.data.sources.source import Source
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine

FILES = ("csv", "quoted.csv", "tsv", "parquet")  # which every checkout reads
OTHERS = ("orc", "arrow", "delta", "sqlite")
FEATURES = [
    *(Column(name=name, role="dense") for name in DENSE),
    *(Column(name=name, role="categorical") for name in CATEGORICAL),
]


def write(folder: Path, rows: int) -> None:
    """Writes the same rows in each format, once."""
    from deltalake import write_deltalake

    if folder.exists():
        return
    folder.mkdir(parents=True)
    sizes = np.diff([*range(0, rows, FILE_ROWS), rows])
    table = pa.concat_tables(random_rows(np.random.default_rng(n), size) for n, size in enumerate(sizes))
    for name, separator, quoting in (
        ("csv", ",", "none"),
        ("quoted.csv", ",", "needed"),
        ("tsv", "\t", "none"),
    ):
        csv.write_csv(
            table, folder / f"a.{name}", csv.WriteOptions(delimiter=separator, quoting_style=quoting)
        )
    pq.write_table(table, folder / "a.parquet", FILE_ROWS)
    orc.write_table(table, folder / "a.orc", compression="snappy")
    feather.write_feather(table, folder / "a.arrow")
    write_deltalake(folder / "a.delta", table)
    with closing(sqlite3.connect(folder / "a.sqlite")) as database, database:
        database.execute(f"create table logs ({', '.join(table.column_names)})")
        for batch in table.to_batches(10_000):
            values = zip(*batch.to_pydict().values(), strict=True)
            database.executemany(f"insert into logs values ({', '.join('?' * table.num_columns)})", values)


def ours(path: Path) -> int:
    query = {"sql": {"url": f"sqlite:///{path}", "query": "select * from logs"}}
    place = query if path.suffix == ".sqlite" else {"path": str(path)}
    source = Source.open(DataConfig.model_validate(place | {"label": "label"}), Path())
    return sum(
        len(rows.numbers) for _, rows in source.read_logs(source.all_columns(FEATURES), (), Quarantine())
    )


def floor(path: Path) -> int:
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            return sum(1 for _ in database.execute("select * from logs"))
    if path.suffix in (".csv", ".tsv"):
        parsing = csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
        as_text = csv.ConvertOptions(column_types={c.name: pa.string() for c in FEATURES}, check_utf8=False)
        return sum(map(len, csv.open_csv(path, parse_options=parsing, convert_options=as_text)))
    read = {".orc": orc.read_table, ".arrow": feather.read_table}.get(path.suffix, pq.read_table)
    return len(read(str(path)))


def rows_per_second(system: str, checkout: Path, folder: Path, kind: str) -> float:
    command = [sys.executable, __file__, str(folder), "--child", system, kind]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--kinds", nargs="+", default=[*FILES, *OTHERS])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        read, name = {"ours": ours, "floor": floor}[options.child[0]], f"a.{options.child[1]}"
        read(options.folder.with_name("few") / name)
        started = time.perf_counter()
        print(read(options.folder / name) / (time.perf_counter() - started))
        return
    folder, here = options.folder.absolute() / str(options.rows), Path(__file__).parents[1]
    write(folder.with_name("few"), 1000)
    write(folder, options.rows)
    for kind in options.kinds:
        systems = {"ctrflow": ("ours", here), "floor": ("floor", here)}
        systems |= {"beside": ("ours", options.beside)} if options.beside and kind in FILES else {}
        rounds = [
            [rows_per_second(*one, folder, kind) for one in systems.values()] for _ in range(options.repeats)
        ]
        medians = (round(statistics.median(rates), -3) for rates in zip(*rounds, strict=True))
        print(json.dumps({"format": kind, **dict(zip(systems, medians, strict=True))}), flush=True)


if __name__ == "__main__":
    main()
