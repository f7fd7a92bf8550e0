"""DLRM's interaction: the dot product of every pair of a sample's vectors.

A sample's COUNT vectors are its `bottom` (the bottom MLP's output), if there is one, and then those in
`pooled`. Its row of the output is the bottom, the pairs (1, 0), (2, 0), (2, 1) and so on, and zeros up to a
multiple of 8. Each kernel reads and writes a value once: neither the joined vectors nor the square matrix of
their products reach memory.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_VECTORS = 128  # the square matrix of their products must fit in one program's registers
MAX_COLUMNS = 128
TILE_PER_WARP = 4096


@triton.jit
def _read_vectors(
    bottom: tl.tensor, pooled: tl.tensor, vector: tl.tensor, column: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A [vectors, columns] tile of this program's sample, its places in `pooled`, and which lie there."""
    OWN: tl.constexpr = 0 if bottom is None else 1
    sample = tl.program_id(0).to(tl.int64)
    at = sample * (COUNT - OWN) * DIM + ((vector - OWN) * DIM + column)
    live = (vector >= OWN) & (vector < COUNT) & (column < DIM)
    values = tl.load(pooled + at, live, other=0.0)
    if bottom is not None:
        values = tl.where(
            vector == 0, tl.load(bottom + sample * DIM + column, column < DIM, other=0.0), values
        )
    return values, at, live


@triton.jit
def store_pairs(out: tl.tensor, square: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Write the lower triangle of COUNT vectors' `square` of products to `out`, and zeros up to WIDTH."""
    vector, other = tl.arange(0, square.shape[0])[:, None], tl.arange(0, square.shape[0])[None, :]
    tl.store(out + vector * (vector - 1) // 2 + other, square, (other < vector) & (vector < COUNT))
    padding = COUNT * (COUNT - 1) // 2 + tl.arange(0, 8)
    tl.store(out + padding, 0.0, padding < WIDTH)


@triton.jit
def load_pairs(pairs: tl.tensor, COUNT: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Read a value for each pair, in the order of `store_pairs`, as a symmetric [SIDE, SIDE] matrix."""
    vector, other = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    high, low = tl.maximum(vector, other), tl.minimum(vector, other)
    return tl.load(pairs + high * (high - 1) // 2 + low, (low < high) & (high < COUNT), other=0.0)


@triton.jit
def dot_kernel(
    bottom: tl.tensor, pooled: tl.tensor, out: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a sample, and writes its row of `out` [samples, WIDTH].

    It multiplies the sample's vectors by their transpose on the tensor cores, in a [SIDE, SIDE] tile, and
    stores the lower triangle.
    """
    out += tl.program_id(0).to(tl.int64) * WIDTH
    vector = tl.arange(0, SIDE)[:, None]
    dots = tl.zeros([SIDE, SIDE], tl.float32)
    for start in range(0, DIM, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values, _, _ = _read_vectors(bottom, pooled, vector, column, COUNT, DIM)
        dots = tl.dot(values, tl.trans(values), dots, input_precision="ieee")
        if bottom is not None:
            tl.store(out + column + 0 * vector, values, (vector == 0) & (column < DIM))
    FIRST: tl.constexpr = 0 if bottom is None else DIM
    store_pairs(out + FIRST, dots, COUNT, WIDTH - FIRST)


@triton.jit
def dot_grad_kernel(
    grad: tl.tensor, bottom: tl.tensor, pooled: tl.tensor, bottom_grad: tl.tensor, pooled_grad: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a sample, and writes its rows of `bottom_grad` and `pooled_grad`.

    It reads the pairs' gradients as a symmetric [SIDE, SIDE] matrix, so one product with the vectors gives
    all their gradients.
    """
    grad += tl.program_id(0).to(tl.int64) * WIDTH
    vector = tl.arange(0, SIDE)[:, None]
    square = load_pairs(grad + (0 if bottom is None else DIM), COUNT, SIDE)
    for start in range(0, DIM, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values, at, live = _read_vectors(bottom, pooled, vector, column, COUNT, DIM)
        result = tl.dot(square, values, input_precision="ieee").to(values.dtype)
        if bottom is not None:
            direct = tl.load(grad + column, column < DIM, other=0.0).to(tl.float32)
            own = bottom_grad + tl.program_id(0).to(tl.int64) * DIM + column + 0 * vector
            tl.store(own, result.to(tl.float32) + direct, (vector == 0) & (column < DIM))
        tl.store(pooled_grad + at, result, live)


@cache
def shared_bytes(device: torch.device) -> float:
    """The most shared memory that one program may use on a device. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return math.inf
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def fits(count: int, dim: int, element_bytes: int, limit: float) -> bool:
    """Whether the kernels can serve `count` vectors of `dim` within `limit` bytes of shared memory.

    That memory holds the square matrix and one tile of vectors, or three tiles if the kernel loops over them.
    """
    side, columns = _tile(count, dim)
    tiles = 3 if dim > columns else 1
    return count <= MAX_VECTORS and element_bytes * side * (side + tiles * columns) <= limit


def _tile(count: int, dim: int) -> tuple[int, ...]:
    return tuple(max(triton.next_power_of_2(size), 16) for size in (count, min(dim, MAX_COLUMNS)))


def kernel_shape(count: int, dim: int, first: int) -> dict[str, int]:
    """The constants of a launch for `count` vectors, whose dot products start in column `first`."""
    side, columns = _tile(count, dim)
    width = triton.cdiv(first + count * (count - 1) // 2, 8) * 8
    warps = max(side * max(side, columns) // TILE_PER_WARP, side // 16 if side > 32 else 1)
    return {"COUNT": count, "DIM": dim, "WIDTH": width, "SIDE": side, "COLUMNS": columns, "num_warps": warps}


class Dots(torch.autograd.Function):
    """The pairwise dot products as an autograd function."""

    @staticmethod
    def forward(ctx: Any, bottom: Tensor | None, pooled: Tensor, dim: int) -> Tensor:
        """`bottom` [batch, dim] or None, and `pooled` [batch, n * dim], give [batch, width].

        Both inputs must be contiguous, and of one type.
        """
        first = 0 if bottom is None else dim
        ctx.shape = kernel_shape((first + pooled.shape[1]) // dim, dim, first)
        out = pooled.new_empty(len(pooled), ctx.shape["WIDTH"])
        dot_kernel[(len(out),)](bottom, pooled, out, **ctx.shape)
        ctx.save_for_backward(bottom, pooled)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `bottom` and `pooled`."""
        grads = [None if given is None else torch.empty_like(given) for given in ctx.saved_tensors]
        dot_grad_kernel[(len(grad),)](grad.contiguous(), *ctx.saved_tensors, *grads, **ctx.shape)
        return *grads, None
