"""A linear layer with its ReLU, and the layer that gives one logit. cuBLAS does the matrix products."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.dense.accumulate import add_product, add_sums
from ctrflow.kernels.dense.row_blocks import COLUMNS, ROWS, Strips, by_rows, open_strip, store_sums
from ctrflow.kernels.optim.flat import rounded


@triton.jit(do_not_specialize=["samples", "height"])
def relu_kernel(
    grad: tl.tensor, out: tl.tensor, passed: tl.tensor, sums: tl.tensor, samples: int, height: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program passes a strip of gradients back through the ReLU, and sums it for the bias on the way."""
    first, stop, column = open_strip(samples, height, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, stop, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live = (row < stop) & (column < WIDTH)
        values = tl.load(grad + row * STRIDE + column, live, other=0.0).to(tl.float32)
        if out is not None:
            is_on = tl.load(out + row * WIDTH + column, live, other=0.0).to(tl.float32) > 0
            values = tl.where(is_on, values, 0.0)
            tl.store(passed + row * WIDTH + column, values, live)
        total += values
    store_sums(sums, column, WIDTH, total)


class Linear(torch.autograd.Function):
    """[batch, inputs] -> [batch, outputs], in the type of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        product = torch._addmm_activation if relu else torch.addmm  # the first has the ReLU in its epilogue
        out = product(rounded(bias, x.dtype), x, rounded(weight, x.dtype).T)
        ctx.parameters = weight, bias
        ctx.save_for_backward(x, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, out), (weight, bias), grad = ctx.saved_tensors, ctx.parameters, by_rows(grad)
        strips, passed = Strips.of(grad), grad if out is None else torch.empty_like(out)
        sums, shape = strips.new_sums(grad), (grad.stride(0), grad.shape[1], ROWS, COLUMNS)
        relu_kernel[strips.grid](grad, out, passed, sums, len(grad), strips.height, *shape)
        add_product(weight, passed, x)
        add_sums(bias, sums)
        return passed @ rounded(weight, x.dtype) if ctx.needs_input_grad[0] else None, None, None, None


@triton.jit(do_not_specialize=["samples"])
def logit_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, samples: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns ROWS samples. A product with one column would leave cuBLAS's fast kernels."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + row * STRIDE + column, (row < samples) & (column < WIDTH), other=0.0)
        total += values.to(tl.float32) * tl.load(weight + column, column < WIDTH, other=0.0)
    tl.store(out + row, tl.sum(total, 1, keep_dims=True) + tl.load(bias), row < samples)


@triton.jit(do_not_specialize=["samples", "height"])
def logit_grad_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, x_grad: tl.tensor, sums: tl.tensor,
    bias_sums: tl.tensor, samples: int, height: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes a strip of the input's gradient, and sums its share of the weight's."""
    first, stop, column = open_strip(samples, height, COLUMNS)
    weights = tl.load(weight + column, column < WIDTH, other=0.0)
    total, bias_total = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for start in range(first, stop, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live, errors = (row < stop) & (column < WIDTH), tl.load(grad + row, row < stop, other=0.0)
        total += errors * tl.load(x + row * STRIDE + column, live, other=0.0).to(tl.float32)
        tl.store(x_grad + row * WIDTH + column, errors * weights, live)
        bias_total += errors
    store_sums(sums, column, WIDTH, total)
    tl.store(bias_sums + tl.program_id(1), tl.sum(bias_total), tl.program_id(0) == 0)


class Logit(torch.autograd.Function):
    """[batch, inputs] -> [batch, 1], in float32: bfloat16 would round a logit of 5 to the nearest 0.03."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = by_rows(x)
        out, shape = x.new_empty(len(x), 1, dtype=torch.float32), (x.stride(0), x.shape[1], ROWS, COLUMNS)
        logit_kernel[(triton.cdiv(len(x), ROWS),)](x, weight, bias, out, len(x), *shape)
        ctx.parameters = weight, bias
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, bias), grad = ctx.saved_tensors, ctx.parameters, grad.contiguous()
        strips, x_grad = Strips.of(x), x.new_empty(x.shape)
        sums, shape = strips.new_sums(x), (x.stride(0), x.shape[1], ROWS, COLUMNS)
        bias_sums = strips.new_sums(grad)
        logit_grad_kernel[strips.grid](
            grad, x, weight, x_grad, sums, bias_sums, len(x), strips.height, *shape
        )
        add_sums(weight, sums)
        add_sums(bias, bias_sums)
        return x_grad, None, None
