"""How the dense layers' backward passes add to their parameters' `grad`.

The layers do not hand these gradients to autograd. So the gradients are written in float32, straight into the
optimiser's buffer, on a side stream while backward goes on to the layer before.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.optim.flat import grad_buffer

PARTS, COLUMNS = 256, 16  # a tile of partial sums


@contextmanager
def _adding(parameter: Tensor, *inputs: Tensor) -> Iterator[Tensor]:
    """Yield a tensor to fill on the `weights` stream, which is then added to, or becomes, the gradient."""
    with streams.fork("weights", *inputs):
        yield (new := grad_buffer(parameter) if parameter.grad is None else torch.empty_like(parameter))
        parameter.grad = new if parameter.grad is None else parameter.grad.add_(new)


def add_product(parameter: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """Add `output_grad.T @ inputs` to an [outputs, inputs] weight's gradient. Both have a row per sample."""
    with _adding(parameter, output_grad, inputs) as flat:
        grad = flat.view(output_grad.shape[1], inputs.shape[1])
        if inputs.is_cuda and inputs.dtype != grad.dtype:
            torch.mm(output_grad.T, inputs, out_dtype=grad.dtype, out=grad)
        else:
            torch.mm(output_grad.T.to(grad.dtype), inputs.to(grad.dtype), out=grad)


@triton.jit(do_not_specialize=["parts", "width"])
def sums_kernel(
    grad: tl.tensor, sums: tl.tensor, parts: int, width: int, PARTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program owns COLUMNS columns of `sums` [parts, width], and writes their totals to `grad` [width].

    COLUMNS is small, so that many programs have loads in flight.
    """
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([PARTS, COLUMNS], tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        total += tl.load(sums + part * width + column[None, :], (part < parts) & (column < width), other=0.0)
    tl.store(grad + column, tl.sum(total, 0), column < width)


def add_sums(parameter: Tensor, partial_sums: Tensor) -> None:
    """Add the column totals of `partial_sums` [parts, n] to the gradient of a parameter of n elements.

    Kernels leave partial sums because atomics would add them in no fixed order.
    """
    with _adding(parameter, partial_sums) as grad:
        grid = (triton.cdiv(grad.numel(), COLUMNS),)
        sums_kernel[grid](grad, partial_sums, *partial_sums.shape, PARTS, COLUMNS, num_warps=8)
