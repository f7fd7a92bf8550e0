"""How the dense layers' backward passes add to their parameters' `grad`.

They do not hand these gradients to autograd. So the products land in float32, straight in the optimiser's
buffer, and run on a lane while backward goes on to the layer before.
"""

import torch
from torch import Tensor

from ctrflow.kernels import lanes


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


def add_sums(parameter: Tensor, partial_sums: Tensor) -> None:
    """[n] += the sum of [parts, n]. Kernels leave partial sums, as atomics would add them in any order."""
    if not parameter.requires_grad:
        return
    grad = _grad(parameter)
    with lanes.beside("weights", partial_sums):
        grad.add_(partial_sums.sum(0).view(grad.shape))


def _grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
