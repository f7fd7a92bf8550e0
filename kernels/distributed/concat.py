"""Concatenating the vectors that several processes pooled, and handing their gradients back."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor


class Concat:
    """Moves vectors between the flat buffer of an all-to-all exchange and the model's `pooled` matrix.

    The flat buffer has a [samples, width] block for each process, one after another, and `widths` gives their
    widths. `pooled` is [samples, at least the sum of dims], with the lookups side by side. A lookup here is
    one feature's read of one table.

    `dims` gives every lookup's dim, and `blocks` the lookups that each block holds. A lookup that is in
    several blocks, because its table is split, is their sum. One that is in no block is left alone.
    """

    def __init__(
        self, dims: Sequence[int], blocks: Sequence[Sequence[int]], device: torch.device, use_triton: bool
    ) -> None:
        self.widths = [sum(dims[lookup] for lookup in block) for block in blocks]
        self._use_triton, columns = use_triton, list(accumulate(dims, initial=0))
        found: dict[int, list[_Part]] = {}
        for block, start, width in zip(blocks, accumulate(self.widths, initial=0), self.widths, strict=False):
            for lookup, column in zip(block, accumulate((dims[n] for n in block), initial=0), strict=False):
                found.setdefault(lookup, []).append(_Part(start, width, column))
        self._parts = [part for parts in found.values() for part in parts]
        firsts = accumulate(map(len, found.values()), initial=0)
        self._lookups = [
            _Lookup(lookup, columns[lookup], dims[lookup], first, first + len(parts))
            for (lookup, parts), first in zip(found.items(), firsts, strict=False)
        ]
        self._on_device = torch.tensor(self._lookups, device=device), torch.tensor(self._parts, device=device)
        self._max_dim, self._unit = max(dims), gcd(*dims, 8)

    def forward(self, source: Tensor, pooled: Tensor, shares: Tensor | None) -> None:
        """Fill the lookups' columns of `pooled` from `source`, times any `shares` [lookups, samples]."""
        if self._use_triton:
            return self._launch(source, pooled, shares, is_forward=True)
        for info, columns, parts in self._views(source, pooled):
            total = torch.stack(parts).sum(0, dtype=torch.float32)
            columns.copy_(total if shares is None else total * shares[info.lookup, :, None])

    def backward(self, grad: Tensor, target: Tensor, shares: Tensor | None) -> None:
        """Fill the flat `target` from `grad`, the gradient of `pooled`, times any `shares`."""
        if self._use_triton:
            return self._launch(target, grad.contiguous(), shares, is_forward=False)
        for info, columns, parts in self._views(target, grad):
            for part in parts:
                part.copy_(columns if shares is None else columns * shares[info.lookup, :, None])

    def _views(self, flat: Tensor, pooled: Tensor) -> Iterator[tuple["_Lookup", Tensor, list[Tensor]]]:
        samples = len(pooled)
        for info in self._lookups:
            parts = [
                flat[start * samples : (start + width) * samples].view(samples, -1).narrow(1, at, info.dim)
                for start, width, at in self._parts[info.first_part : info.stop_part]
            ]
            yield info, pooled.narrow(1, info.column, info.dim), parts

    def _launch(self, flat: Tensor, pooled: Tensor, shares: Tensor | None, *, is_forward: bool) -> None:
        from ctrflow.kernels.distributed.concat_kernel import concat

        if self._lookups:
            align = gcd(self._unit, pooled.shape[1])
            concat(*self._on_device, flat, pooled, shares, self._max_dim, align, is_forward)


class _Lookup(NamedTuple):
    """A lookup's place in `pooled`, and the range of its parts."""

    lookup: int
    column: int  # in `pooled`
    dim: int
    first_part: int
    stop_part: int


class _Part(NamedTuple):
    """One process's contribution to a lookup: its place in the flat buffer."""

    start: int  # of its block, to be multiplied by the number of samples
    width: int  # of its block
    column: int  # in its block
