"""How the dense layers' backward passes add to their parameters' `grad`.

They do not hand these gradients to autograd. So the products land in float32, straight in the optimiser's
buffer, and run on a lane while backward goes on to the layer before.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.optim.flat import grad_home

PARTS, COLUMNS = 256, 16  # a tile of partial sums


@contextmanager
def _adding(parameter: Tensor, *inputs: Tensor) -> Iterator[Tensor]:
    """A tensor to fill, on the weights' lane. It is the gradient itself, unless there is one already."""
    with streams.beside("weights", *inputs):
        yield (new := grad_home(parameter) if parameter.grad is None else torch.empty_like(parameter))
        parameter.grad = new if parameter.grad is None else parameter.grad.add_(new)


def add_product(parameter: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """[outputs, inputs] += [batch, outputs]^T [batch, inputs]"""
    with _adding(parameter, output_grad, inputs) as grad:
        if inputs.is_cuda and inputs.dtype != grad.dtype:
            torch.mm(output_grad.T, inputs, out_dtype=grad.dtype, out=grad)
        else:
            torch.mm(output_grad.T.to(grad.dtype), inputs.to(grad.dtype), out=grad)


@triton.jit(do_not_specialize=["parts", "width"])
def sums_kernel(
    grad: tl.tensor, sums: tl.tensor, parts: int, width: int, PARTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program owns COLUMNS columns. They are few, so that many programs have loads in flight."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([PARTS, COLUMNS], tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        total += tl.load(sums + part * width + column[None, :], (part < parts) & (column < width), other=0.0)
    tl.store(grad + column, tl.sum(total, 0), column < width)


def add_sums(parameter: Tensor, partial_sums: Tensor) -> None:
    """[n] += the sum of [parts, n]. Kernels leave partial sums, as atomics would add them in any order."""
    with _adding(parameter, partial_sums) as grad:
        grid = (triton.cdiv(grad.numel(), COLUMNS),)
        sums_kernel[grid](grad, partial_sums, *partial_sums.shape, PARTS, COLUMNS, num_warps=8)
