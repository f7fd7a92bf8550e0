"""A bundle's tables with their partial sums, and which caches a CPU uses."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ctrflow.bundle.cpu.cache_timing import Timing, time_on_cpu
from ctrflow.bundle.cpu.pooling import PooledFeature
from ctrflow.bundle.format.manifest import Manifest, cache_file
from ctrflow.bundle.format.tables import StoredTable, read_tables
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import CacheMode
from ctrflow.features.state import FittedFeatures
from ctrflow.memory_maps import host_bytes

log = logging.getLogger(__name__)


def bag_coder(features: FittedFeatures, table: Manifest.Table) -> int | None:
    """The coder of the bags that read this table, if any do."""
    reader = features.sparse[max(table.features)]
    return reader.coder if reader.is_bag else None


def tables_of_bags(features: FittedFeatures, layout: Sequence[Manifest.Table]) -> dict[int, list[int]]:
    """By coder."""
    tables: dict[int, list[int]] = {}
    for number, table in enumerate(layout):
        if (coder := bag_coder(features, table)) is not None:
            tables.setdefault(coder, []).append(number)
    return tables


def lookups_of(
    features: FittedFeatures, pairs: Sequence[tuple[int, int]], tables: Mapping[int, StoredTable]
) -> list[PooledFeature]:
    """`pairs` are a manifest's `lookups`. Those of other tables are left out."""
    return [
        PooledFeature(feature, tables[table], features.sparse[feature].pooling == "mean")
        for feature, table in pairs
        if table in tables
    ]


def open_for_cpu(
    folder: Path, manifest: Manifest, features: FittedFeatures, mode: CacheMode
) -> tuple[list[PooledFeature], dict[int, Clusters]]:
    """The model's lookups, and by coder the caches that are in use."""
    stored = read_tables(folder, manifest)
    tables, caches = dict(enumerate(stored)), dict[int, Clusters]()
    is_forced = mode == "on" or (mode == "auto" and manifest.is_cache_forced)
    coders = [bag_coder(features, table) for table in manifest.tables]
    for coder in {"auto": manifest.cached_coders, "off": ()}.get(mode, manifest.clustered_coders):
        clusters = Clusters.load(folder / cache_file(coder))
        own = tables_of_bags(features, manifest.tables)[coder]
        wanted = caches | {coder: clusters}
        if not (is_forced or has_room(stored, [None if c is None else wanted.get(c) for c in coders])):
            continue
        extended = {number: tables[number].with_sums(clusters) for number in own}
        if mode == "measure":
            held_out = {feature: Traffic(folder).held_out(feature) for feature in features.bags_of(coder)}
            timing = time_on_cpu(clusters, lookups_of(features, manifest.lookups, extended), held_out)
            if not announce(timing, ", ".join(features.sparse[n].name for n in held_out), "CPU"):
                continue
        tables, caches = tables | extended, wanted
    return lookups_of(features, manifest.lookups, tables), caches


def has_room(tables: Sequence[StoredTable], caches: Sequence[Clusters | None]) -> bool:
    """Whether all of a model's tables and these sums fit in half the memory, as a swap needs them to.

    A timing cannot tell, since its own sample stays in memory while other bags would wait for the disk.
    """
    size = sum(
        t.size + (4 * t.rows.shape[1] * c.sums if c else 0) for t, c in zip(tables, caches, strict=True)
    )
    if size > host_bytes() / 2:
        log.warning(
            "Warning: a cache is off, since the tables and their sums take %.1f GB, which is over half of "
            "the memory. Lower cache.budget, or force it with --cache on.",
            size / 1e9,
        )
        return False
    return True


def announce(timing: Timing, names: str, device: str) -> bool:
    verdict = "on" if timing.is_faster else "off"
    message = "The cache of %s is %s in process %d: with it, lookups on this %s are %.2f times as fast."
    log.info(message, names, verdict, os.getpid(), device, timing.speed)
    return timing.is_faster
