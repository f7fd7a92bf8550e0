"""The cache stage, and what a bundle makes of its verdict."""

import shutil

import numpy as np
import pytest

import ctrflow
from ctrflow.bundle.cpu import cache_timing, caches
from ctrflow.bundle.cpu.cache_timing import Timing
from ctrflow.bundle.format.manifest import cache_file
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import CacheConfig
from ctrflow.export import cache_samples, cache_stage
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.stage import export_bundle
from ctrflow.features.shards.files import read_shard, shard_paths
from tests.clocks import BIASES, BiasedClock
from tests.synthetic import build, click_log

LOG = click_log(200, seed=3)
FASTER, SLOWER = Timing.of([2] * 7, [1] * 7, 9), Timing.of([1] * 7, [2] * 7, 9)


def rebuilt(built, **cache):
    config = built.config.model_copy(update={"cache": CacheConfig(**cache)})
    folder = cache_stage.build_caches(config, built.shards, built.weights)
    bundle = export_bundle(config, built.split, built.profile, built.shards, built.weights, folder)
    return CacheReport.read(folder), bundle


def reads_saved(model, rows=LOG):
    return np.count_nonzero(model.encode_rows(rows).bags[0].indices == 0)


def test_the_report_counts_what_the_encoder_saves_on_held_out_bags(built):
    (found,), model = CacheReport.read(built.caches).caches, Bundle(built.bundle)
    assert found.reads_without - found.reads_with == reads_saved(model, click_log()[3200:3600])
    assert found.rows_saved > 0.1
    assert found.extra_rows == sum(n * (2**size - 1 - size) for size, n in found.cluster_sizes.items()) <= 15
    assert [point.budget for point in found.curve] == [0.125, 0.25, 0.5, 1, 2]
    assert np.diff([point.rows_saved for point in found.curve]).min() > 0
    assert min(found.timing.without, found.timing.with_cache) > 0


@pytest.mark.parametrize("options", [{"hash": 30}, {"first": 3}, {"last": 3}])
def test_hashed_and_cut_bags_are_rewritten_alike_in_requests_and_tables(tmp_path, options):
    changes = {"features": {"multi_hot": {"tags": options}}, "train": {"epochs": 1}}
    model = Bundle(build(tmp_path, click_log(600), cache={"enabled": True}, **changes).bundle)
    assert reads_saved(model) > 50
    np.testing.assert_array_equal(
        *(model.encode_rows(rows).bags[0].indices for rows in (LOG, LOG.to_pydict()))
    )
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(4, size=500), *rng.integers(7, size=500), 2000, 0]
    bags = [[f"t{n}" for n in rng.integers(14, size=length)] for length in lengths]
    log = click_log(len(bags)).set_column(4, "tags", [bags])
    for table, request in zip(
        *(model.encode_rows(rows).bags[0] for rows in (log, log.to_pydict())), strict=True
    ):
        np.testing.assert_array_equal(table, request)


def test_requests_and_tables_are_rewritten_alike_and_unknown_ids_stay(built):
    rng, model = np.random.default_rng(0), Bundle(built.bundle)
    log = LOG.set_column(4, "tags", [[[f"t{n}" for n in rng.integers(14, size=size)] for size in range(200)]])
    (table,), (request,) = model.encode_rows(log).bags, model.encode_rows(log.to_pydict()).bags
    (plain,) = Bundle(built.bundle, cache="off").encode_rows(log).bags
    np.testing.assert_array_equal(table.indices, request.indices)
    np.testing.assert_array_equal(request.offsets, plain.offsets)
    assert (request.indices == 2).sum() == (plain.indices == 2).sum() > 0
    assert (request.indices == 0).sum() > 200


@pytest.mark.parametrize(
    ("enabled", "timing", "verdict"),
    [("auto", FASTER, "on: "), ("auto", SLOWER, "off: "), (True, SLOWER, "forced on: ")],
)
def test_the_cache_is_on_where_it_wins_or_is_forced(built, monkeypatch, enabled, timing, verdict):
    monkeypatch.setattr(cache_stage, "time_on_cpu", lambda *_: timing)
    report, bundle = rebuilt(built, enabled=enabled)
    assert report.caches[0].verdict.startswith(verdict)
    is_on = verdict != "off: "
    assert bool(reads_saved(Bundle(bundle))) == bool(list(bundle.glob("*-sums.npy"))) == is_on

    expected = ctrflow.load(bundle, cache="off").predict(LOG)
    for mode, measured, is_used in [
        ("off", FASTER, False),
        ("on", SLOWER, True),
        ("measure", FASTER, True),
        ("measure", SLOWER, False),
    ]:
        monkeypatch.setattr(caches, "time_on_cpu", lambda *_, timing=measured: timing)
        model = Bundle(bundle, cache=mode)
        assert bool(reads_saved(model)) == is_used
        np.testing.assert_allclose(model.score_rows(LOG)[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("spare", [0, -1])
def test_sums_that_crowd_the_memory_are_read_only_if_forced(built, monkeypatch, caplog, spare):
    for module in (cache_stage, caches):
        monkeypatch.setattr(module, "time_on_cpu", lambda *_: FASTER)
    _, bundle = rebuilt(built, enabled="auto")
    size = sum(np.load(path).nbytes for path in bundle.glob("table-*.npy"))
    monkeypatch.setattr(caches, "host_bytes", lambda: 2 * size + spare)
    for mode in ("auto", "measure"):
        assert bool(reads_saved(Bundle(bundle, cache=mode))) == (spare == 0)
    assert ("over half of the memory" in caplog.text) == (spare < 0)
    assert reads_saved(Bundle(bundle, cache="on"))
    assert reads_saved(Bundle(built.bundle))  # by its config


def test_a_server_measures_the_real_lookups(built, monkeypatch, caplog):
    """The clock here counts the rows that pooling is given."""
    reads, prepare = [0], cache_timing.Pooling.prepare

    def counting(pooling, batch):
        reads[0] += np.count_nonzero(batch.bags[0].indices)
        return prepare(pooling, batch)

    monkeypatch.setattr(cache_timing.Pooling, "prepare", counting)
    monkeypatch.setattr(cache_timing, "time", type("Clock", (), {"perf_counter": lambda: reads[0]}))
    caplog.set_level("INFO", "ctrflow")
    assert reads_saved(Bundle(built.bundle, cache="measure"))
    (found,) = CacheReport.read(built.caches).caches
    assert "tags is on in process" in caplog.text
    assert f"CPU are {found.reads_without / found.reads_with:.2f} times as fast" in caplog.text


@pytest.mark.parametrize("bias", BIASES)
def test_the_order_of_the_timing_favours_neither_way(built, monkeypatch, caplog, bias):
    clock, prepare = BiasedClock(bias), cache_timing.Pooling.prepare

    def ticking(pooling, batch):  # the held-out rows are one batch
        clock.run(is_cached=not batch.bags[0].indices.all())
        return prepare(pooling, batch)

    monkeypatch.setattr(cache_timing.Pooling, "prepare", ticking)
    monkeypatch.setattr(cache_timing, "time", clock)
    caplog.set_level("INFO", "ctrflow")
    assert not Bundle(built.bundle, cache="measure").backend.caches
    assert "CPU are 1.00 times as fast" in caplog.text


@pytest.mark.parametrize(
    ("with_cache", "is_faster"),
    [([8] * 7, True), ([9.5] * 7, False), ([8] * 6 + [11], True), ([8] * 5 + [11] * 2, False)],
)
def test_a_narrow_or_unsteady_win_is_none(with_cache, is_faster):
    assert Timing.of([10] * 7, with_cache, 9).is_faster == is_faster


@pytest.mark.parametrize("cache", [{"enabled": False}, {"enabled": True, "budget": 0}])
def test_the_cache_can_be_switched_off(built, cache, caplog):
    _, bundle = rebuilt(built, **cache)
    assert [*bundle.glob("cache*"), *bundle.glob("*-sums.npy")] == []
    assert not reads_saved(Bundle(bundle, cache="on"))
    assert "this bundle has no cache" in caplog.text


def test_other_weights_get_their_own_sums_and_no_others(built, tmp_path):
    other = build(tmp_path, click_log(), cache={"enabled": True}, train={"seed": 1, "epochs": 1})
    name = "table-2-sums.npy"
    assert other.caches.name == built.caches.name  # the same clusters
    assert np.abs(np.load(other.bundle / name) - np.load(built.bundle / name)).max() > 1e-3
    shutil.copyfile(built.bundle / name, other.bundle / name)
    with pytest.raises(ctrflow.InputError, match=f"{name} fails its checksum"):
        ctrflow.load(other.bundle)


def test_traffic_counts_the_last_training_rows(built, monkeypatch):
    monkeypatch.setattr(cache_samples, "COUNTED_IDS", 1000)
    inputs = read_shard(shard_paths(built.shards, "train")[-1]).inputs
    traffic = Traffic(rebuilt(built, enabled=True)[1])
    rows = int(traffic.reads(0, is_cached=False).sum())
    last = inputs.take(np.arange(len(inputs))[-rows:])
    assert 0 <= 2 * rows + np.maximum(last.bags[0].lengths, 1).sum() - 1000 < 15
    np.testing.assert_array_equal(traffic.reads(2, False), np.bincount(last.bags[0].indices, minlength=15))
    rewritten, _ = Clusters.load(built.bundle / cache_file(2)).rewrite(*last.bags[0])
    assert traffic.reads(2, True).sum() == len(rewritten) < len(last.bags[0].indices)


@pytest.mark.parametrize(
    "options", [{"cache": True}, {"gpu_percent": 5}, {"device": "cuda", "gpu_percent": -1}]
)
def test_bad_options_are_refused(built, options):
    with pytest.raises(ctrflow.InputError, match=r"cache is auto|gpu_percent is"):
        ctrflow.load(built.bundle, **options)


def test_enabled_is_auto_or_a_switch():
    assert [CacheConfig(enabled=word).enabled for word in ("auto", "True", "off")] == [None, True, False]
    with pytest.raises(ValueError, match="use auto, true or false"):
        CacheConfig(enabled="measure")
