"""Backward with the optimiser step, in Triton.

Sorting the lookups by row makes each row's gradients one run. A run is summed in a fixed order and its
row is written once, so there are no atomics and results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.layout import Lookups, Step, Storage
from ctrflow.kernels.triton_forward import describe, tile_shape

PIECE = 64  # sorted lookups that the first kernel sums ahead, when they all hit one row


@triton.jit
def _gradients(
    grad: tl.tensor,
    lookup_bag: tl.tensor,
    lookup_scale: tl.tensor,
    lookup: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    in_row: tl.tensor,
    batch: int,
    width: int,
) -> tl.tensor:
    """What each of these lookups adds to its row's gradient: [lookups, DIM], zero where not live."""
    sample = (tl.load(lookup_bag + lookup, live, other=0) % batch).to(tl.int64)
    scale = tl.load(lookup_scale + lookup, live, other=0.0)
    return (
        tl.load(grad + sample[:, None] * width + column, live[:, None] & in_row, other=0.0) * scale[:, None]
    )


@triton.jit(do_not_specialize=["batch"])
def piece_kernel(
    description: tl.tensor,
    grad: tl.tensor,
    sorted_row: tl.tensor,
    order: tl.tensor,
    lookup_bag: tl.tensor,
    lookup_scale: tl.tensor,
    fault: tl.tensor,
    pieces: tl.tensor,
    batch: int,
    width: int,
    PIECE: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program owns PIECE sorted lookups, and sums them into `pieces` [count // PIECE, DIM] if they
    share a row. A hot id is thus summed by many programs at once, not by one lane in a long loop.
    """
    piece = tl.program_id(0).to(tl.int64)
    start = piece * PIECE
    if (tl.load(fault) == 0) & (tl.load(sorted_row + start) == tl.load(sorted_row + start + PIECE - 1)):
        table = tl.load(lookup_bag + tl.load(order + start)) // batch
        _, dim, _, _, _, first_column = describe(description, table)
        column = tl.arange(0, DIM)[None, :]
        live = tl.full([LANES], 1, tl.int1)
        total = tl.zeros([LANES, DIM], tl.float32)
        for done in range(0, PIECE, LANES):
            lookup = tl.load(order + start + done + tl.arange(0, LANES))
            total += _gradients(
                grad,
                lookup_bag,
                lookup_scale,
                lookup,
                live,
                first_column + column,
                column < dim,
                batch,
                width,
            )
        tl.store(pieces + piece * DIM + tl.arange(0, DIM), tl.sum(total, 0))


@triton.jit(do_not_specialize=["batch", "count"])
def update_kernel(
    description: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,
    grad: tl.tensor,
    sorted_row: tl.tensor,
    order: tl.tensor,
    run_stop: tl.tensor,
    lookup_bag: tl.tensor,
    lookup_scale: tl.tensor,
    fault: tl.tensor,
    pieces: tl.tensor,
    batch: int,
    count: int,
    width: int,
    lr: float,
    eps: float,
    ADAGRAD: tl.constexpr,
    PIECE: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program looks at LANES sorted lookups; a lane that holds the first of a run owns that row.

    The lane walks its run, a lookup or a whole piece at a turn, with the sum in registers. It then reads
    and writes the row once. No gradient the size of a table, or of all lookups, is ever stored.
    """
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    usable = (at < count) & (tl.load(fault) == 0)
    row = tl.load(sorted_row + at, usable, other=0).to(tl.int64)
    owner = usable & (row != tl.load(sorted_row + at - 1, usable & (at > 0), other=-1))
    stop = tl.load(run_stop + at, owner, other=0)
    table = tl.load(lookup_bag + tl.load(order + at, owner, other=0), owner, other=0) // batch
    _, dim, _, first_element, first_row, first_column = describe(description, table)
    column = tl.arange(0, DIM)[None, :]
    in_row = column < dim[:, None]

    total = tl.zeros([LANES, DIM], tl.float32)
    while tl.max(stop - at) > 0:
        whole = (at % PIECE == 0) & (at + PIECE <= stop)
        single = (at < stop) & ~whole
        lookup = tl.load(order + at, single, other=0)
        total += _gradients(
            grad,
            lookup_bag,
            lookup_scale,
            lookup,
            single,
            first_column[:, None] + column,
            in_row,
            batch,
            width,
        )
        total += tl.load(pieces + (at // PIECE)[:, None] * DIM + column, whole[:, None] & in_row, other=0.0)
        at += tl.where(whole, PIECE, 1)

    if ADAGRAD:
        square = tl.load(squares + row, owner, other=0.0) + tl.sum(total * total, 1) / dim.to(tl.float32)
        tl.store(squares + row, square, owner)
        total /= (tl.sqrt(square) + eps)[:, None]
    target = weight + (first_element + (row - first_row) * dim)[:, None] + column
    owned = owner[:, None] & in_row
    tl.store(target, tl.load(target, owned, other=0.0) - lr * total, owned)


def update(storage: Storage, lookups: Lookups, grad: Tensor, step: Step) -> None:
    (batch, width), count = grad.shape, len(lookups.row)
    lanes, dim = tile_shape(storage.layout)
    sorted_row, order = lookups.row.sort(stable=True)
    run_stop = torch.searchsorted(sorted_row, sorted_row, right=True)
    pieces = grad.new_empty(count // PIECE, dim)
    shared = (lookups.bag, lookups.scale, lookups.fault, pieces, batch)
    if len(pieces):
        piece_kernel[(len(pieces),)](
            storage.description, grad, sorted_row, order, *shared, width, PIECE=PIECE, LANES=lanes, DIM=dim
        )
    update_kernel[(triton.cdiv(count, lanes),)](
        storage.description, storage.weight, storage.squares, grad, sorted_row, order, run_stop, *shared,
        count, width, step.lr, step.eps,
        ADAGRAD=step.optimizer == "rowwise_adagrad", PIECE=PIECE, LANES=lanes, DIM=dim,
    )  # fmt: skip
