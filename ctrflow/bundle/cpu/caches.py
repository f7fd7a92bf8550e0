"""Opening a bundle's tables on a CPU, and deciding which partial-sum caches to use.

With a cache on, each worker keeps maps of 4 bytes for each row, 1 for each sum, 4 for each clustered row and
24 for each cluster. The sums that a bundle stores are memory-mapped, so the workers share them.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ctrflow.bundle.cpu.cache_timing import Timing, time_on_cpu
from ctrflow.bundle.cpu.pooling import PooledFeature
from ctrflow.bundle.format.manifest import Manifest, cache_file
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import CacheMode
from ctrflow.features.state import FittedFeatures
from ctrflow.memory_maps import host_bytes

log = logging.getLogger(__name__)


def bag_coder(features: FittedFeatures, table: Manifest.Table) -> int | None:
    """Returns the coder of the plain bags that read this table, or None if no such bag reads it."""
    readers = (features.sparse[number] for number in table.features)
    return next((reader.coder for reader in readers if reader.is_plain_bag), None)


def tables_of_bags(features: FittedFeatures, layout: Sequence[Manifest.Table]) -> dict[int, list[int]]:
    """Returns the indices of the tables that bags read, by the bags' coder."""
    tables: dict[int, list[int]] = {}
    for number, table in enumerate(layout):
        if (coder := bag_coder(features, table)) is not None:
            tables.setdefault(coder, []).append(number)
    return tables


def lookups_of(
    features: FittedFeatures, pairs: Sequence[tuple[int, int]], tables: Mapping[int, StoredTable]
) -> list[PooledFeature]:
    """Returns a PooledFeature for each of the `pairs` whose table is in `tables`.

    `pairs` are as `Manifest.lookups`, and `tables` is keyed by a table's index.
    """
    return [
        PooledFeature(feature, tables[table], features.sparse[feature].pooling == "mean")
        for feature, table in pairs
        if table in tables
    ]


def open_for_cpu(
    folder: Path, manifest: Manifest, features: FittedFeatures, stored: Sequence[StoredTable], mode: CacheMode
) -> tuple[list[PooledFeature], dict[int, Clusters]]:
    """Returns the model's pooled lookups in the `stored` tables, and the caches that are in use, by coder.

    The mode `auto` takes the caches that the pipeline switched on, and `on` takes all. `measure` times each
    cache on this machine. Unless it is forced on, a cache is also left off if its sums would not fit in
    memory.
    """
    tables, caches = dict(enumerate(stored)), dict[int, Clusters]()
    is_forced = mode == "on" or (mode == "auto" and manifest.is_cache_forced)
    coders = [bag_coder(features, table) for table in manifest.tables]
    for coder in {"auto": manifest.cached_coders, "off": ()}.get(mode, manifest.clustered_coders):
        clusters = Clusters.load(folder / cache_file(coder))
        table_numbers = tables_of_bags(features, manifest.tables)[coder]
        wanted = caches | {coder: clusters}
        if not (is_forced or has_room(stored, [None if c is None else wanted.get(c) for c in coders])):
            continue
        extended = {number: tables[number].with_sums(clusters) for number in table_numbers}
        if mode == "measure":
            held_out = {feature: Traffic(folder).held_out(feature) for feature in features.bags_of(coder)}
            timing = time_on_cpu(clusters, lookups_of(features, manifest.lookups, extended), held_out)
            if not report_timing(timing, ", ".join(features.sparse[n].name for n in held_out), "CPU"):
                continue
        tables, caches = tables | extended, wanted
    return lookups_of(features, manifest.lookups, tables), caches


def has_room(tables: Sequence[StoredTable], caches: Sequence[Clusters | None]) -> bool:
    """Returns whether the tables and their sums fit in half the memory, and warns if they do not.

    `caches` has an entry for each table. The limit is half, since two versions are open while the server
    swaps them. A timing cannot replace this check: its sample stays in memory, while other bags would wait
    for the disk.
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


def report_timing(timing: Timing, names: str, device: str) -> bool:
    """Logs the result of timing the cache of the features `names`, and returns whether to switch it on."""
    verdict = "on" if timing.is_faster else "off"
    message = "The cache of %s is %s in process %d: with it, lookups on this %s are %.2f times as fast."
    log.info(message, names, verdict, os.getpid(), device, timing.speed)
    return timing.is_faster
