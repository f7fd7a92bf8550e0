"""What the serving benchmarks share: the default model on Criteo-shaped rows, and requests for it."""

import json
import os
import struct
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from criteo_rows import CATEGORICAL, DENSE, random_rows, write_rows

from ctrflow.config.schema import Config

NAME = "criteo"
CONTEXT = [*DENSE[:6], *CATEGORICAL[:13]]  # the columns that a ranking's candidates share


class Requests(NamedTuple):
    path: str
    bodies: list[bytes]
    json_length: int | None = None  # of each body, if binary tensors follow


def build_bundle(folder: Path, seed: int = 0) -> Path:
    """Its stages are kept in `folder`, which later runs reuse."""
    from ctrflow.data.profiling.stage import profile_data
    from ctrflow.data.sources.source import Source
    from ctrflow.data.splitting.stage import split_data
    from ctrflow.data.values.columns import feature_columns, run_columns
    from ctrflow.export.cache_stage import build_caches
    from ctrflow.export.stage import export_bundle
    from ctrflow.features.fitting.automatic import with_automatic_options
    from ctrflow.features.stage import encode_data
    from ctrflow.training.stage import train_model

    os.environ["CTRFLOW_HOME"] = str(folder / "home")
    write_rows(folder / "1000000", 1_000_000)
    config = Config.model_validate(
        {
            "name": NAME,
            "data": {"path": "1000000", "label": "label", "time": "time"},
            "features": {"dense": DENSE, "categorical": CATEGORICAL, "engine": "polars"},
            "train": {"max_steps": 60, "seed": seed},  # speed does not depend on how well it was trained
        }
    )
    split = split_data(Source.open(config.data, folder), run_columns(config))
    features = with_automatic_options(config.features)
    shards = encode_data(split, features, feature_columns(features, config.data))
    weights = train_model(shards, config.model, config.train)
    return export_bundle(
        config, split, profile_data(split), shards, weights, build_caches(config, shards, weights)
    )


def register_bundle(bundle: Path) -> int:
    from ctrflow.registry.tracking import RunLog, register

    with tempfile.TemporaryDirectory() as handover:  # empty, since nothing retrains this model
        return register(NAME, bundle, RunLog({}, {}, [], {}, {}), 0.5, 1, Path(handover))


def raw_rows(rows: int, count: int) -> list[pa.Table]:
    """`count` different requests, of rows that the model has not seen."""
    table = random_rows(np.random.default_rng(1000), rows * count).select([*DENSE, *CATEGORICAL])
    return [table[number * rows :][:rows] for number in range(count)]


def as_requests(tables: list[pa.Table], form: str) -> Requests:
    if form == "tensors":
        heads, tails = zip(*map(_tensors, tables), strict=True)
        longest = max(map(len, heads))
        bodies = [head.ljust(longest) + tail for head, tail in zip(heads, tails, strict=True)]
        return Requests(f"/v2/models/{NAME}/infer", bodies, longest)
    return Requests("/invocations", [_compact(_invocation(table, form)) for table in tables])


def _invocation(table: pa.Table, form: str) -> dict[str, Any]:
    if form == "records":
        return {"dataframe_records": table.to_pylist()}
    if form == "ranking":
        return {"inputs": {name: v[:1] if name in CONTEXT else v for name, v in table.to_pydict().items()}}
    data = [list(row.values()) for row in table.to_pylist()]
    return {"dataframe_split": {"columns": table.column_names, "data": data}}


def _tensors(table: pa.Table) -> tuple[bytes, bytes]:
    inputs, tails = [], []
    for name in table.column_names:
        if name in DENSE:
            tails.append(table[name].cast(pa.float64()).to_numpy().tobytes())
        else:
            texts = [(value or "").encode() for value in table[name].to_pylist()]
            tails.append(b"".join(struct.pack("<I", len(text)) + text for text in texts))
        datatype, size = "FP64" if name in DENSE else "BYTES", {"binary_data_size": len(tails[-1])}
        inputs.append({"name": name, "datatype": datatype, "shape": [len(table), 1], "parameters": size})
    return _compact({"inputs": inputs, "parameters": {"binary_data_output": True}}), b"".join(tails)


def _compact(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
