"""Tables in host memory, with a cache on the GPU that is filled ahead of the steps.

Tables of one dim and pooling share a pool of cache slots, so the table that is read most gets the most slots.
To the embedding kernels a pool is one more table, and each batch's ids are rewritten to slots of that pool.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from ctrflow.kernels import Table
from ctrflow.kernels.embedding.arguments import LOG_DECAY
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding
from ctrflow.training.loading.batches import Batch
from ctrflow.training.planner.plan import Pool
from ctrflow.training.tables.device import Tables, TableState, state_views
from ctrflow.training.tables.host_rows import HostRows
from ctrflow.training.tables.row_cache import AHEAD, RowCache, Swap
from ctrflow.training.tables.slices import RowRange


class HostTables(Tables):
    """Keeps the tables that `pools` name in host memory, and the other tables on the GPU."""

    def __init__(
        self,
        shapes: Sequence[Table],
        table_of: Sequence[int],
        pools: Sequence[Pool],
        options: Mapping[str, Any],
    ) -> None:
        self._is_host_stale = False  # whether the GPU's slots may hold newer rows than the host
        resident = [n for n in range(len(shapes)) if not any(n in pool.tables for pool in pools)]
        place = {table: n for n, table in enumerate(resident)}
        place |= {table: n for n, pool in enumerate(pools, len(resident)) for table in pool.tables}
        slots = [Table(p.slots, shapes[p.tables[0]].dim, shapes[p.tables[0]].pooling) for p in pools]
        tables = [*(shapes[n] for n in resident), *slots]
        module = TrainerEmbedding(tables, features=[place[table] for table in table_of], **options)
        self._on_host: TableState = {}
        self.caches = [
            self._make_cache(pool, kinds, shapes, table_of)
            for pool, kinds in zip(pools, module.row_state()[len(resident) :], strict=True)
        ]
        on_gpu = state_views(module, {n: range(shapes[n].rows) for n in resident})
        super().__init__([module], on_gpu | self._on_host)

    def _make_cache(
        self, pool: Pool, slots: dict[str, Tensor], shapes: Sequence[Table], table_of: Sequence[int]
    ) -> RowCache:
        """Allocate a pool's tables in host memory, and build their cache over the GPU's `slots`."""
        *starts, rows = accumulate((shapes[table].rows for table in pool.tables), initial=0)
        first_row = dict(zip(pool.tables, starts, strict=True))
        dim = shapes[pool.tables[0]].dim
        matrices = sum(part.dim() == 2 for part in slots.values())
        host = HostRows(rows, matrices * dim, len(slots) - matrices)
        views = [*host.vectors.split(dim, dim=1)[:matrices], *host.scalars.unbind(1)]
        for kind, values in zip(slots, views, strict=True):
            for table, first in first_row.items():
                part = RowRange(values[first : first + shapes[table].rows], range(shapes[table].rows))
                self._on_host.setdefault(table, {})[kind] = part
        readers = [(n, first_row[t], shapes[t].rows) for n, t in enumerate(table_of) if t in first_row]
        return RowCache(host, list(slots.values()), readers)

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Rewrite each batch's ids to slots, and fetch its missing rows while the steps before it run."""
        waiting = deque[tuple[Batch, list[Swap]]]()
        for batch in batches:
            batch = batch._replace(indices=batch.indices.clone())
            swaps = [cache.plan(batch.indices, batch.offsets, len(batch.numbers)) for cache in self.caches]
            if len(waiting) == AHEAD:
                yield self._finish(*waiting.popleft())
            for cache, swap in zip(self.caches, swaps, strict=True):
                cache.start(swap)
            waiting.append((batch, swaps))
        while waiting:
            yield self._finish(*waiting.popleft())

    def _finish(self, batch: Batch, swaps: Sequence[Swap]) -> Batch:
        self._is_host_stale = True
        for cache, swap in zip(self.caches, swaps, strict=True):
            cache.finish(swap)
        return batch

    def state(self) -> TableState:
        """Write the cached rows back to the host first, so that the views are current."""
        if self._is_host_stale:
            for cache in self.caches:
                cache.write_back()
            self._is_host_stale = False
        return super().state()

    def weights(self) -> dict[int, RowRange]:
        log_decay = float(self._modules[0].settings[LOG_DECAY].float())
        if log_decay:  # the module decays only the GPU's rows, so the host's are decayed here
            for cache in self.caches:
                cache.wait_for_writes()
            for kinds in self._on_host.values():
                for piece in kinds["weight"].pieces():
                    stamps = kinds["stamps"].values[piece.rows.start : piece.rows.stop]
                    piece.values.mul_((log_decay - stamps).exp()[:, None])
                    stamps.zero_()
            self._is_host_stale = True  # so the cached rows are written back once the GPU has decayed them
        return super().weights()

    def state_changed(self) -> None:
        """Empty the caches, since the host's rows are now the current ones."""
        for cache in self.caches:
            cache.forget()
        self._is_host_stale = False

    def hit_rate(self) -> float | None:
        """The share of the lookups in host tables that fetched no row."""
        lookups = sum(cache.lookups for cache in self.caches)
        return 1 - sum(cache.fetched for cache in self.caches) / lookups if lookups else None
