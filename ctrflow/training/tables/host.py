"""Tables in host memory, with a cache on the GPU that is filled a step ahead.

Tables of one dim and pooling share a pool of slots, so rows go to whichever table is read most. To the
kernels, a pool is one more table, and ids are rewritten to its slots.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrflow.bundle.pinned import pinned
from ctrflow.errors import InputError
from ctrflow.kernels import Table, lanes
from ctrflow.kernels.records import LOG_DECAY
from ctrflow.kernels.row_cache import RowCache
from ctrflow.training.batches import Batch
from ctrflow.training.planning.plan import Pool
from ctrflow.training.tables.device import Held, Tables, Unfilled, slices_of
from ctrflow.training.tables.slices import Slice


class HostTables(Tables):
    def __init__(
        self,
        shapes: Sequence[Table],
        table_of: Sequence[int],
        pools: Sequence[Pool],
        options: Mapping[str, Any],
    ) -> None:
        self._device, self._is_behind = options["device"], False  # the host is, once a batch has been fed
        self._lane = lanes.stream(self._device, "cache") if self._device.type == "cuda" else None
        resident = [n for n in range(len(shapes)) if not any(n in pool.tables for pool in pools)]
        place = {table: n for n, table in enumerate(resident)}
        place |= {table: n for n, pool in enumerate(pools, len(resident)) for table in pool.tables}
        slots = [Table(p.slots, shapes[p.tables[0]].dim, shapes[p.tables[0]].pooling) for p in pools]
        tables = [*(shapes[n] for n in resident), *slots]
        module = Unfilled(tables, features=[place[table] for table in table_of], **options)
        self._on_host: Held = {}
        self._memory: list[Tensor] = []
        self._caches = [
            self._open(pool, kinds, shapes, table_of)
            for pool, kinds in zip(pools, module._row_state()[len(resident) :], strict=True)
        ]
        on_gpu = slices_of(module, {n: range(shapes[n].rows) for n in resident})
        super().__init__([module], on_gpu | self._on_host)

    def _open(
        self, pool: Pool, slots: dict[str, Tensor], shapes: Sequence[Table], table_of: Sequence[int]
    ) -> RowCache:
        *starts, rows = accumulate((shapes[table].rows for table in pool.tables), initial=0)
        first_row, count = dict(zip(pool.tables, starts, strict=True)), rows * pool.record_values
        self._memory.append(pinned(count, np.dtype("f4")) if self._lane else torch.zeros(count))
        records, column = self._memory[-1][:count].view(rows, -1), 0
        for kind, part in slots.items():
            values = records[:, column] if part.dim() == 1 else records[:, column : column + part.shape[1]]
            column += part[0].numel()
            for table, first in first_row.items():
                own = Slice(values[first : first + shapes[table].rows], range(shapes[table].rows))
                self._on_host.setdefault(table, {})[kind] = own
        readers = [(n, first_row[t], shapes[t].rows) for n, t in enumerate(table_of) if t in first_row]
        return RowCache(records, list(slots.values()), readers)

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Each batch's rows are fetched, and others written back, while the step before it runs."""
        waiting = None
        for batch in batches:
            coming = self._admit(batch)
            if waiting:
                yield self._once_ready(*waiting)
            waiting = coming
        if waiting:
            yield self._once_ready(*waiting)

    def _admit(self, batch: Batch) -> tuple[Batch, torch.cuda.Event | None]:
        slots = batch.indices.clone()
        if self._lane:
            self._lane.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._lane) if self._lane else nullcontext():
            for cache in self._caches:
                cache.admit(slots, batch.offsets, len(batch.numbers))
        return batch._replace(indices=slots), self._lane.record_event() if self._lane else None

    def _once_ready(self, batch: Batch, ready: torch.cuda.Event | None) -> Batch:
        self._is_behind = True
        if ready:
            torch.cuda.current_stream().wait_event(ready)
        return batch

    def check(self) -> None:
        if stranded := sum(cache.traffic().stranded for cache in self._caches):
            raise InputError(
                f"The GPU's cache lacked {stranded:,} slots for the rows of two batches, whose bags were far "
                "longer than the usual. Raise train.gpu_percent, or limit the bags with `first` or `last`."
            )
        super().check()

    def state(self) -> Held:
        if self._is_behind:
            for cache in self._caches:
                cache.write_back()
            if self._lane:
                torch.cuda.synchronize(self._device)
            self._is_behind = False
        return super().state()

    def weights(self) -> dict[int, Slice]:
        self.check()
        if owed := float(self._modules[0]._settings[LOG_DECAY].float()):
            for kinds in self._on_host.values():
                for piece in kinds["weight"].pieces():
                    stamps = kinds["stamps"].values[piece.rows.start : piece.rows.stop]
                    piece.values.mul_((owed - stamps).exp()[:, None])
                    stamps.zero_()
            self._is_behind = True  # so that cached rows end with the GPU's rounding
        return super().weights()

    def state_changed(self) -> None:
        for cache in self._caches:
            cache.forget()
        self._is_behind = False

    def hit_rate(self) -> float | None:
        """The share of the lookups in host tables that fetched no row."""
        lookups, fetched = np.sum([cache.traffic()[:2] for cache in self._caches], axis=0)
        return float(1 - fetched / lookups) if lookups else None
