"""A factorisation machine's second-order term: the sum of the dot products of all pairs of vectors.

That is half of (the square of the vectors' sum, less the sum of their squares). The two nearly cancel, so
both are taken in float32. One launch in each direction replaces a dozen torch operations.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.dense.row_blocks import by_rows

ELEMENTS = 4096  # in a program's tile


@triton.jit(do_not_specialize=["samples"])
def fm_kernel(
    x: tl.tensor, out: tl.tensor, grad: tl.tensor, samples: int,
    STRIDE: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns ROWS samples of `x`, whose rows are STRIDE apart and hold COUNT vectors of DIM.

    Without `grad`, `out` [samples] gets their terms. With it, `out` [samples, COUNT * DIM] gets the gradient
    of `x`. The sums stay in registers, and backward computes them again so that forward need not store them.
    """
    sample = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, column = sample[:, None, None], tl.arange(0, COLUMNS)[None, None, :]
    sums, squares = tl.zeros([ROWS, 1, COLUMNS], tl.float32), tl.zeros([ROWS, 1, COLUMNS], tl.float32)
    for start in range(0, COUNT, VECTORS):
        vector = start + tl.arange(0, VECTORS)[None, :, None]
        live = (row < samples) & (vector < COUNT) & (column < DIM)
        values = tl.load(x + row * STRIDE + vector * DIM + column, live, other=0.0).to(tl.float32)
        sums += tl.sum(values, 1, keep_dims=True)
        squares += tl.sum(values * values, 1, keep_dims=True)
    if grad is None:
        tl.store(out + row, 0.5 * tl.sum(sums * sums - squares, 2, keep_dims=True), row < samples)
    else:
        errors = tl.load(grad + row, row < samples, other=0.0)
        for start in range(0, COUNT, VECTORS):
            vector = start + tl.arange(0, VECTORS)[None, :, None]
            live = (row < samples) & (vector < COUNT) & (column < DIM)
            values = tl.load(x + row * STRIDE + vector * DIM + column, live, other=0.0).to(tl.float32)
            tl.store(out + (row * COUNT + vector) * DIM + column, errors * (sums - values), live)


def _launch(x: Tensor, dim: int, out: Tensor, grad: Tensor | None) -> Tensor:
    count, columns = x.shape[1] // dim, triton.next_power_of_2(dim)
    vectors = min(triton.next_power_of_2(count), max(ELEMENTS // columns, 1))
    rows = max(ELEMENTS // (vectors * columns), 1)
    shape = (x.stride(0), count, dim, rows, vectors, columns)
    fm_kernel[(triton.cdiv(len(x), rows),)](x, out, grad, len(x), *shape)
    return out


class SecondOrder(torch.autograd.Function):
    """The second-order term as an autograd function."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        """`x` [batch, n * dim] gives [batch], in float32."""
        x, ctx.dim = by_rows(x), dim
        ctx.save_for_backward(x)
        return _launch(x, dim, x.new_empty(len(x), dtype=torch.float32), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of `x`."""
        (x,) = ctx.saved_tensors
        return _launch(x, ctx.dim, x.new_empty(x.shape), grad.contiguous()), None
