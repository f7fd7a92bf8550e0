"""Putting the vectors that several processes pooled side by side, and handing their gradients back."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor


class Concat:
    """The source is flat: a [samples, width] block for each process, one after another.

    `dims` are those of all lookups, and `blocks` the lookups that each block holds. A lookup that is in
    several blocks is their sum, and one that is in none is left alone.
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
        self._lines = [
            _Line(lookup, columns[lookup], dims[lookup], first, first + len(parts))
            for (lookup, parts), first in zip(found.items(), firsts, strict=False)
        ]
        self._on_device = torch.tensor(self._lines, device=device), torch.tensor(self._parts, device=device)
        self._max_dim, self._unit = max(dims), gcd(*dims, 8)

    def forward(self, source: Tensor, pooled: Tensor, shares: Tensor | None) -> None:
        """Fills its lookups' columns of `pooled`. `shares` [lookups, samples] multiply them."""
        if self._use_triton:
            return self._launch(source, pooled, shares, is_forward=True)
        for line, columns, parts in self._views(source, pooled):
            total = torch.stack(parts).sum(0, dtype=torch.float32)
            columns.copy_(total if shares is None else total * shares[line.lookup, :, None])

    def backward(self, grad: Tensor, target: Tensor, shares: Tensor | None) -> None:
        """Fills `target`, which is laid out as the source is."""
        if self._use_triton:
            return self._launch(target, grad.contiguous(), shares, is_forward=False)
        for line, columns, parts in self._views(target, grad):
            for part in parts:
                part.copy_(columns if shares is None else columns * shares[line.lookup, :, None])

    def _views(self, flat: Tensor, pooled: Tensor) -> Iterator[tuple["_Line", Tensor, list[Tensor]]]:
        samples = len(pooled)
        for line in self._lines:
            parts = [
                flat[start * samples : (start + width) * samples].view(samples, -1).narrow(1, at, line.dim)
                for start, width, at in self._parts[line.first_part : line.stop_part]
            ]
            yield line, pooled.narrow(1, line.column, line.dim), parts

    def _launch(self, flat: Tensor, pooled: Tensor, shares: Tensor | None, *, is_forward: bool) -> None:
        from ctrflow.kernels.distributed.concat_kernel import splice

        if self._lines:
            align = gcd(self._unit, pooled.shape[1])
            splice(*self._on_device, flat, pooled, shares, self._max_dim, align, is_forward)


class _Line(NamedTuple):
    lookup: int
    column: int  # in `pooled`
    dim: int
    first_part: int
    stop_part: int


class _Part(NamedTuple):
    start: int  # of its block, for one sample
    width: int  # of its block
    column: int  # in its block
