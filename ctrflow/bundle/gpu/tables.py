"""Where the GPU back end keeps its tables, and whether it reads partial sums."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ctrflow.bundle.cpu.cache_timing import ROUNDS, Timing, in_batches, seconds
from ctrflow.bundle.cpu.caches import bag_coder, has_room, report_timing
from ctrflow.bundle.format.manifest import Manifest, cache_file
from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.staging import StagingPlan
from ctrflow.bundle.gpu.tiered import (
    ColdTier,
    TableLookup,
    TieredTables,
    map_bytes,
    placements_within,
    upload,
)
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.placement import Placement
from ctrflow.config.schema import CacheMode
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import QuantizedEmbedding, Table, TableBatchedEmbedding
from ctrflow.kernels.embedding.base import weight_views
from ctrflow.kernels.embedding.quantized import scale_views

log = logging.getLogger(__name__)

MIN_CACHED_DIM = 8  # a narrower table gets no cache, since its row is hardly larger than its cluster's entry
LONG_BAG = 256  # in ids. See `TableLoader._has_long_bags`
# With fewer ids in a batch, launching the rewrite takes longer than the reads that it saves.
MIN_REWRITTEN_IDS = 4096

Tables = TableBatchedEmbedding | QuantizedEmbedding | TieredTables


class TableLoader:
    """Loads a bundle's embedding tables for a GPU.

    `bag_lengths` has the lengths of each bag feature's held-out bags.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        features: FittedFeatures,
        plan: StagingPlan,
        device: torch.device,
    ) -> None:
        self._folder, self._manifest, self._features = folder, manifest, features
        self._plan, self._device = plan, device
        self._stored = read_tables(folder, manifest)
        # For each table, the last feature that reads it, which is a bag if any bag does.
        self._last_readers = [features.sparse[max(table.features)] for table in manifest.tables]
        self._traffic = Traffic(folder)
        self.bag_lengths = [self._traffic.held_out(feature).lengths for feature in features.bag_features]

    def load(self, mode: CacheMode, percent: float | None) -> Tables:
        """Returns the module that looks up and pools all features, in the order of the StagingPlan.

        With a `percent`, the tables stay in host memory, and the device holds that share of their size.
        Without one, the device holds all of them.
        """
        if mode == "auto":  # the pipeline timed a CPU, and rows in a GPU's own memory are cheap
            mode = "on" if self._manifest.is_cache_forced else "off" if percent is None else "measure"
        size = sum(table.size for table in self._stored)
        budget = None if percent is None else percent / 100 * size  # in bytes of the device
        no_caches = [None] * len(self._stored)
        caches: Sequence[Clusters | None] = no_caches if mode == "off" else self._caches()
        if any(caches) and budget is not None and (needed := map_bytes(self._stored, caches)) > budget:
            share = 100 * needed / size
            log.warning(
                "Warning: the cache is off, since its maps alone need a --gpu-percent of %.1f.", share
            )
            caches = no_caches
        if any(caches) and mode == "measure" and not has_room(self._stored, caches):
            caches = no_caches
        if not any(caches):
            return self._plain(budget, None)
        tables = [table.with_sums(clusters) for table, clusters in zip(self._stored, caches, strict=True)]
        cold = ColdTier(tables, self._device, is_on_host=budget is not None)
        if mode == "measure":  # the two variants are loaded in turn, to stay within the budget
            without, ids = self._time(self._plain(budget, cold))
            cached = self._tiered(cold, caches, budget)
            timing = Timing.of(without, self._time(cached)[0], ids)
            names = ", ".join(r.name for r, c in zip(self._last_readers, caches, strict=True) if c)
            if report_timing(timing, names, "GPU"):
                return cached
            del cached, cold, tables
            return self._plain(budget, None)
        return self._tiered(cold, caches, budget)

    def _caches(self) -> list[Clusters | None]:
        """Returns the clusters for each table, or None for a table that gets no cache."""
        manifest = self._manifest
        known = {
            coder: Clusters.load(self._folder / cache_file(coder)) for coder in manifest.clustered_coders
        }
        coders = (bag_coder(self._features, t) if t.dim >= MIN_CACHED_DIM else None for t in manifest.tables)
        return [None if coder is None else known.get(coder) for coder in coders]

    def _plain(self, budget: float | None, cold: ColdTier | None) -> Tables:
        """Returns tables that read no partial sums. `cold` is reused if the rows are loaded already."""
        if budget is None and not self._has_long_bags() and not self._manifest.sequence_lookups:
            return self._resident()
        tables = [table.with_sums(None) for table in self._stored]
        cold = cold or ColdTier(tables, self._device, is_on_host=budget is not None)
        return self._tiered(cold, [None] * len(tables), budget)

    def _has_long_bags(self) -> bool:
        """Returns whether some bags are too long for the training kernels.

        Those kernels give a whole bag to one warp, so a small batch would wait for its longest bag.
        """
        return any(lengths.max() > LONG_BAG for lengths in self.bag_lengths)

    def _tiered(
        self, cold: ColdTier, caches: Sequence[Clusters | None], budget: float | None
    ) -> TieredTables:
        """Returns tables for the serving kernels, with the hot rows that `budget` device bytes hold."""
        if budget is None:
            placements = [Placement(np.empty(0, bool), c.places if c else None) for c in caches]
        else:
            reads = [
                self._traffic.reads(r.coder, bool(c)) for r, c in zip(self._last_readers, caches, strict=True)
            ]
            placements = placements_within(budget, cold.tables, caches, reads)
        readers = [
            TableLookup(table, number >= len(self._plan.one_hot), self._last_readers[table].pooling == "mean")
            for number, table in enumerate(self._plan.tables)
        ]
        ids_per_row = sum(lengths.mean() for lengths in self.bag_lengths)
        unpooled = [table for _, table in self._manifest.sequence_lookups]
        return TieredTables(cold, readers, placements, MIN_REWRITTEN_IDS / max(ids_per_row, 1), unpooled)

    def _resident(self) -> TableBatchedEmbedding | QuantizedEmbedding:
        """Returns the training kernels' module, with every table wholly on the device."""
        stored, kind = self._stored, self._manifest.table_type
        shapes = [
            Table(len(t.rows), t.rows.shape[1], r.pooling)
            for t, r in zip(stored, self._last_readers, strict=True)
        ]
        tables: TableBatchedEmbedding | QuantizedEmbedding
        if kind == "int8":
            tables = QuantizedEmbedding(shapes, features=self._plan.tables, device=self._device)
            for table, scales in zip(stored, scale_views(tables), strict=True):
                upload(table.scales, scales)
        else:
            dtype = torch.float16 if kind == "fp16" else torch.float32
            tables = TableBatchedEmbedding(
                shapes, "sgd", features=self._plan.tables, dtype=dtype, device=self._device
            )
        for table, weight in zip(stored, weight_views(tables), strict=True):
            upload(table.rows, weight)
        return tables

    @torch.no_grad()
    def _time(self, tables: Tables) -> tuple[list[float], int]:
        """Returns the seconds of each round over the held-out rows, and how many ids a round reads.

        One-hot lookups are timed too, since a cache takes device memory from their hot rows.
        """
        held_out, batches = map(self._traffic.held_out, range(len(self._features.sparse))), []
        order = [*self._plan.one_hot, *(self._plan.ids_width + bag for bag in self._plan.bags)]
        for batch in in_batches(list(held_out)):
            bags = Bags.join([batch.bags[feature] for feature in order])
            batches.append([torch.tensor(some, dtype=torch.int32, device=self._device) for some in bags])

        def look_up() -> None:
            for batch in batches:
                tables(*batch)[0, 0].item()  # waits for this stream alone, and not for the whole device

        return [seconds(look_up) for _ in range(1 + ROUNDS)][1:], sum(len(ids) for ids, _ in batches)
