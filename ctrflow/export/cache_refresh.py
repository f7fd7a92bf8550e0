"""Refreshing a bundle's caches and hot rows from newer traffic. The model's weights stay as they are."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.cpu.caches import bag_coder
from ctrflow.bundle.format.manifest import TRAFFIC, Manifest, bundle_digest, cache_file, checksums, sums_file
from ctrflow.bundle.format.tables import read_tables, write_sums
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import CacheConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.errors import CtrflowError
from ctrflow.export.cache_for_gpus import count_host_reads
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.cache_stage import TrainedTables, fit_caches
from ctrflow.export.parity import MAX_ROWS
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.shards.files import Shard, read_shard, shard_path, write_shard
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import digest, link, run_stage

HELD_OUT = 0.2  # the share of the rows, the newest, on which the new caches are compared with the old


class Refreshed(NamedTuple):
    """The result of a cache refresh."""

    bundle: Path  # the new bundle's folder
    caches: Path  # the cache stage's folder, with its report and plots
    # Table reads to pool the held-out bags, with the old bundle's caches that are on. With
    # `cache.gpu_percents`, they are the reads from host memory, added up over those percentages.
    reads_before: int
    reads_after: int  # the same with the new bundle's caches
    is_cache_off: bool  # whether no cache was on for either count


class _Reads(NamedTuple):
    total: int
    is_cached: bool  # whether any cache was on


def refresh_caches(bundle: Path, rows: pa.Table, config: CacheConfig) -> Refreshed:
    """Builds a copy of `bundle` whose caches are fitted to `rows`, and checks that its scores are the same.

    `rows` is a checked table of recent requests, oldest first.
    """
    model = Bundle(bundle, cache="off")
    manifest = model.manifest
    cut = round(len(rows) * (1 - HELD_OUT))
    stored = [table.with_sums(None) for table in read_tables(bundle, manifest)]

    def encode(folder: Path) -> None:
        shutil.copytree(bundle / STATE, folder / STATE, copy_function=link)
        for part, some in zip(PARTS, (rows[:cut], rows[cut:]), strict=False):
            (folder / part).mkdir()
            shard = Shard(model.encode_table(some), np.zeros((len(some), 1), np.int8))
            write_shard(shard, shard_path(folder, part, 0))

    rows_digest = digest(row_hashes(rows, model.signature.inputs).tolist())
    shards = run_stage("traffic", [bundle_digest(bundle), rows_digest], encode)
    tables = TrainedTables(
        manifest.tables, manifest.lookups, manifest.table_type, lambda number, _: stored[number]
    )
    caches = fit_caches(config, shards, tables)
    report = CacheReport.read(caches)

    def export(folder: Path) -> None:
        replaced = {TRAFFIC, *map(cache_file, manifest.clustered_coders), *map(sums_file, range(len(stored)))}
        for name in manifest.sha256.keys() - replaced:
            (folder / name).parent.mkdir(exist_ok=True)
            link(bundle / name, folder / name)
        for name in (TRAFFIC, *map(cache_file, report.clustered)):
            shutil.copyfile(caches / name, folder / name)
        for number, entry in enumerate(manifest.tables):
            if (coder := bag_coder(model.features, entry)) is not None and coder in report.cached:
                write_sums(folder, number, stored[number], Clusters.load(folder / cache_file(coder)))
        found = {
            "clustered_coders": report.clustered,
            "cached_coders": report.cached,
            "is_cache_forced": report.is_forced,
        }
        manifest.model_copy(update={**found, "sha256": checksums(folder)}).write(folder)
        sample = rows[-MAX_ROWS:]
        new_model = Bundle(folder, cache="on" if report.clustered else "off", is_verified=True)
        gap = np.abs(new_model.score_table(sample) - model.score_table(sample)).max()
        if not gap <= manifest.parity[1]:
            raise CtrflowError(f"The refreshed bundle was discarded: its scores differ by {gap:.1e}.")

    refreshed = run_stage("refresh", [caches, report.cached], export)
    held_out = read_shard(shard_path(shards, "validation", 0)).inputs
    before, after = (
        _host_reads(folder, held_out, config.gpu_percents)
        if config.gpu_percents
        else _reads(folder, held_out)
        for folder in (bundle, refreshed)
    )
    return Refreshed(refreshed, caches, before.total, after.total, not (before.is_cached or after.is_cached))


def _reads(bundle: Path, inputs: Inputs) -> _Reads:
    """Returns how many table reads the bundle needs to pool the held-out bags, with the caches it has on."""
    features, cached = FittedFeatures.read(bundle / STATE), Manifest.read(bundle).cached_coders
    total = 0
    for number in (n for n, feature in enumerate(features.sparse) if feature.is_plain_bag):
        bags: Sequence[np.ndarray] = inputs.sparse(number)
        if (coder := features.sparse[number].coder) in cached:
            bags = Clusters.load(bundle / cache_file(coder)).rewrite(*bags)
        total += len(bags[0])
    return _Reads(total, bool(cached))


def _host_reads(bundle: Path, inputs: Inputs, percents: Sequence[float]) -> _Reads:
    """Returns how many reads of the held-out bags go to the host, added up over the GPU's `percents`."""
    features, manifest = FittedFeatures.read(bundle / STATE), Manifest.read(bundle)
    tables, total, is_cached = read_tables(bundle, manifest), 0, False
    for percent in percents:
        caches = GpuCaches(bundle, features, manifest.tables, tables, manifest.clustered_coders, percent)
        if not caches.maps_fit:
            caches = GpuCaches(bundle, features, manifest.tables, tables, (), percent)
        total += count_host_reads(caches, features, manifest.lookups, inputs.sparse)
        is_cached |= any(caches.clusters)
    return _Reads(total, is_cached)
