"""The default model's input layer as one autograd function: all that it derives from the embeddings.

A sample's row of `pooled` holds COUNT embeddings of DIM, and then each id's weight in the linear term for
each task. From it and the sample's numbers come the cross layers' input, the dot products of all pairs, and
the linear term. In torch these are some twenty passes over `pooled` and its gradient. Here each is one pass.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.dense import dot_interaction
from ctrflow.kernels.dense.accumulate import add_product
from ctrflow.kernels.dense.dot_interaction import load_pairs, store_pairs
from ctrflow.kernels.dense.row_blocks import by_rows

BLOCK = tl.constexpr(128)  # numbers or spare columns that a program takes at once


class Gains(NamedTuple):
    """The factors on the three paths from the tables."""

    embeddings: float
    pairs: float
    linear: float


class Shape(NamedTuple):
    """The sizes and gains that the kernels are compiled for."""

    COUNT: tl.constexpr
    DIM: tl.constexpr
    NUMBERS: tl.constexpr
    TASKS: tl.constexpr
    POOLED: tl.constexpr  # the width of `pooled`, with any spare columns
    X0: tl.constexpr  # the width of the cross layers' input
    PAIRS: tl.constexpr  # the width of the dot products
    SIDE: tl.constexpr  # COUNT and DIM, rounded up to a tile's sides
    COLUMNS: tl.constexpr
    EMBEDDING_GAIN: tl.constexpr
    PAIR_GAIN: tl.constexpr
    LINEAR_GAIN: tl.constexpr


@triton.jit
def _embedding_tile(shape: Shape) -> tuple[tl.tensor, ...]:
    """The [SIDE, COLUMNS] places of a sample's embeddings in its row, and the mask of those that exist."""
    vector, column = tl.arange(0, shape.SIDE)[:, None], tl.arange(0, shape.COLUMNS)[None, :]
    return vector * shape.DIM + column, (vector < shape.COUNT) & (column < shape.DIM)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["numbers"])
def inputs_kernel(
    pooled: tl.tensor, numbers: tl.tensor, weight: tl.tensor, x0: tl.tensor, dots: tl.tensor,
    linear: tl.tensor, stride: int, shape: Shape,
) -> None:  # fmt: skip
    """One program owns a sample, and writes its rows of `x0`, `dots` and `linear` [samples, TASKS].

    `x0` is the embeddings, the numbers and zeros. The rows of `numbers` are `stride` apart, and `weight` is
    [NUMBERS, TASKS].
    """
    sample, FLAT = tl.program_id(0).to(tl.int64), shape.COUNT * shape.DIM
    pooled, numbers, x0 = pooled + sample * shape.POOLED, numbers + sample * stride, x0 + sample * shape.X0
    at, live = _embedding_tile(shape)
    embeddings = tl.load(pooled + at, live, other=0.0)
    for task in tl.static_range(shape.TASKS):
        terms = tl.zeros([BLOCK], tl.float32)
        for start in range(0, max(shape.X0 - shape.COUNT * shape.DIM, shape.COUNT), BLOCK):
            nth = start + tl.arange(0, BLOCK)
            values = tl.load(numbers + nth, nth < shape.NUMBERS, other=0.0)
            terms += values * tl.load(weight + nth * shape.TASKS + task, nth < shape.NUMBERS, other=0.0)
            ids = tl.load(pooled + FLAT + nth * shape.TASKS + task, nth < shape.COUNT, other=0.0)
            terms += ids.to(tl.float32) * shape.LINEAR_GAIN
            if task == 0:
                tl.store(x0 + FLAT + nth, values, FLAT + nth < shape.X0)
        tl.store(linear + sample * shape.TASKS + task, tl.sum(terms))
    tl.store(x0 + at, embeddings.to(tl.float32) * shape.EMBEDDING_GAIN, live)
    square = tl.dot(embeddings, tl.trans(embeddings), input_precision="ieee") * shape.PAIR_GAIN
    store_pairs(dots + sample * shape.PAIRS, square, shape.COUNT, shape.PAIRS)


@triton.jit
def inputs_grad_kernel(
    pooled: tl.tensor, x0_grad: tl.tensor, dots_grad: tl.tensor, linear_grad: tl.tensor, out: tl.tensor,
    DOTS_STRIDE: tl.constexpr, shape: Shape,
) -> None:  # fmt: skip
    """One program owns a sample, and writes its row of `out`, which is the gradient of `pooled`."""
    sample, FLAT = tl.program_id(0).to(tl.int64), shape.COUNT * shape.DIM
    at, live = _embedding_tile(shape)
    embeddings = tl.load(pooled + sample * shape.POOLED + at, live, other=0.0)
    direct = tl.load(x0_grad + sample * shape.X0 + at, live, other=0.0).to(tl.float32)
    square = load_pairs(dots_grad + sample * DOTS_STRIDE, shape.COUNT, shape.SIDE)
    paired = tl.dot(square, embeddings, input_precision="ieee")
    out += sample * shape.POOLED
    tl.store(out + at, direct * shape.EMBEDDING_GAIN + paired * shape.PAIR_GAIN, live)
    for start in range(0, shape.POOLED - shape.COUNT * shape.DIM, BLOCK):
        nth = start + tl.arange(0, BLOCK)
        is_id = nth < shape.COUNT * shape.TASKS
        errors = tl.load(linear_grad + sample * shape.TASKS + nth % shape.TASKS, is_id, other=0.0)
        tl.store(out + FLAT + nth, errors * shape.LINEAR_GAIN, FLAT + nth < shape.POOLED)


def fits(count: int, dim: int) -> bool:
    """Whether one tile holds a sample's embeddings. In 16 bits, any GPU has the shared memory for that."""
    return count <= dot_interaction.MAX_VECTORS and dim <= dot_interaction.MAX_COLUMNS


class FusedInputs(torch.autograd.Function):
    """From `pooled`, float32 `numbers` and their linear weights, to x0, the dot products and the linear term.

    The numbers get no gradient. Backward adds to the weights' `grad` itself, as `accumulate` explains.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pooled: Tensor,
        numbers: Tensor,
        weight: Tensor,
        sizes: tuple[int, int, int, int],
        gains: Gains,
    ) -> tuple[Tensor, ...]:
        """`sizes` are the embeddings' count and dim, the number of tasks, and the width of x0."""
        (count, dim, tasks, width), pooled, numbers = sizes, pooled.contiguous(), by_rows(numbers)
        tile = dot_interaction.kernel_shape(count, dim, first=0)
        constants = (count, dim, numbers.shape[1], tasks, pooled.shape[1], width, tile["WIDTH"])
        ctx.shape = Shape(*map(tl.constexpr, (*constants, tile["SIDE"], tile["COLUMNS"], *gains)))
        ctx.weight, ctx.warps = weight, tile["num_warps"]
        x0, dots = (pooled.new_empty(len(pooled), columns) for columns in (width, tile["WIDTH"]))
        linear = numbers.new_empty(len(pooled), tasks)
        inputs_kernel[(len(pooled),)](
            pooled, numbers, weight, x0, dots, linear, numbers.stride(0), ctx.shape, num_warps=ctx.warps
        )
        ctx.save_for_backward(pooled, numbers)
        return x0, dots, linear

    @staticmethod
    def backward(
        ctx: Any, x0_grad: Tensor, dots_grad: Tensor, linear_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return the gradient of `pooled`."""
        pooled, numbers = ctx.saved_tensors
        grads = x0_grad.contiguous(), by_rows(dots_grad), linear_grad.contiguous()
        out = torch.empty_like(pooled)
        inputs_grad_kernel[(len(out),)](
            pooled, *grads, out, grads[1].stride(0), ctx.shape, num_warps=ctx.warps
        )
        if numbers.shape[1]:
            add_product(ctx.weight, numbers, grads[2])
        return out, None, None, None, None
