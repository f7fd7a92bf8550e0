"""DIN's local activation unit and its weighted sum over a row's items, forward and backward.

For a candidate q and an item k, the unit's hidden layer is `PReLU(k W_k + (q * k) W_p + shift)`, where
`shift` holds the candidate's own term and the bias. Within a row, the first two terms are one product, `k
(W_k + q W_p)`, which halves the work. The hidden layer never reaches memory: backward computes it again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.attention.rows import item_tile, product, tile_side

MAX_WEIGHTS = 128 * 64  # in a tile of `Unit.item_weight`, of which backward holds several in registers
# The items in a tile, and the warps of a program.
FORWARD, BACKWARD = (32, 1), (16, 2)
PROGRAMS = 528  # of backward: four for each multiprocessor of an H100. Each leaves a sum of every gradient


class Unit(NamedTuple):
    """The unit's float32 parameters, or partial sums of their gradients, with a first axis of programs."""

    item_weight: Tensor  # [DIM, HIDDEN]
    product_weight: Tensor  # [DIM, HIDDEN]
    slopes: Tensor  # [HIDDEN]: PReLU's, below zero
    output_weight: Tensor  # [HIDDEN]
    output_bias: Tensor  # [1]


class Rows(NamedTuple):
    """One batch, or its gradients, which have no `starts` or `lengths`."""

    candidates: Tensor  # [batch, DIM]
    shifts: Tensor  # [batch, HIDDEN]
    items: Any  # [items, DIM]
    starts: Any = None  # [batch] int32
    lengths: Any = None  # [batch] int32


@triton.jit
def _load_vector(at: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """SIZE values as [TILE] float32, followed by zeros."""
    return tl.load(at + tl.arange(0, TILE), tl.arange(0, TILE) < SIZE, other=0.0).to(tl.float32)


@triton.jit
def _store_vector(at: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(at + tl.arange(0, values.shape[0]), values, tl.arange(0, values.shape[0]) < SIZE)


@triton.jit
def _weight_tile(
    DIM: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The [WIDTH, UNITS] places in a [DIM, HIDDEN] weight, and their mask."""
    column, hidden = tl.arange(0, WIDTH)[:, None], tl.arange(0, UNITS)[None, :]
    return column * HIDDEN + hidden, (column < DIM) & (hidden < HIDDEN)


@triton.jit
def activation_kernel(
    rows: Rows, unit: Unit, out: tl.tensor, DIM: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    UNITS: tl.constexpr, ITEMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a row of `out` [batch, DIM], and goes through the row's items ITEMS at a time."""
    row = tl.program_id(0).to(tl.int64)
    start, length = tl.load(rows.starts + row), tl.load(rows.lengths + row)
    candidate = _load_vector(rows.candidates + row * DIM, DIM, WIDTH)[:, None]
    shift = _load_vector(rows.shifts + row * HIDDEN, HIDDEN, UNITS)[None, :]
    at, exists = _weight_tile(DIM, HIDDEN, WIDTH, UNITS)
    weight = tl.load(unit.item_weight + at, exists, 0.0) + candidate * tl.load(
        unit.product_weight + at, exists, 0.0
    )
    weight = weight.to(rows.items.dtype.element_ty)
    above = _load_vector(unit.output_weight, HIDDEN, UNITS)[None, :]
    below, bias = above * _load_vector(unit.slopes, HIDDEN, UNITS)[None, :], tl.load(unit.output_bias)
    sums = tl.zeros([ITEMS, WIDTH], tl.float32)
    for done in range(0, length, ITEMS):
        places, live = item_tile(start + done, length - done, DIM, ITEMS, WIDTH)
        items = tl.load(rows.items + places, live, other=0.0)
        hidden = product(items, weight, None) + shift
        sums += items * (tl.sum(hidden * tl.where(hidden > 0, above, below), 1) + bias)[:, None]
    _store_vector(out + row * DIM, tl.sum(sums, 0), DIM)


@triton.jit(do_not_specialize=["batch"])
def activation_grad_kernel(
    rows: Rows, unit: Unit, out_grad: tl.tensor, grads: Rows, parts: Unit, batch: int, DIM: tl.constexpr,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr, ITEMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns every n-th row, and writes those rows' parts of `grads`.

    It sums the parameters' gradients over its rows in registers, and leaves them in its slice of `parts`. So
    all sums have a fixed order, and results repeat bit for bit.
    """
    program = tl.program_id(0)
    kind: tl.constexpr = rows.items.dtype.element_ty
    at, exists = _weight_tile(DIM, HIDDEN, WIDTH, UNITS)
    item_weight = tl.load(unit.item_weight + at, exists, 0.0)
    product_weight = tl.load(unit.product_weight + at, exists, 0.0)
    above, slopes = _load_vector(unit.output_weight, HIDDEN, UNITS), _load_vector(unit.slopes, HIDDEN, UNITS)
    below, bias = above * slopes, tl.load(unit.output_bias)
    item_sums, product_sums = tl.zeros([WIDTH, UNITS], tl.float32), tl.zeros([WIDTH, UNITS], tl.float32)
    # Each item's weight's gradient times its hidden layer: all of it, and its part below zero.
    whole_sums, low_sums = tl.zeros([ITEMS, UNITS], tl.float32), tl.zeros([ITEMS, UNITS], tl.float32)
    bias_sums = tl.zeros([ITEMS], tl.float32)
    for row in range(program, batch, tl.num_programs(0)):
        start, length = tl.load(rows.starts + row), tl.load(rows.lengths + row)
        candidate = _load_vector(rows.candidates + row * DIM, DIM, WIDTH)[:, None]
        shift = _load_vector(rows.shifts + row * HIDDEN, HIDDEN, UNITS)[None, :]
        error = _load_vector(out_grad + row * DIM, DIM, WIDTH)[None, :]
        weight = (item_weight + candidate * product_weight).to(kind)
        weight_grad, shift_sums = tl.zeros([WIDTH, UNITS], tl.float32), tl.zeros([ITEMS, UNITS], tl.float32)
        for done in range(0, length, ITEMS):
            places, live = item_tile(start + done, length - done, DIM, ITEMS, WIDTH)
            items = tl.load(rows.items + places, live, other=0.0)
            hidden = product(items, weight, None) + shift
            gains = tl.where(hidden > 0, above[None, :], below[None, :])
            shares, share_grads = tl.sum(hidden * gains, 1) + bias, tl.sum(items * error, 1)
            hidden_grads = share_grads[:, None] * gains
            whole_sums += share_grads[:, None] * hidden
            low_sums += share_grads[:, None] * tl.minimum(hidden, 0.0)
            bias_sums, shift_sums = bias_sums + share_grads, shift_sums + hidden_grads
            weight_grad = product(tl.trans(items), hidden_grads.to(kind), weight_grad)
            tl.store(
                grads.items + places, product(hidden_grads, tl.trans(weight), shares[:, None] * error), live
            )
        _store_vector(grads.candidates + row * DIM, tl.sum(weight_grad * product_weight, 1), DIM)
        _store_vector(grads.shifts + row * HIDDEN, tl.sum(shift_sums, 0), HIDDEN)
        item_sums, product_sums = item_sums + weight_grad, product_sums + candidate * weight_grad
    whole, low = tl.sum(whole_sums, 0), tl.sum(low_sums, 0)
    first = program * (2 * (DIM + 1) * HIDDEN + 1)  # the parts of one program lie together
    tl.store(parts.item_weight + first + at, item_sums, exists)
    tl.store(parts.product_weight + first + at, product_sums, exists)
    _store_vector(parts.slopes + first, low * above, HIDDEN)
    _store_vector(parts.output_weight + first, whole + low * (slopes - 1), HIDDEN)
    tl.store(parts.output_bias + first, tl.sum(bias_sums))


def fits(dim: int, hidden: int) -> bool:
    """Whether the kernels take a unit of this size."""
    return tile_side(dim) * tile_side(hidden) <= MAX_WEIGHTS


def _shape(unit: Unit, items: int, warps: int) -> dict[str, int]:
    """The kernels' keyword arguments. A unit of over 2,048 weights gets more than `warps`."""
    dim, hidden = unit.item_weight.shape
    width, units = tile_side(dim), tile_side(hidden)
    sizes = {"DIM": dim, "HIDDEN": hidden, "WIDTH": width, "UNITS": units, "ITEMS": items}
    return sizes | {"num_warps": min(warps * max(width * units // 2048, 1), 8), "num_stages": 1}


class LocalActivation(torch.autograd.Function):
    """The weighted sum of each row's items, as an autograd function."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        """The fields of `Rows` and then those of `Unit` give [batch, dim], in the items' type."""
        tensors = tuple(tensor.contiguous() for tensor in tensors)
        rows, unit = Rows(*tensors[:5]), Unit(*tensors[5:])
        out = rows.items.new_empty(rows.candidates.shape)
        activation_kernel[(len(out),)](rows, unit, out, **_shape(unit, *FORWARD))
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of all float arguments. An item that no row has gets zeros."""
        rows, unit = Rows(*ctx.saved_tensors[:5]), Unit(*ctx.saved_tensors[5:])
        grads = Rows(
            torch.empty_like(rows.candidates), torch.empty_like(rows.shifts), torch.zeros_like(rows.items)
        )
        sizes = [parameter.numel() for parameter in unit]
        parts = unit.slopes.new_empty(min(len(grad), PROGRAMS), sum(sizes))
        activation_grad_kernel[(len(parts),)](
            rows, unit, grad.contiguous(), grads, Unit(*parts.split(sizes, 1)), len(grad),
            **_shape(unit, *BACKWARD),
        )  # fmt: skip
        totals = zip(parts.sum(0).split(sizes), unit, strict=True)
        return *grads, *(total.view_as(parameter) for total, parameter in totals)
