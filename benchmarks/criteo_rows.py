"""Synthetic rows in Criteo's shape: a label, a time, 13 integers and 26 hashes of eight hex digits."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Distinct values in each categorical column of Criteo's 45 million Kaggle rows.
CARDINALITIES = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
ZIPF = 1.05
DENSE = [f"I{n}" for n in range(1, 14)]
CATEGORICAL = [f"C{n}" for n in range(1, 27)]
FILE_ROWS = 200_000
_WEEK = 7 * 86_400


def write_rows(folder: Path, rows: int, file_rows: int = FILE_ROWS) -> list[Path]:
    """Parquet files, written once. Times are in no order, so a split by time has to move every row."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{number}.parquet" for number in range(rows // file_rows)]
    for seed, path in enumerate(paths):
        if not path.exists():
            pq.write_table(random_rows(np.random.default_rng(seed), file_rows), path.with_name(".draft"))
            path.with_name(".draft").rename(path)
    return paths


def hex_ids(numbers: np.ndarray) -> pa.Array:
    """Distinct numbers under 2^32 give distinct ids."""
    scrambled = (numbers.astype(np.uint64) * np.uint64(0x9E3779B1)).astype(">u4")
    text = np.frombuffer(scrambled.tobytes().hex().encode(), "S8")
    return pa.array(text, pa.binary(8)).cast(pa.binary()).cast(pa.string())


def random_rows(rng: np.random.Generator, count: int) -> pa.Table:
    columns, logit = {}, np.full(count, -1.3)
    for number, name in enumerate(DENSE):
        values = rng.lognormal(1 + number % 4, 1.5, count).astype(np.int64)
        logit += 0.1 * (np.log1p(values) - 1 - number % 4)
        columns[name] = pa.array(values, mask=rng.random(count) < 0.15 * (number % 4))
    for number, (name, size) in enumerate(zip(CATEGORICAL, CARDINALITIES, strict=True)):
        top = (size + 1.0) ** (1 - ZIPF)
        ranks = ((1 + rng.random(count) * (top - 1)) ** (1 / (1 - ZIPF))).astype(np.int64)
        logit += 0.2 * np.sin(ranks * (number + 1.0))
        is_null = rng.random(count) < (0.3 if number % 6 == 5 else 0)
        columns[name] = hex_ids(ranks + (number << 24)).take(pa.array(np.arange(count), mask=is_null))
    label = (rng.random(count) < 1 / (1 + np.exp(-logit))).astype(np.int8)
    return pa.table({"label": label, "time": 1_700_000_000 + rng.integers(_WEEK, size=count)} | columns)
