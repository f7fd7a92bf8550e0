"""The encoder on one raw row beside stock NVTabular, and opening a vocabulary of ten million ids.

    python benchmarks/encoder_latency.py FOLDER

Both are fitted on 800,000 Criteo-shaped rows, and then given rows that they have not seen, one at a time.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from criteo_rows import CATEGORICAL, DENSE, hex_ids, write_rows
from preprocessing import config_for, stock_nvtabular, stock_workflow

from ctrflow.config.features import FeaturesConfig
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.storage.keyed_table import KEY, KeyedTable, write_keyed_table
from ctrflow.data.values.columns import feature_columns
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.features.fitting.automatic import with_automatic_options
from ctrflow.features.stage import encode_data
from ctrflow.features.state import STATE

KEYS = 10_000_000


def microseconds(call: Callable[[Any], object], items: Sequence[Any]) -> float:
    """The median, after a first call."""
    call(items[0])
    times = []
    for item in items[1:]:
        started = time.perf_counter()
        call(item)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6


def one_row(files: Sequence[Path], scratch: Path) -> None:
    nvt, config = stock_nvtabular(), config_for(files[0].parent, "polars")
    columns = feature_columns(config.features, config.data)
    split = split_data(Source.open(config.data, scratch), columns)
    rows = pq.read_table(files[-1], columns=["label", *DENSE, *CATEGORICAL])[:5000]

    def encoding(features: FeaturesConfig) -> float:
        encoder = Encoder(encode_data(split, features, columns) / STATE)
        reader = RequestReader(encoder.features.columns, columns, [])
        records = [[row] for row in rows.to_pylist()]
        return microseconds(lambda row: encoder.encode_request(reader.read(reader.select(row))), records)

    ours, automatic = encoding(config.features), encoding(with_automatic_options(config.features))
    workflow = stock_workflow(scratch).fit(nvt.Dataset(list(map(str, files[:-1])), cpu=True))
    # It fails on a row with a null id. Its frames are made outside the clock.
    frame = rows.to_pandas().dropna(subset=CATEGORICAL)
    theirs = microseconds(workflow.transform, [frame[n : n + 1].reset_index(drop=True) for n in range(30)])
    print(f"One row: encoder {ours:.1f} us, NVTabular {theirs / 1000:.0f} ms, ratio {theirs / ours:,.0f}")
    print(f"With the automatic options: encoder {automatic:.1f} us")


def large_vocabulary(scratch: Path) -> None:
    write_keyed_table(
        scratch / "large", pa.table({KEY: hex_ids(np.arange(KEYS)), "count": np.ones(KEYS, np.int64)})
    )
    asked = [hex_ids(some) for some in np.random.default_rng(0).integers(KEYS, size=(50, 1000))]
    KeyedTable(scratch / "large").find(asked[0])  # loads the compiled code
    process, started = psutil.Process(), time.perf_counter()
    before = process.memory_info()
    index = KeyedTable(scratch / "large")
    seconds, lookup, after = (
        time.perf_counter() - started,
        microseconds(index.find, asked) / 1000,
        process.memory_info(),
    )
    private = (after.rss - after.shared - before.rss + before.shared) / 2**20
    size = sum(path.stat().st_size for path in scratch.glob("large.*")) / 2**20
    print(
        f"{KEYS:,} ids, {size:.0f} MB on disk: opens in {seconds * 1000:.1f} ms, "
        f"takes {private:.1f} MB of private memory, and finds an id in {lookup:.2f} us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the generated rows, which later runs reuse")
    folder = parser.parse_args().folder.resolve()
    warnings.simplefilter("ignore")
    files = write_rows(folder / "1000000", 1_000_000)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.environ["CTRFLOW_HOME"] = scratch
        large_vocabulary(Path(scratch))
        one_row(files, Path(scratch))


if __name__ == "__main__":
    main()
