"""Row gradients that wait for a deferred `step()`.

Nothing here waits for the GPU, so all of it can be captured in a CUDA graph.
"""

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Store, SummedGradients
from ctrflow.kernels.embedding.id_errors import BAD_KEY
from ctrflow.kernels.embedding.layout import Layout

_LAST = 2**62  # above every key, so that unused slots sort last


class PendingGradients:
    """The gradients that backward calls have left since the last step."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._all_keys: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        """Forget all gradients."""
        self._parts: list[SummedGradients] = []
        self._lookups = 0  # no more rows than this have a gradient
        self.is_invalid: Tensor | bool = False  # whether a bad id, offset or key was met

    def add(self, store: Store, summed: SummedGradients | None, lookups: int, fault: Tensor | None) -> None:
        """Add the gradients of a batch of `lookups` ids. A nonzero `fault` code invalidates the step."""
        self._parts.append(summed or _unused(store, 0, self._layout.max_dim))
        self._lookups += lookups
        if fault is not None:
            self.is_invalid = (fault.reshape(()) != 0) | self.is_invalid

    def add_from_outside(self, store: Store, keys: Tensor, values: Tensor) -> None:
        """Add a caller's `RowGradients`. A key that names no row invalidates the step, as a bad id does."""
        rows = store.tables[(keys >> 32).clamp(0, len(store.tables) - 1), 0]
        known = (keys >= 0) & (keys >> 32 < len(store.tables)) & (keys & 0xFFFFFFFF < rows)
        codes = torch.arange(len(keys), device=keys.device) + (BAD_KEY << 32)
        fault = torch.cat([codes.masked_fill_(known | (keys == -1), 0), codes.new_zeros(1)]).max()
        store.fault.clamp_(min=fault)
        self.add(store, _merge(store, torch.where(fault == 0, keys, -1), values, len(keys)), len(keys), fault)

    def take_dense(self, store: Store) -> Tensor:
        """Remove the gradients, and return them in a flat tensor that replicas can sum by all-reduce.

        The tensor holds [rows, widest dim] gradients and then [rows] flags. A flag says whether the row had a
        gradient, since only such rows may step.
        """
        summed, rows, dim = self.merged(store), self._layout.rows, self._layout.max_dim
        places = store.tables[(summed.keys >> 32).clamp(min=0), 3] + (summed.keys & 0xFFFFFFFF)
        slots = summed.keys.new_full((rows + 1,), -1)  # the extra entry absorbs the unused slots
        slots[places.masked_fill_(summed.keys < 0, rows)] = torch.arange(len(places), device=places.device)
        used, dense = slots[:-1] >= 0, summed.sums.new_zeros(rows * (dim + 1))
        if len(places):
            exists = used[:, None] & self._columns(store)
            torch.where(exists, summed.sums[slots[:-1]], dense[-1], out=dense[:-rows].view(rows, dim))
            dense[-rows:] = used
        self._parts, self._lookups = [], 0
        return dense

    def add_dense(self, store: Store, dense: Tensor) -> None:
        """Add gradients in the form that `take_dense` returns."""
        rows = self._layout.rows
        sums, keys = dense[:-rows].view(rows, -1), self._keys(store).masked_fill(dense[-rows:] == 0, -1)
        self.add(store, SummedGradients(keys, sums, sums.square().sum(1)), rows, None)

    def _keys(self, store: Store) -> Tensor:
        """[rows] int64: the key of every row of every table."""
        if self._all_keys is None or self._all_keys.device != store.tables.device:
            keys = [(n << 32) + torch.arange(table.rows) for n, table in enumerate(self._layout.tables)]
            self._all_keys = torch.cat(keys).to(store.tables.device)
        return self._all_keys

    def _columns(self, store: Store) -> Tensor:
        """[rows, widest dim] bool: the columns that lie within each row's dim."""
        columns = torch.arange(self._layout.max_dim, device=store.tables.device)
        return columns < store.tables[self._keys(store) >> 32, 1:2]

    def merged(self, store: Store, *, compact: bool = False) -> SummedGradients:
        """All gradients, with one slot for each row that has any.

        A single backward's gradients are summed already, and are returned as they are. With `compact`, the
        used slots always come first, in the order of their keys.
        """
        if not self._parts:
            raise RuntimeError("No gradients are waiting. Call backward on a module with deferred=True.")
        if compact or len(self._parts) > 1:
            keys, sums, _ = zip(*self._parts, strict=True)
            slots = min(self._lookups, self._layout.rows)
            self._parts = [_merge(store, torch.cat(keys), torch.cat(sums), slots)]
        return self._parts[0]


def _unused(store: Store, slots: int, dim: int) -> SummedGradients:
    sums = store.weight.new_zeros(slots, dim, dtype=torch.float32)
    return SummedGradients(store.tables.new_full((slots,), -1), sums, sums.new_zeros(slots))


def _merge(store: Store, keys: Tensor, values: Tensor, slots: int) -> SummedGradients:
    """Sum the gradients of equal keys, in a fixed order, into `slots` slots. Used slots come first."""
    if not (len(keys) and slots):
        return _unused(store, slots, values.shape[1])
    keys, order = torch.where(keys < 0, _LAST, keys).sort(stable=True)
    slot = (keys.diff(prepend=keys[:1]) != 0).cumsum(0).masked_fill_(keys == _LAST, slots)
    bounds = torch.searchsorted(slot, torch.arange(slots + 1, device=keys.device))
    sums = torch.segment_reduce(values[order], "sum", offsets=bounds, unsafe=True)
    distinct = torch.where(bounds.diff() > 0, keys[bounds[:-1].clamp(max=len(keys) - 1)], -1)
    dims = store.tables[distinct.clamp(min=0) >> 32, 1:2]
    sums.masked_fill_(torch.arange(sums.shape[1], device=keys.device) >= dims, 0)
    return SummedGradients(distinct, sums, sums.square().sum(1))
