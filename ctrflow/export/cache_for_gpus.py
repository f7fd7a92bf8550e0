"""Fitting clusters for tables in host memory, with the knowledge of how many rows the GPU will hold."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.bundle.format.tables import StoredTable, rounded
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.cache.annealing import Annealer
from ctrflow.cache.clusters import Clusters, most_sums
from ctrflow.config.schema import CacheConfig, TableType
from ctrflow.export.cache_samples import count_reads, fitted_sets
from ctrflow.features.state import FittedFeatures
from ctrflow.threads import in_threads

log = logging.getLogger(__name__)


def fit_for_gpus(
    folder: Path,
    shards: Path,
    features: FittedFeatures,
    layout: Sequence[Manifest.Table],
    kind: TableType,
    clustered: Sequence[int],
    config: CacheConfig,
) -> None:
    """Fits the coders `clustered` again for each of `cache.gpu_percents`, and adds them to the traffic file.

    `folder` must have the CPU's clusters and their counts. With those, the GPU's memory is shared out among
    all tables as a server would do it. Each coder is then fitted for as many hot rows as its table got.
    """
    percents = sorted(set(config.gpu_percents))
    tables = [_stand_in(features, table, kind) for table in layout]
    shares = [GpuCaches(folder, features, layout, tables, clustered, percent) for percent in percents]
    for caches in (caches for caches in shares if any(caches.clusters) and not caches.maps_fit):
        log.warning(
            "Warning: a server would turn the cache off at the %g in cache.gpu_percents, since the cache's "
            "maps alone need %.1f%% of the tables' size. Raise that percentage, or remove it.",
            caches.percent,
            caches.map_percent,
        )
    hot = [_hot_ids(caches) for caches in shares]
    fitted: list[dict[int, Clusters]] = [{} for _ in percents]
    for coder in hot[0]:
        sets, rows = fitted_sets(shards, features, coder), features.coders[coder].rows
        # Hot rows that no bag reads, such as those of a one-hot feature, are no room for the fit.
        rooms = [int(is_hot[coder][sets.ids].sum() + is_hot[coder][rows:].sum()) for is_hot in hot]
        fit = partial(Annealer(sets).clusters, rows, most_sums(config.budget, rows), 1.0)
        for by_coder, clusters in zip(fitted, in_threads(fit, rooms), strict=True):
            by_coder[coder] = clusters
    for percent, by_coder in zip(percents, fitted, strict=True):
        Traffic(folder).add_clusters(percent, by_coder, count_reads(shards, features, by_coder)[1])


def _hot_ids(caches: GpuCaches) -> Mapping[int, np.ndarray]:
    """Returns, for each coder that has a cache, the mask of the rows and sums that the GPU holds."""
    placed = zip(caches.coders, caches.clusters, caches.placements, strict=True)
    return {coder: placement.is_hot for coder, clusters, placement in placed if clusters}


def _stand_in(features: FittedFeatures, table: Manifest.Table, kind: TableType) -> StoredTable:
    """Returns a table of zeros that has the served table's shape and type, and takes no memory."""
    rows = features.coders[features.sparse[max(table.features)].coder].rows
    one_row = rounded(np.zeros((1, table.dim), np.float32), kind)
    return StoredTable(*(np.broadcast_to(a, (rows, a.shape[1])) if len(a) else a for a in one_row))
