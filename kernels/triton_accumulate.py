"""How the dense layers' backward passes add to their parameters' `grad`.

They do not hand these gradients to autograd. So the products land in float32, straight in the optimiser's
buffer, and run on a lane while backward goes on to the layer before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import lanes

PARTS, COLUMNS = 256, 16  # a tile of partial sums


def add_product(parameter: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """[outputs, inputs] += [batch, outputs]^T [batch, inputs]"""
    if not parameter.requires_grad:
        return
    grad = _grad(parameter)
    with lanes.beside("weights", output_grad, inputs):
        if inputs.is_cuda and inputs.dtype != grad.dtype:
            torch.addmm(grad, output_grad.T, inputs, out_dtype=grad.dtype, out=grad)
        else:
            grad.addmm_(output_grad.T.to(grad.dtype), inputs.to(grad.dtype))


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
    tl.store(grad + column, tl.load(grad + column, column < width) + tl.sum(total, 0), column < width)


def add_sums(parameter: Tensor, partial_sums: Tensor) -> None:
    """[n] += the sum of [parts, n]. Kernels leave partial sums, as atomics would add them in any order."""
    if not parameter.requires_grad:
        return
    grad = _grad(parameter)
    with lanes.beside("weights", partial_sums):
        grid = (triton.cdiv(grad.numel(), COLUMNS),)
        sums_kernel[grid](grad, partial_sums, *partial_sums.shape, PARTS, COLUMNS, num_warps=8)


def _grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
