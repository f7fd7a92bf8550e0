"""Row gradients that wait for `step()`. Nothing here waits for the GPU, so all of it can be captured."""

import torch
from torch import Tensor

from ctrflow.kernels.faults import BAD_KEY
from ctrflow.kernels.records import Kept, RowGradients, Store

_LAST = 2**62  # above every key


def accept(store: Store, gradients: RowGradients) -> Kept:
    """Gradients from outside. One key that is no row spoils them all, as a bad id does its batch."""
    keys, values = gradients
    lines = store.tables[(keys >> 32).clamp(0, len(store.tables) - 1)]
    known = (keys >= 0) & (keys >> 32 < len(store.tables)) & (keys & 0xFFFFFFFF < lines[:, 0])
    codes = torch.where(
        known | (keys == -1), 0, torch.arange(len(keys), device=keys.device) + (BAD_KEY << 32)
    )
    fault = torch.cat([codes, codes.new_zeros(1)]).max()
    store.fault.clamp_(min=fault)
    return merge(store, [Kept(torch.where(fault == 0, keys, -1), values, values[:, 0])], len(keys))


def merge(store: Store, parts: list[Kept], slots: int) -> Kept:
    """Sum the gradients of equal keys, in a fixed order, into `slots` slots. Used ones come first, by key."""
    keys, values = torch.cat([part.keys for part in parts]), torch.cat([part.sums for part in parts])
    if not (len(keys) and slots):
        return Kept(
            keys.new_full((slots,), -1), values.new_zeros(slots, values.shape[1]), values.new_zeros(slots)
        )
    keys, order = torch.where(keys < 0, _LAST, keys).sort(stable=True)
    slot = (keys.diff(prepend=keys[:1]) != 0).cumsum(0).masked_fill_(keys == _LAST, slots)
    bounds = torch.searchsorted(slot, torch.arange(slots + 1, device=keys.device))
    sums = torch.segment_reduce(values[order], "sum", offsets=bounds, unsafe=True)
    distinct = torch.where(bounds.diff() > 0, keys[bounds[:-1].clamp(max=len(keys) - 1)], -1)
    dims = store.tables[distinct.clamp(min=0) >> 32, 1:2]
    sums.masked_fill_(torch.arange(sums.shape[1], device=keys.device) >= dims, 0)
    return Kept(distinct, sums, sums.square().sum(1))


class Pending:
    """What backward calls have left since the last step."""

    def __init__(self) -> None:
        self.parts: list[Kept] = []
        self.lookups = 0  # no more rows than this have a gradient

    def add(self, kept: Kept, lookups: int) -> None:
        self.parts.append(kept)
        self.lookups += lookups

    def merged(self, store: Store, rows: int, *, compact: bool = False) -> Kept:
        """One backward's gradients are summed already, and are used where they lie unless `compact`."""
        if not self.parts:
            raise RuntimeError(
                "No gradients are waiting. Call backward first, on a module with deferred=True."
            )
        if compact or len(self.parts) > 1:
            self.parts = [merge(store, self.parts, min(self.lookups, rows))]
        return self.parts[0]


def nothing(like: Tensor, dim: int) -> Kept:
    values = like.new_zeros(0, dim, dtype=torch.float32)
    return Kept(like.new_zeros(0, dtype=torch.int64), values, values[:, 0])
