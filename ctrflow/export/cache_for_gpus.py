"""Fitting clusters for tables in host memory, with the knowledge of how many rows the GPU will hold."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.bundle.format.tables import StoredTable, rounded
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.cache.annealing import Annealer
from ctrflow.cache.clusters import Clusters, most_sums
from ctrflow.cache.placement import cold_reads
from ctrflow.config.schema import CacheConfig, TableType
from ctrflow.export.cache_report import HostReads
from ctrflow.export.cache_samples import count_reads, fitted_sets
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.state import FittedFeatures
from ctrflow.threads import in_threads


def fit_for_gpus(
    folder: Path,
    shards: Path,
    features: FittedFeatures,
    layout: Sequence[Manifest.Table],
    lookups: Sequence[tuple[int, int]],
    kind: TableType,
    clustered: Sequence[int],
    config: CacheConfig,
) -> tuple[HostReads, ...]:
    """Adds clusters for each of `cache.gpu_percents` to the traffic file, and returns what they save.

    `folder` must have the general set of the coders `clustered`, and its counts. A percentage without
    room for the maps gets no clusters: it has no hot rows, so they would only repeat the general set.
    """
    if not config.gpu_percents:
        return ()
    tables = [_stand_in(features, table, kind) for table in layout]
    served = partial(GpuCaches, folder, features, layout, tables)
    shares = [served(clustered, percent) for percent in config.gpu_percents]
    if usable := [caches for caches in shares if any(caches.clusters) and caches.maps_fit]:
        _add_clusters(folder, shards, features, usable, config.budget)

    def measure(percent: float) -> HostReads:
        cached = served(clustered, percent)
        if not any(cached.clusters):
            return HostReads(percent=percent)
        if not cached.maps_fit:
            return HostReads(percent=percent, map_percent=cached.map_percent)
        without, with_cache = (
            count_host_reads(caches, features, lookups, Traffic(folder).held_out)
            for caches in (served((), percent), cached)
        )
        return HostReads(
            percent=percent, map_percent=cached.map_percent, reads_without=without, reads_with=with_cache
        )

    return tuple(map(measure, config.gpu_percents))


def count_host_reads(
    caches: GpuCaches,
    features: FittedFeatures,
    lookups: Sequence[tuple[int, int]],
    bags_of: Callable[[int], Bags],
) -> int:
    """Returns how many reads go to host memory, to pool the bags that `bags_of` gives for each feature."""
    return sum(
        cold_reads(caches.placements[table], caches.clusters[table], *bags_of(feature))
        for feature, table in lookups
        if features.sparse[feature].is_plain_bag
    )


def _add_clusters(
    folder: Path, shards: Path, features: FittedFeatures, shares: Sequence[GpuCaches], budget: float
) -> None:
    """Fits each coder again, for as many hot rows as each of `shares` gives its table, and stores the result.

    In `shares`, the GPU's memory is shared out among all tables as a server would do it.
    """
    hot = [_hot_ids(caches) for caches in shares]
    fitted: list[dict[int, Clusters]] = [{} for _ in shares]
    for coder in hot[0]:
        sets, rows = fitted_sets(shards, features, coder), features.coders[coder].rows
        # Hot rows that no bag reads, such as those of a one-hot feature, are no room for the fit.
        rooms = [int(is_hot[coder][sets.ids].sum() + is_hot[coder][rows:].sum()) for is_hot in hot]
        fit = partial(Annealer(sets).clusters, rows, most_sums(budget, rows), 1.0)
        for by_coder, clusters in zip(fitted, in_threads(fit, rooms), strict=True):
            by_coder[coder] = clusters
    for caches, by_coder in zip(shares, fitted, strict=True):
        assert caches.percent is not None
        Traffic(folder).add_clusters(caches.percent, by_coder, count_reads(shards, features, by_coder)[1])


def _hot_ids(caches: GpuCaches) -> Mapping[int, np.ndarray]:
    """Returns, for each coder that has a cache, the mask of the rows and sums that the GPU holds."""
    placed = zip(caches.coders, caches.clusters, caches.placements, strict=True)
    return {coder: placement.is_hot for coder, clusters, placement in placed if clusters}


def _stand_in(features: FittedFeatures, table: Manifest.Table, kind: TableType) -> StoredTable:
    """Returns a table of zeros that has the served table's shape and type, and takes no memory."""
    rows = features.coders[features.sparse[max(table.features)].coder].rows
    one_row = rounded(np.zeros((1, table.dim), np.float32), kind)
    return StoredTable(*(np.broadcast_to(a, (rows, a.shape[1])) if len(a) else a for a in one_row))
