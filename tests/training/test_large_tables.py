"""A table past 2 GB, where protobuf and 32-bit offsets end, from training to a server."""

import shutil
import sys
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.profiling.stage import profile_data
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.registry.reference import locate
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model
from tests.processes import call, serving
from tests.registry.versions import add_bundle, create_registry
from tests.synthetic import click_log, prepare

ROWS, DIM = 5_000_000, 128
SIZE = 4 * ROWS * DIM


def unmapped(process):
    """The bytes that it holds apart from files."""
    memory = process.memory_info()
    return memory.rss - memory.shared


@contextmanager
def growth():
    """Yields a list that gets this process's growth, fifty times a second."""
    process, done, seen = psutil.Process(), threading.Event(), []
    before = unmapped(process)

    def watch():
        while not done.wait(0.02):
            seen.append(unmapped(process) - before)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def copies(home):
    return len({path.stat().st_ino for path in home.rglob("*") if path.stat().st_size > SIZE})


@pytest.fixture
def room(home):
    if psutil.virtual_memory().available < 3 * SIZE or shutil.disk_usage(home.parent).free < 4 * SIZE:
        pytest.skip("needs 8 GB of memory and 11 GB of disk")
    yield
    shutil.rmtree(home, ignore_errors=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")
@pytest.mark.slow
def test_it_is_trained_in_parts_and_exported_registered_and_served_from_mapped_files(tmp_path, home, room):
    features = {"engine": "polars", "automatic": False, "categorical": {"user": {"hash": ROWS}, "city": {}}}
    model = {"embedding_dim": DIM, "linear": False}
    train = {"processes": 2, "epochs": 1, "embedding_weight_decay": 0, "device": "cpu"}
    built = prepare(tmp_path, log := click_log(1500), features=features, model=model, train=train)
    create_registry()
    with growth() as seen:
        weights = train_model(built.shards, built.config.model, built.config.train)
        caches = build_caches(built.config, built.shards, weights)
        bundle = export_bundle(
            built.config, built.split, profile_data(built.split), built.shards, weights, caches
        )
        assert copies(home) == 1
        add_bundle(bundle)
        rows = log.slice(0, 200).select(["price", "user", "city", "tags"]).to_pylist()
        scores = (loaded := Bundle(locate("ads/1").folder)).score_rows(rows)[:, 0]
    assert copies(home) == 2 and max(seen) < SIZE / 4
    assert 4 * DIM * int(loaded.encode_rows(rows).ids[:, 0].max()) > 2**31
    # Each process has half of the table, and as much for the best weights. One alone would have twice this.
    assert SIZE < TrainingReport.read(weights).peak_memory_bytes < 1.5 * SIZE

    with serving(bundle) as server:
        answer = call(f"{server.url}/invocations", {"dataframe_records": rows})[1]
        assert all(unmapped(worker) < SIZE / 4 for worker in server.workers())
    np.testing.assert_allclose(answer["predictions"], scores, rtol=0, atol=1e-6)
