"""The features stage on a GPU, or without one in Triton's interpreter, against the same stage on the CPU."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from ctrflow import InputError
from ctrflow.config.features import FeaturesConfig
from ctrflow.data.storage import partitions
from ctrflow.features import stage
from ctrflow.features.batches import Batches
from ctrflow.features.devices import choosing
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.devices.gpu import Gpu
from tests.features.fitting import contents, gpu
from tests.synthetic import EVERY_OPERATOR, build, click_log, continued, hand_over, prepare, write_log

FEATURES = EVERY_OPERATOR | {
    "categorical": EVERY_OPERATOR["categorical"] | {"page": {"embed": False}, "code": {"codes": 300}},
    "crosses": [*EVERY_OPERATOR["crosses"], {"columns": ["user", "code"], "unknown_buckets": 2}],
    "multi_hot": {"tags": {"last": 3}},
    "vectors": {"place": {"length": 2}},
}


def log(rows, seed=0, start=0):
    rng, table = np.random.default_rng(seed), click_log(rows, seed, start)
    more = {
        "page": [f"https://example.org/é/{number}" for number in rng.zipf(1.2, rows)],
        "code": rng.integers(300, size=rows),
        "place": list(map(str, rng.normal(size=(rows, 2)).tolist())),
    }
    return pa.table(table.to_pydict() | more)


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 200)


def again_on(device, shards, run, monkeypatch):
    """Returns the files of a features stage, and those that `run` writes in its place on `device`."""
    on_cpu = contents(shards)
    shutil.rmtree(shards)
    monkeypatch.setattr(stage, "_choose_device", lambda *_: device)
    run()
    return on_cpu, contents(shards)


@pytest.mark.parametrize(("memory", "batches", "passes"), [(1 << 30, 1, 1), (3 << 20, 2, 1), (60_000, 4, 2)])
def test_every_file_has_the_cpus_bytes_in_any_memory(tmp_path, monkeypatch, memory, batches, passes):
    titles, real = [], Batches.map
    monkeypatch.setattr(
        Batches, "map", lambda self, title, *steps: titles.append((title, self)) or real(self, title, *steps)
    )

    def run():
        titles.clear()
        return prepare(tmp_path, log(1000), features=FEATURES)

    on_cpu, on_gpu = again_on(gpu(memory), run().shards, run, monkeypatch)
    assert on_gpu == on_cpu
    counting = [own for title, own in titles if title == "vocabularies"]
    assert isinstance(counting[0].device, Gpu)
    assert min(len(counting), 2) == passes
    assert min(len(counting[0].batches), 2) == min(batches, 2)


@pytest.mark.slow
def test_a_retrain_has_the_cpus_bytes(tmp_path, monkeypatch):
    settings = {"features": FEATURES, "data": {"time": "time"}}
    parent = hand_over(build(tmp_path, log(1000), **settings))
    write_log(tmp_path, pa.concat_tables([log(1000), log(600, seed=1, start=1000)]))

    def run():
        return continued(parent, tmp_path, **settings)

    on_cpu, on_gpu = again_on(gpu(), run().shards, run, monkeypatch)
    assert on_gpu == on_cpu


@pytest.mark.parametrize(
    ("settings", "training", "rows", "is_gpu"),
    [
        ({}, "auto", choosing.MIN_GPU_ROWS, True),
        ({}, "cuda", choosing.MIN_GPU_ROWS - 1, False),
        ({}, "cpu", 10**9, False),
        ({"engine": "nvtabular"}, "auto", 10**9, False),
        ({"cluster": "tcp://127.0.0.1:1"}, "auto", 10**9, False),
        ({"device": "cpu"}, "cuda", 10**9, False),
        ({"device": "cuda"}, "cpu", 1, True),
    ],
)
def test_a_gpu_is_chosen_where_it_pays(monkeypatch, settings, training, rows, is_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Gpu, "current", lambda: "a GPU")
    assert stage._choose_device(FeaturesConfig(**settings), training, rows) == ("a GPU" if is_gpu else CPU)


def test_a_missing_gpu_is_named_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert stage._choose_device(FeaturesConfig(), "auto", 10**9) is CPU
    with pytest.raises(InputError, match=r"features\.device is cuda, but torch sees no GPU"):
        stage._choose_device(FeaturesConfig(device="cuda"), "auto", 1)
    with pytest.raises(ValueError, match="cannot go with device: cuda"):
        FeaturesConfig(device="cuda", engine="nvtabular")
