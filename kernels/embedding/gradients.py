"""Row gradients that wait for `step()`. Nothing here waits for the GPU, so all of it can be captured."""

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Kept, Store
from ctrflow.kernels.embedding.id_errors import BAD_KEY
from ctrflow.kernels.embedding.layout import Layout

_LAST = 2**62  # above every key


class Pending:
    """What backward calls have left since the last step."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._all_keys: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        self._parts: list[Kept] = []
        self._lookups = 0  # no more rows than this have a gradient
        self.spoiled: Tensor | bool = False  # by a bad id, offset or key

    def add(self, store: Store, kept: Kept | None, lookups: int, fault: Tensor | None) -> None:
        self._parts.append(kept or _unused(store, 0, self._layout.max_dim))
        self._lookups += lookups
        if fault is not None:
            self.spoiled = (fault.reshape(()) != 0) | self.spoiled

    def add_from_outside(self, store: Store, keys: Tensor, values: Tensor) -> None:
        """One key that is no row spoils them all, as a bad id does its batch."""
        rows = store.tables[(keys >> 32).clamp(0, len(store.tables) - 1), 0]
        known = (keys >= 0) & (keys >> 32 < len(store.tables)) & (keys & 0xFFFFFFFF < rows)
        codes = torch.arange(len(keys), device=keys.device) + (BAD_KEY << 32)
        fault = torch.cat([codes.masked_fill_(known | (keys == -1), 0), codes.new_zeros(1)]).max()
        store.fault.clamp_(min=fault)
        self.add(store, _merge(store, torch.where(fault == 0, keys, -1), values, len(keys)), len(keys), fault)

    def take_dense(self, store: Store) -> Tensor:
        """Flat: a gradient for every row, and then whether each had one, since only those rows may step."""
        kept, rows, dim = self.merged(store), self._layout.rows, self._layout.max_dim
        places = store.tables[(kept.keys >> 32).clamp(min=0), 3] + (kept.keys & 0xFFFFFFFF)
        slots = kept.keys.new_full((rows + 1,), -1)  # the last takes the unused ones
        slots[places.masked_fill_(kept.keys < 0, rows)] = torch.arange(len(places), device=places.device)
        used, dense = slots[:-1] >= 0, kept.sums.new_zeros(rows * (dim + 1))
        if len(places):
            exists = used[:, None] & self._columns(store)
            torch.where(exists, kept.sums[slots[:-1]], dense[-1], out=dense[:-rows].view(rows, dim))
            dense[-rows:] = used
        self._parts, self._lookups = [], 0
        return dense

    def add_dense(self, store: Store, dense: Tensor) -> None:
        rows = self._layout.rows
        sums, keys = dense[:-rows].view(rows, -1), self._keys(store).masked_fill(dense[-rows:] == 0, -1)
        self.add(store, Kept(keys, sums, sums.square().sum(1)), rows, None)

    def _keys(self, store: Store) -> Tensor:
        """Of every row."""
        if self._all_keys is None or self._all_keys.device != store.tables.device:
            keys = [(n << 32) + torch.arange(table.rows) for n, table in enumerate(self._layout.tables)]
            self._all_keys = torch.cat(keys).to(store.tables.device)
        return self._all_keys

    def _columns(self, store: Store) -> Tensor:
        """[rows, widest dim]: which of them each row has."""
        columns = torch.arange(self._layout.max_dim, device=store.tables.device)
        return columns < store.tables[self._keys(store) >> 32, 1:2]

    def merged(self, store: Store, *, compact: bool = False) -> Kept:
        """One backward's gradients are summed already, and are used where they lie unless `compact`."""
        if not self._parts:
            raise RuntimeError("No gradients are waiting. Call backward on a module with deferred=True.")
        if compact or len(self._parts) > 1:
            keys, sums, _ = zip(*self._parts, strict=True)
            slots = min(self._lookups, self._layout.rows)
            self._parts = [_merge(store, torch.cat(keys), torch.cat(sums), slots)]
        return self._parts[0]


def _unused(store: Store, slots: int, dim: int) -> Kept:
    sums = store.weight.new_zeros(slots, dim, dtype=torch.float32)
    return Kept(store.tables.new_full((slots,), -1), sums, sums.new_zeros(slots))


def _merge(store: Store, keys: Tensor, values: Tensor, slots: int) -> Kept:
    """Sum the gradients of equal keys, in a fixed order, into `slots` slots. Used ones come first, by key."""
    if not (len(keys) and slots):
        return _unused(store, slots, values.shape[1])
    keys, order = torch.where(keys < 0, _LAST, keys).sort(stable=True)
    slot = (keys.diff(prepend=keys[:1]) != 0).cumsum(0).masked_fill_(keys == _LAST, slots)
    bounds = torch.searchsorted(slot, torch.arange(slots + 1, device=keys.device))
    sums = torch.segment_reduce(values[order], "sum", offsets=bounds, unsafe=True)
    distinct = torch.where(bounds.diff() > 0, keys[bounds[:-1].clamp(max=len(keys) - 1)], -1)
    dims = store.tables[distinct.clamp(min=0) >> 32, 1:2]
    sums.masked_fill_(torch.arange(sums.shape[1], device=keys.device) >= dims, 0)
    return Kept(distinct, sums, sums.square().sum(1))
