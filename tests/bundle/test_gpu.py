"""The GPU back end against the CPU's. Without a GPU, the same steps run in plain torch, with no graphs."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ctrflow
from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu import cache_timing, caches
from ctrflow.bundle.gpu import backend as gpu
from ctrflow.bundle.gpu import tables as gpu_tables
from ctrflow.bundle.gpu.tiered import TieredTables
from ctrflow.bundle.scoring import Bundle
from tests.clocks import BIASES, BiasedClock
from tests.processes import call, serving
from tests.synthetic import EVERY_OPERATOR, build, click_log

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
ONLY = {"dense": [], "categorical": [], "multi_hot": []}


def on_device(folder, cache="off", percent=None):
    if HAS_GPU:
        return Bundle(folder, "cuda", cache=cache, gpu_percent=percent)
    model = Bundle(folder, cache="off")
    arguments = model.manifest, model.features, torch.device("cpu"), cache, percent
    model.backend = gpu.GpuBackend(folder, *arguments)
    return model


def assert_agrees(folder, *how):
    ours, reference = on_device(folder, *how), Bundle(folder, cache="off")
    columns = click_log(9000, seed=5).to_pydict()

    def first(rows, **changes):
        return {name: values[:rows] for name, values in columns.items()} | changes

    long_bag = [f"t{n % 14}" for n in range(5000)]  # more ids than a small graph holds
    shared = first(8300, tags=["t1|t7|t7"], user=[3])
    for requests in (
        *([first(rows)] for rows in (0, 8, 5, 1, 500, 300, 9000)),  # a smaller one follows a larger
        [first(3, tags=[long_bag, [], "t2"])],
        [first(9, tags=[[]])],
        [first(7), shared, first(1), first(40, tags=["t4"])],
    ):
        batch = RequestBatch.of([reference.encode_rows(request) for request in requests])
        np.testing.assert_allclose(ours.score_batch(batch), reference.score_batch(batch), rtol=0, atol=1e-5)


def test_it_scores_as_the_cpu_does(built, every_operator):
    assert_agrees(built.bundle)
    assert_agrees(every_operator.bundle)


@pytest.mark.parametrize(
    ("kind", "features", "tables"),
    [
        ("dlrm", {"multi_hot": []}, "fp16"),
        ("wide_deep", EVERY_OPERATOR, "int8"),
        pytest.param("deepfm", ONLY | {"multi_hot": {"tags": {"pooling": "mean"}}}, "int8", marks=needs_gpu),
        pytest.param("dcn", ONLY | {"dense": ["price"]}, "fp32", marks=needs_gpu),
        pytest.param("dcn_v2", {"dense": []}, "fp16", marks=needs_gpu),
    ],
)
def test_other_models_and_smaller_tables(tmp_path, kind, features, tables):
    changes = {"model": {"type": kind}, "features": features, "serving": {"tables": tables}}
    assert_agrees(bundle := build(tmp_path, click_log(1000), train={"epochs": 1}, **changes).bundle)
    for how in [("on",), ("on", 0), ("measure", 100)] if HAS_GPU else []:
        assert_agrees(bundle, *how)


@pytest.fixture(scope="module")
def many_tags(tmp_path_factory):
    """Its table is large enough that a fifth of it holds the maps and some rows."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("many")
    tags = ["|".join(f"t{n}" for n in set(rng.zipf(1.2, 50) % 400)) for _ in range(600)]
    log = click_log(600).set_column(4, "tags", [tags])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        changes = {
            "model": {"embedding_dim": 64},
            "train": {"epochs": 1},
            "cache": {"enabled": True, "gpu_percents": [50]},
        }
        return build(folder, log, **changes).bundle, log[:6].to_pydict()


@pytest.mark.parametrize(
    ("cache", "percent"), [("auto", None), ("auto", 30), ("auto", 50), ("off", 30), ("on", 1)]
)
def test_sums_and_host_tables_give_the_same_scores(many_tags, on_triton, monkeypatch, caplog, cache, percent):
    monkeypatch.setattr(gpu_tables, "MIN_REWRITTEN_IDS", 50)
    (folder, rows), saved, on_cpu = many_tags, np.zeros(1), np.zeros(1)
    model, cached = on_device(folder, cache, percent), Bundle(folder)
    for _ in range(2):
        scores = model.score_batch(RequestBatch.of([model.encode_rows(rows)]), saved)
        expected = cached.score_batch(RequestBatch.of([cached.encode_rows(rows)]), on_cpu)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-6)
    alone, none = {name: values[:1] for name, values in rows.items()}, np.zeros(1)
    np.testing.assert_allclose(
        model.score_batch(RequestBatch.of([model.encode_rows(alone)]), none), expected[:1], atol=1e-6
    )
    assert not none  # too few ids to rewrite
    tables = model.backend.tables
    if percent is None:
        assert saved == on_cpu > 0
    elif percent == 1:
        assert not saved
        assert "the cache is off, since its maps alone need" in caplog.text
    else:
        assert (0 < saved < on_cpu) if cache == "auto" else not saved  # hot rows leave their clusters
        size = sum(np.load(folder / f"table-{n}.npy").nbytes for n in range(len(model.manifest.tables)))
        assert percent - 10 < 100 * tables.device_bytes / size <= percent
        assert not tables.tiers.rows.is_cuda
    if HAS_GPU:
        assert_agrees(folder, cache, percent)


@pytest.mark.parametrize(("percent", "is_faster"), [(30, True), (30, False), (None, False)])
def test_a_gpu_keeps_the_way_that_it_measures_to_be_faster(
    many_tags, on_triton, monkeypatch, percent, is_faster
):
    in_turns, batches = gpu_tables.in_turns, gpu_tables.in_batches
    if not HAS_GPU:  # all that the interpreter can afford
        monkeypatch.setattr(gpu_tables, "in_batches", lambda bags: [batches(bags)[0].part(0, 1)])
        monkeypatch.setattr(cache_timing, "ROUNDS", 2)

    def rigged(*arguments, **options):
        without, with_cache = in_turns(*arguments, **options)
        return [2] * len(without), [1 if is_faster else 3] * len(with_cache)

    monkeypatch.setattr(gpu_tables, "in_turns", rigged)
    assert bool(on_device(many_tags[0], "measure", percent).backend.cached_bags) == is_faster


@pytest.mark.parametrize("bias", BIASES)
def test_the_timing_favours_neither_way_and_loads_one_at_a_time(many_tags, monkeypatch, caplog, bias):
    clock, loaded = BiasedClock(bias), weakref.WeakSet()

    def ticking(tables, *_):  # the held-out rows are one batch
        loaded.add(tables)
        assert len(loaded) == 1
        clock.run(is_cached=bool(tables.cached_lookups))
        return torch.zeros(1, 1)

    monkeypatch.setattr(TieredTables, "__call__", ticking)
    monkeypatch.setattr(cache_timing, "time", clock)
    caplog.set_level("INFO", "ctrflow")
    model = Bundle(many_tags[0])
    arguments = model.folder, model.manifest, model.features, torch.device("cpu"), "measure", 30
    assert not gpu.GpuBackend(*arguments).cached_bags
    assert "GPU are 1.00 times as fast" in caplog.text


def test_sums_that_crowd_the_host_are_not_pinned(many_tags, monkeypatch, caplog):
    monkeypatch.setattr(caches, "host_bytes", lambda: 1000)
    assert not on_device(many_tags[0], "measure", 30).backend.cached_bags
    assert "over half of the memory" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [["--cache", "off"], pytest.param(["--device", "cuda", "--gpu-percent", "30"], marks=needs_gpu)],
)
def test_a_server_says_what_its_cache_saves(many_tags, flags):
    (folder, rows), is_on = many_tags, "off" not in flags
    rows = {name: values * 100 for name, values in rows.items()}
    with serving(folder, *flags) as server:
        scores = call(f"{server.url}/invocations", {"inputs": rows})[1]["predictions"]
        np.testing.assert_allclose(scores, ctrflow.load(folder).predict(rows), atol=1e-6)
        assert server.metric("ctrflow_cache_workers", bag="tags") == is_on
        assert server.metric("ctrflow_bag_ids_total") == sum(tags.count("t") for tags in rows["tags"])
        assert (server.metric("ctrflow_cache_rows_saved_total") > 0) == is_on


@needs_gpu
def test_pinned_tables_are_given_back(many_tags):
    model = on_device(many_tags[0], "on", 30)
    place = model.backend.tables.tiers.rows.data_ptr()
    alias = torch.frombuffer((ctypes.c_char * 1).from_address(place), dtype=torch.uint8)
    assert alias.is_pinned()
    del model
    gc.collect()
    assert not alias.is_pinned()


@needs_gpu
def test_a_version_loads_while_others_score(built, every_operator):
    rows, models = click_log(300, seed=6).to_pydict(), [on_device(b.bundle) for b in (built, every_operator)]
    expected = [model.score_rows(rows) for model in models]
    ways = [(), ("measure", 100), ("on", 0), ("on",)]
    with ThreadPoolExecutor(3) as pool:
        loading = pool.submit(lambda: [on_device(built.bundle, *how).score_rows(rows) for how in ways])
        while not loading.done():
            np.testing.assert_array_equal(list(pool.map(lambda m: m.score_rows(rows), models)), expected)
    np.testing.assert_allclose(loading.result(), [expected[0]] * len(ways), atol=1e-6)


@needs_gpu
def test_scores_that_differ_from_the_cpus_are_refused(built, monkeypatch):
    forward = gpu.GpuBackend.forward
    monkeypatch.setattr(gpu.GpuBackend, "forward", lambda *arguments: forward(*arguments) * 0.99)
    with pytest.raises(ctrflow.CtrflowError, match="differ from the CPU's"):
        on_device(built.bundle)


def test_wrong_sums_are_refused_though_only_large_batches_read_them(many_tags, on_triton, monkeypatch):
    monkeypatch.setattr(gpu_tables, "MIN_REWRITTEN_IDS", 100)
    monkeypatch.setattr(gpu, "TRIAL_ROWS", 1)
    model, cpu = on_device(folder := many_tags[0], "on"), Bundle(folder, cache="off").backend
    assert model.backend.rows_for_sums > 1
    gpu.check_against_cpu(*(arguments := (model.backend, cpu, folder, model.manifest, model.features)))
    model.backend.tables.tiers.sums.add_(1)
    with pytest.raises(ctrflow.CtrflowError, match="differ from the CPU's"):
        gpu.check_against_cpu(*arguments)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(built):
    with pytest.raises(ctrflow.InputError, match="no GPU"):
        ctrflow.load(built.bundle, "cuda")
