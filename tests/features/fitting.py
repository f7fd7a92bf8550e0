"""Fitting features on rows in memory, with every engine that is installed."""

import json
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from ctrflow.config.data import DataConfig
from ctrflow.config.features import FeaturesConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage.partitions import write_partition
from ctrflow.data.values.columns import feature_columns, label_column
from ctrflow.features.batches import Batches
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.devices.gpu import Gpu
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.features.engines import load_engine
from ctrflow.features.fitting.fit import SCRATCH, fit
from ctrflow.features.fitting.unfitted import unfitted
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS
from ctrflow.features.state import STATE, FittedFeatures

HAS_NVTABULAR = find_spec("nvtabular") is not None
ENGINES = ["polars", "nvtabular"][: 1 + HAS_NVTABULAR]
needs_nvtabular = pytest.mark.skipif(not HAS_NVTABULAR, reason="NVTabular is not installed")
DATA = DataConfig(path="unused", label="clicked")


@dataclass
class Fitted:
    features: FittedFeatures
    inputs: Inputs
    files: dict[str, bytes]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(ours, theirs):
    assert np.isfinite(ours.dense).all()
    np.testing.assert_allclose(ours.dense, theirs.dense, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(ours.ids, theirs.ids)
    for our_bags, their_bags in zip(ours.bags, theirs.bags, strict=True):
        np.testing.assert_array_equal(our_bags.indices, their_bags.indices)
        np.testing.assert_array_equal(our_bags.offsets, their_bags.offsets)


def assert_same_state(ours, theirs):
    """Byte for byte, but for the last digits of what is summed."""
    ours, theirs = dict(ours), dict(theirs)
    our_json, their_json = (json.loads(files.pop("features.json")) for files in (ours, theirs))
    for our_dense, their_dense in zip(our_json["dense"], their_json["dense"], strict=True):
        for key, unit in (("shift", our_dense["spread"]), ("spread", our_dense["spread"]), ("null", 1)):
            assert our_dense[key] == pytest.approx(their_dense[key], rel=1e-9, abs=1e-7 * unit)
        their_dense |= {key: our_dense[key] for key in ("shift", "spread", "null")}
    assert (our_json, ours) == (their_json, theirs)


def as_records(rows):
    return (
        rows
        if isinstance(rows, list)
        else [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    )


def gpu(memory=1 << 30):
    """The GPU with this many bytes, or without one, Triton's interpreter."""
    return Gpu(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), memory)


def fit_and_encode(roles, partitions, rows, gpu_memory=None):
    """Checks that the engines store the same state, and that they and both of the encoder's paths agree.

    With `gpu_memory`, the GPU engine is among them.
    """
    config = FeaturesConfig.model_validate(roles)
    columns, label, rows = feature_columns(config, DATA), label_column(DATA), as_records(rows)
    table, results = read_rows(rows, columns), []
    for name in [*ENGINES, *["gpu"] * bool(gpu_memory)]:
        device = gpu(gpu_memory) if name == "gpu" else CPU
        with tempfile.TemporaryDirectory() as place:
            scratch, state, engine = Path(place), Path(place, STATE), load_engine(name)
            for folder in (STATE, VOCABULARY_STATS, SCRATCH):
                (scratch / folder).mkdir()
            paths = [scratch / f"{number}.arrow" for number in range(len(partitions))]
            for path, partition in zip(paths, partitions, strict=True):
                labelled = [{"clicked": 0} | row for row in as_records(partition)]
                write_partition(read_rows(labelled, [label, *columns]), path)
            fit(unfitted(config, columns), [label], Batches.of(paths, device), engine, scratch)
            encoder = Encoder(state)
            results.append(Fitted(encoder.features, encoder.encode(table), contents(state)))
            engines_own = engine.load_encoder(state, device)
            np.testing.assert_allclose(
                *(
                    Inputs.stack(len(table), own.scaled(table), [], []).dense
                    for own in (engines_own, encoder)
                ),
                rtol=1e-6,
                atol=1e-6,
            )
            for ours, theirs in zip(
                *(own.coded(own.device.load([table], own.coded_keys)) for own in (engines_own, encoder)),
                strict=True,
            ):
                assert [own.tolist() for own in ours if own is not None] == [
                    own.tolist() for own in theirs if own is not None
                ]
            reader = RequestReader(encoder.features.columns, encoder.features.columns, [])
            assert_same(results[-1].inputs, encoder.encode_request(reader.read(reader.select(rows))))
    for other in results[1:]:
        assert_same_state(results[0].files, other.files)
        assert_same(results[0].inputs, other.inputs)
    assert not gpu_memory or results[-1].files == results[0].files
    return results[0]
