"""Which clusters a GPU reads, and which rows and sums it holds when the tables are in host memory."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ctrflow.bundle.cpu.caches import bag_coder
from ctrflow.bundle.format.manifest import Manifest, cache_file
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.placement import Placement, RowDemand, place
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels.tiered.arguments import ALIGN

MIN_CACHED_DIM = 8  # a narrower table gets no cache, since its row is hardly larger than its cluster's entry
# Clusters that were fitted for a larger GPU leave rows alone that this one cannot hold. They still pay if it
# has this share of the memory that they expect.
LEAST_SHARE = 0.8


class GpuCaches:
    """The caches of the coders `clustered`, for a GPU that holds `percent` of the tables, or else all.

    `folder` is a bundle, or the cache stage's. `coders` has each table's coder, and `clusters` each table's
    clusters, or None if it gets no cache. They were fitted for `fitted_percent`, the nearest of the config's
    `cache.gpu_percents` that suits. If none suits, that is None, and they are the general set.
    """

    def __init__(
        self,
        folder: Path,
        features: FittedFeatures,
        layout: Sequence[Manifest.Table],
        tables: Sequence[StoredTable],
        clustered: Sequence[int],
        percent: float | None,
    ) -> None:
        self.percent, self._tables, self._traffic = percent, tables, Traffic(folder)
        self.coders = [features.sparse[max(table.features)].coder for table in layout]
        self.fitted_percent = fitted = self._nearest(percent) if clustered and percent else None
        wanted = [bag_coder(features, table) if table.dim >= MIN_CACHED_DIM else None for table in layout]
        known: dict[int | None, Clusters] = {}
        for coder in (coder for coder in clustered if coder in wanted):
            rows = features.coders[coder].rows
            clusters = (
                self._traffic.clusters(coder, rows, fitted)
                if fitted
                else Clusters.load(folder / cache_file(coder))
            )
            if clusters.sums:
                known[coder] = clusters
        self.clusters = [known.get(coder) for coder in wanted]

    def _nearest(self, percent: float) -> float | None:
        suitable = (fitted for fitted in self._traffic.gpu_percents() if percent >= LEAST_SHARE * fitted)
        return min(suitable, key=lambda fitted: abs(fitted - percent), default=None)

    def with_sums(self) -> list[StoredTable]:
        """Returns the tables with the sums of these clusters. A bundle stores only the general set's."""
        tables = [table.with_sums(None) if self.fitted_percent else table for table in self._tables]
        return [table.with_sums(clusters) for table, clusters in zip(tables, self.clusters, strict=True)]

    @property
    def map_percent(self) -> float:
        """The percentage that is spent before any hot row: on places, rank indices and alignment."""
        needed = sum(len(table.rows) // 4 + 16 * ALIGN for table in self._tables)
        needed += sum(4 * len(one.members) + (one.rows + one.sums) // 4 for one in self.clusters if one)
        return 100 * needed / sum(table.size for table in self._tables)

    @property
    def maps_fit(self) -> bool:
        """Whether the percentage has room for these caches' maps. If not, a server reads no cache."""
        return self.percent is None or self.map_percent <= self.percent

    @cached_property
    def placements(self) -> list[Placement]:
        """Each table's hot rows and sums, chosen so that they and their maps fit the percentage.

        Only the tables' shapes and types are read. Without a percentage, there is no hot tier.
        """
        if self.percent is None:
            return [Placement(np.empty(0, bool), c.places if c else None) for c in self.clusters]
        demands = []
        for table, coder, clusters in zip(self._tables, self.coders, self.clusters, strict=True):
            reads = self._traffic.reads(coder, bool(clusters), self.fitted_percent)
            demands.append(RowDemand(reads, clusters, 4 * table.rows.shape[1], table.rows[0].nbytes))
        size = sum(table.size for table in self._tables)
        return place(demands, (self.percent - self.map_percent) / 100 * size)
