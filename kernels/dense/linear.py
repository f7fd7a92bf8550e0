"""A linear layer with its ReLU, and the layer that gives the logits. cuBLAS does the matrix products."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.dense.accumulate import add_product, add_sums
from ctrflow.kernels.dense.row_blocks import COLUMNS, ROWS, RowBlocks, by_rows, open_row_block, store_sums
from ctrflow.kernels.optim.flat import rounded


@triton.jit(do_not_specialize=["samples", "height"])
def relu_kernel(
    grad: tl.tensor, out: tl.tensor, passed: tl.tensor, sums: tl.tensor, samples: int, height: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a row block. It passes gradients back through the ReLU, and sums them for the bias.

    `grad` is [samples, WIDTH], with rows STRIDE apart. `out` is the layer's output, or None if it has no
    ReLU, and then `passed` is not written. Both jobs share one read of the gradients.
    """
    first, stop, column = open_row_block(samples, height, COLUMNS)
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
    """A linear layer with an optional ReLU: [batch, inputs] -> [batch, outputs], in the input's type.

    Backward adds to the parameters' `grad` itself, as `accumulate` explains.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        # `_addmm_activation` has cuBLAS apply the ReLU in the product's own kernel.
        product = torch._addmm_activation if relu else torch.addmm
        out = product(rounded(bias, x.dtype), x, rounded(weight, x.dtype).T)
        ctx.parameters = weight, bias
        ctx.save_for_backward(x, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out = ctx.saved_tensors
        weight, bias = ctx.parameters
        grad = by_rows(grad)
        passed = grad if out is None else torch.empty_like(out)  # the gradient before the ReLU
        blocks = RowBlocks.of(grad)
        sums = blocks.new_sums(grad)
        shape = (grad.stride(0), grad.shape[1], ROWS, COLUMNS)
        relu_kernel[blocks.grid](grad, out, passed, sums, len(grad), blocks.height, *shape)
        add_product(weight, passed, x)
        add_sums(bias, sums)
        return passed @ rounded(weight, x.dtype) if ctx.needs_input_grad[0] else None, None, None, None


@triton.jit(do_not_specialize=["samples"])
def logit_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, samples: int, TASKS: tl.constexpr,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns the logits of ROWS samples in one task.

    `x` is [samples, WIDTH], with rows STRIDE apart. `weight` is [TASKS, WIDTH], and `out` is
    [samples, TASKS]. cuBLAS would use a slow kernel for a product with so few columns, and would round the
    result to 16 bits.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    task = tl.program_id(1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + row * STRIDE + column, (row < samples) & (column < WIDTH), other=0.0)
        total += values.to(tl.float32) * tl.load(weight + task * WIDTH + column, column < WIDTH, other=0.0)
    tl.store(out + row * TASKS + task, tl.sum(total, 1, keep_dims=True) + tl.load(bias + task), row < samples)


@triton.jit(do_not_specialize=["samples", "height"])
def logit_grad_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, x_grad: tl.tensor, sums: tl.tensor,
    bias_sums: tl.tensor, samples: int, height: int, TASKS: tl.constexpr,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a row block in one task, and sums it into a part of that task's parameter gradients.

    `grad` is [samples, TASKS]. The parts go to `sums` [blocks down, TASKS, WIDTH] and `bias_sums`
    [blocks down, TASKS]. The first task's programs also write `x_grad` [samples, WIDTH], the input's
    gradient, which is a sum over all tasks.
    """
    first, stop, column = open_row_block(samples, height, COLUMNS)
    task = tl.program_id(2)
    weights = tl.load(weight + column, column < WIDTH, other=0.0)
    total, bias_total = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for start in range(first, stop, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live = (row < stop) & (column < WIDTH)
        errors = tl.load(grad + row * TASKS + task, row < stop, other=0.0)
        total += errors * tl.load(x + row * STRIDE + column, live, other=0.0).to(tl.float32)
        passed = errors * weights
        for other in tl.static_range(1, TASKS):
            other_errors = tl.load(grad + row * TASKS + other, row < stop, other=0.0)
            passed += other_errors * tl.load(weight + other * WIDTH + column, column < WIDTH, other=0.0)
        tl.store(x_grad + row * WIDTH + column, passed, live & (task == 0))
        bias_total += errors
    part = tl.program_id(1) * TASKS + task
    tl.store(sums + part * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)
    tl.store(bias_sums + part, tl.sum(bias_total), tl.program_id(0) == 0)


class Logits(torch.autograd.Function):
    """The linear layer from [batch, inputs] to [batch, tasks] logits.

    The logits are float32 for any input, since bfloat16 holds a logit of 5 only to within 0.03.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x, tasks = by_rows(x), len(weight)
        out = x.new_empty(len(x), tasks, dtype=torch.float32)
        shape = (x.stride(0), x.shape[1], ROWS, COLUMNS)
        logit_kernel[triton.cdiv(len(x), ROWS), tasks](x, weight, bias, out, len(x), tasks, *shape)
        ctx.parameters = weight, bias
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, bias = ctx.parameters
        grad, tasks = grad.contiguous(), len(weight)
        blocks = RowBlocks.of(x)
        x_grad = x.new_empty(x.shape)
        sums, bias_sums = blocks.new_sums(weight.view(1, -1)), blocks.new_sums(grad)
        shape = (tasks, x.stride(0), x.shape[1], ROWS, COLUMNS)
        logit_grad_kernel[(*blocks.grid, tasks)](
            grad, x, weight, x_grad, sums, bias_sums, len(x), blocks.height, *shape
        )
        add_sums(weight, sums)
        add_sums(bias, bias_sums)
        return x_grad, None, None
