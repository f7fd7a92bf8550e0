"""Where the GPU back end keeps its tables, and whether it reads partial sums."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ctrflow.bundle.cpu.cache_timing import Timing, in_batches, in_turns
from ctrflow.bundle.cpu.caches import has_room, report_timing
from ctrflow.bundle.format.manifest import Manifest
from ctrflow.bundle.format.tables import read_tables
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.gpu.caches import GpuCaches
from ctrflow.bundle.gpu.staging import StagingPlan
from ctrflow.bundle.gpu.tiered import ColdTier, TableLookup, TieredTables, upload
from ctrflow.cache.placement import Placement
from ctrflow.config.schema import CacheMode
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.state import FittedFeatures
from ctrflow.kernels import QuantizedEmbedding, Table, TableBatchedEmbedding
from ctrflow.kernels.embedding.base import weight_views
from ctrflow.kernels.embedding.quantized import scale_views

log = logging.getLogger(__name__)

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
        plain = self._caches((), percent)
        cached = plain if mode == "off" else self._caches(self._manifest.clustered_coders, percent)
        if not any(cached.clusters):
            return self._load(plain)
        if not cached.maps_fit:
            needed = cached.map_percent
            log.warning(
                "Warning: the cache is off, since its maps alone need a --gpu-percent of %.1f.", needed
            )
            return self._load(plain)
        if mode == "measure" and not has_room(self._stored, cached.clusters):
            return self._load(plain)
        if percent is not None and not cached.fitted_percent:
            log.info("To fit the cache for this GPU's share, add %g to cache.gpu_percents.", percent)
        cold = self._cold(cached)
        if mode == "measure" and not self._is_faster(cached, plain, cold):
            del cold
            return self._load(plain)
        return self._load(cached, cold)

    def _caches(self, coders: Sequence[int], percent: float | None) -> GpuCaches:
        return GpuCaches(self._folder, self._features, self._manifest.tables, self._stored, coders, percent)

    def _cold(self, caches: GpuCaches) -> ColdTier:
        return ColdTier(caches.with_sums(), self._device, is_on_host=caches.percent is not None)

    def _load(self, caches: GpuCaches, cold: ColdTier | None = None) -> Tables:
        """Returns tables that read these caches, if any. `cold` is reused if the rows are loaded already."""
        is_simple = caches.percent is None and not any(caches.clusters)
        if is_simple and not self._has_long_bags() and not self._manifest.sequence_lookups:
            return self._resident()
        return self._tiered(cold or self._cold(caches), caches.placements)

    def _has_long_bags(self) -> bool:
        """Returns whether some bags are too long for the training kernels.

        Those kernels give a whole bag to one program, so a small batch would wait for its longest bag.
        """
        return any(lengths.max() > LONG_BAG for lengths in self.bag_lengths)

    def _tiered(self, cold: ColdTier, placements: Sequence[Placement]) -> TieredTables:
        """Returns tables for the serving kernels, with the hot rows and the clusters of `placements`."""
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
    def _is_faster(self, cached: GpuCaches, plain: GpuCaches, cold: ColdTier) -> bool:
        """Times lookups of the held-out rows both ways, logs the result, and returns whether the cache wins.

        Only one way is loaded at a time, to stay within the budget. One-hot lookups are timed too, since a
        cache takes device memory from their hot rows.
        """
        held_out, batches = map(self._traffic.held_out, range(len(self._features.sparse))), []
        order = [*self._plan.one_hot, *(self._plan.ids_width + bag for bag in self._plan.bags)]
        for batch in in_batches(list(held_out)):
            bags = Bags.join([batch.bags[feature] for feature in order])
            batches.append([torch.tensor(some, dtype=torch.int32, device=self._device) for some in bags])

        def prepare(is_cached: bool) -> Callable[[], object]:
            tables = self._load(cached if is_cached else plain, cold)
            # `item` waits for this stream alone, and not for the whole device.
            return lambda: [tables(*batch)[0, 0].item() for batch in batches]

        timing = Timing.of(*in_turns(prepare, is_slow_to_switch=True), sum(len(ids) for ids, _ in batches))
        names = ", ".join(r.name for r, c in zip(self._last_readers, cached.clusters, strict=True) if c)
        return report_timing(timing, names, "GPU")
