"""The clusters of `cache.gpu_percents`: how the pipeline fits them, and which of them a server takes."""

import numpy as np
import pytest

from ctrflow.bundle.format.manifest import cache_file
from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.placement import cold_reads
from ctrflow.config.schema import CacheConfig
from ctrflow.data.splitting.stage import partitions
from ctrflow.data.storage.partitions import read_partition
from ctrflow.export.cache_refresh import refresh_caches
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.cache_stage import build_caches
from tests.synthetic import build, click_log

CACHE = {"enabled": True, "budget": 0.25, "gpu_percents": [15, 30, 100]}


def tagged(rows, seed):
    """Each bag draws from one of four topics, in which some tags are far commoner than others."""
    rng = np.random.default_rng(seed)
    holds = rng.random((rows, 50)) < np.linspace(0.7, 0.1, 50)
    tags = ["|".join(f"t{n}" for n in np.flatnonzero(bag) + 50 * rng.integers(4)) for bag in holds]
    return click_log(rows).set_column(4, "tags", [tags])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        model = {"embedding_dim": 64, "linear": False}
        return build(folder, tagged(1500, 0), model=model, train={"epochs": 1}, cache=CACHE)


def gpu_caches(bundle, percent, folder=None):
    model = Bundle(bundle, cache="off")
    manifest, tables = model.manifest, read_tables(bundle, model.manifest)
    return GpuCaches(
        folder or bundle, model.features, manifest.tables, tables, manifest.clustered_coders, percent
    )


def test_the_host_is_read_less_for_the_same_budget_and_a_cpus_clusters_stay(fitted):
    config = fitted.config.model_copy(update={"cache": CacheConfig(enabled=True, budget=0.25)})
    general = build_caches(config, fitted.shards, fitted.weights)
    assert (general / cache_file(2)).read_bytes() == (fitted.bundle / cache_file(2)).read_bytes()
    (bags,) = Bundle(fitted.bundle, cache="off").encode_rows(tagged(1000, 1)).bags
    before, after = (gpu_caches(fitted.bundle, 30, folder) for folder in (general, fitted.bundle))
    reads = [cold_reads(caches.placements[2], caches.clusters[2], *bags) for caches in (before, after)]
    assert reads[1] < 0.95 * reads[0]
    assert after.clusters[2].sums <= 0.25 * after.clusters[2].rows


@pytest.mark.parametrize(
    ("served", "taken"),
    [(None, None), (0, None), (11, None), (12, 15), (15, 15), (23, 15), (24, 30), (70, 30)],
)
def test_a_server_takes_the_nearest_clusters_that_suit_it(fitted, served, taken):
    assert gpu_caches(fitted.bundle, served).fitted_percent == taken


def test_a_gpus_clusters_get_their_own_sums_and_not_the_stored_ones(fitted):
    caches = gpu_caches(fitted.bundle, 30)
    table, clusters = caches.with_sums()[2], caches.clusters[2]
    assert len(table.sums) == clusters.sums > 0
    for numbers, terms in clusters.terms():
        np.testing.assert_allclose(table.sums[numbers], table.rows[terms].sum(axis=1), atol=1e-6)


def test_a_refresh_adds_the_clusters_and_is_judged_by_host_reads(fitted, caplog):
    rows = read_partition(partitions(fitted.split, "train")[0])
    general = refresh_caches(fitted.bundle, rows, CacheConfig(enabled=True, budget=0.25)).bundle
    assert Traffic(general).gpu_percents() == []
    new = refresh_caches(general, rows, CacheConfig(budget=0.25, gpu_percents=[30]))
    assert Traffic(new.bundle).gpu_percents() == [30]
    assert 0 < new.reads_after < 0.95 * new.reads_before
    assert "cache.gpu_percents" not in caplog.text
    no_room = refresh_caches(general, rows, CacheConfig(budget=0.25, gpu_percents=[1e-5]))
    assert no_room.reads_after == no_room.reads_before  # a server would turn both caches off
    assert (no_room.is_cache_off, new.is_cache_off) == (True, False)


def test_the_report_has_the_host_reads_that_a_server_would_make(fitted):
    found, bags = CacheReport.read(fitted.caches).host_reads, Traffic(fitted.bundle).held_out(2)
    assert [reads.percent for reads in found] == CACHE["gpu_percents"]
    caches = gpu_caches(fitted.bundle, 30)
    assert found[1].reads_with == cold_reads(caches.placements[2], caches.clusters[2], *bags)
    assert found[1].reads_with < found[1].reads_without < len(bags.indices)


def test_a_percentage_without_room_gets_no_clusters_and_a_warning_in_every_run(fitted, caplog):
    config = fitted.config.model_copy(update={"cache": CacheConfig(budget=0.25, gpu_percents=[30, 0.1])})
    for _ in range(2):  # the second time, the stage is reused
        caplog.clear()
        folder = build_caches(config, fitted.shards, fitted.weights)
        assert "with 0.1% on the GPU, the cache is off, since its maps alone need" in caplog.text
    assert Traffic(folder).gpu_percents() == [30]
    assert [reads.reads_with is None for reads in CacheReport.read(folder).host_reads] == [True, False]


def test_a_model_without_bags_reports_that_it_has_no_cache(tmp_path):
    built = build(tmp_path, click_log(500), features={"multi_hot": []}, train={"epochs": 1}, cache=CACHE)
    assert "no table has sums" in CacheReport.read(built.caches).host_reads[0].verdict


def test_a_report_without_host_reads_opens(tmp_path):
    (tmp_path / CacheReport.FILE).write_text('{"format": 1, "is_forced": false, "caches": []}')
    assert CacheReport.read(tmp_path).host_reads == ()


@pytest.mark.parametrize("percent", [0, 101])
def test_a_percentage_is_above_0_and_at_most_100(percent):
    with pytest.raises(ValueError, match="gpu_percents"):
        CacheConfig(gpu_percents=[percent])
