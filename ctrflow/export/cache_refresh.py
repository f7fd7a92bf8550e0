"""A bundle with the same weights, whose caches and hot rows follow newer traffic."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.cpu.caches import bag_coder
from ctrflow.bundle.format.manifest import TRAFFIC, Manifest, bundle_digest, cache_file, checksums, sums_file
from ctrflow.bundle.format.tables import read_tables, write_sums
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import CacheConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.errors import CtrflowError
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.cache_stage import TrainedTables, fit_caches
from ctrflow.export.parity import MAX_ROWS
from ctrflow.features.shards.files import Shard, read_shard, shard_path, write_shard
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import digest, link, run_stage

HELD_OUT = 0.2  # the newest rows, on which the new caches are compared with the old


class Refreshed(NamedTuple):
    bundle: Path
    caches: Path
    reads_before: int  # to pool the held-out bags, with the caches that are on
    reads_after: int


def refresh_caches(bundle: Path, rows: pa.Table, config: CacheConfig) -> Refreshed:
    """`rows` are recent requests, oldest first."""
    model = Bundle(bundle, cache="off")
    manifest, cut = model.manifest, round(len(rows) * (1 - HELD_OUT))
    stored = [table.with_sums(None) for table in read_tables(bundle, manifest)]

    def encode(folder: Path) -> None:
        shutil.copytree(bundle / STATE, folder / STATE, copy_function=link)
        for part, some in zip(PARTS, (rows[:cut], rows[cut:]), strict=False):
            (folder / part).mkdir()
            shard = Shard(model.encode_table(some), np.zeros((len(some), 1), np.int8))
            write_shard(shard, shard_path(folder, part, 0))

    shards = run_stage(
        "traffic", [bundle_digest(bundle), digest(row_hashes(rows, model.signature.inputs).tolist())], encode
    )
    tables = TrainedTables(
        manifest.tables, manifest.lookups, manifest.table_type, lambda number, _: stored[number]
    )
    report = CacheReport.read(caches := fit_caches(config, shards, tables))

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
        scores = Bundle(folder, cache="on" if report.clustered else "off", is_verified=True).score_table(
            sample
        )
        if not (gap := np.abs(scores - model.score_table(sample)).max()) <= manifest.parity[1]:
            raise CtrflowError(f"The refreshed bundle was discarded: its scores differ by {gap:.1e}.")

    refreshed = run_stage("refresh", [caches, report.cached], export)
    return Refreshed(refreshed, caches, *(_reads(folder, shards) for folder in (bundle, refreshed)))


def _reads(bundle: Path, shards: Path) -> int:
    features, cached = FittedFeatures.read(bundle / STATE), Manifest.read(bundle).cached_coders
    inputs, total = read_shard(shard_path(shards, "validation", 0)).inputs, 0
    for number in features.bag_features:
        bags: Sequence[np.ndarray] = inputs.sparse(number)
        if (coder := features.sparse[number].coder) in cached:
            bags = Clusters.load(bundle / cache_file(coder)).rewrite(*bags)
        total += len(bags[0])
    return total
