"""How the backward kernels read a plan's sorted entries."""

import triton
import triton.language as tl

from ctrflow.kernels.embedding.layout import MAX_ROWS
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton.rows import aligned

NO_ROW = tl.constexpr(MAX_ROWS)  # the id of padding, which sorts last


@triton.jit
def row_at(plan: LookupOrder, at: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The row of a sorted lookup: the upper half of its entry."""
    return tl.load(plan.entries.to(tl.pointer_type(tl.int32)) + 2 * at + 1, exists, other=NO_ROW)


@triton.jit
def open_chunk(plan: LookupOrder, start: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The table of the lookups from `start`, its row just before them, and where its lookups stop.

    The table is -1 if there is nothing to do.
    """
    table, fault = tl.load(plan.tile_table + start // TILE), tl.load(plan.fault)
    row, before = row_at(plan, start, True), row_at(plan, start - 1, start > 0)
    table = tl.where((fault == 0) & (row != NO_ROW), table, -1)
    first = tl.load(plan.spans + 2 * table, table >= 0, other=0) * TILE
    stop = tl.load(plan.spans + 2 * table + 1, table >= 0, other=0) * TILE
    return table, tl.where(start > first, before, NO_ROW), stop


@triton.jit
def read_gradients(
    plan: LookupOrder, grad: tl.tensor, weights: tl.tensor, entry: tl.tensor, dim: tl.tensor,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[n, 1] entries -> [n, WIDTH] float32 gradients of the rows that they read."""
    live, source, column = (entry >> 32) != NO_ROW, entry.to(tl.int32), tl.arange(0, WIDTH)[None, :]
    if plan.details is not None:
        detail = tl.load(plan.details + source, live, other=0)
        factor = detail.to(tl.int32).to(tl.float32, bitcast=True)
        if weights is not None:
            factor *= tl.load(weights + source, live, other=0.0)
        source = (detail >> 32).to(tl.int32)
    start = source.to(tl.int64) * UNIT
    if UNIT % ALIGN:
        start = aligned(start, ALIGN)
    # A thread takes as many columns as it does of a row. With 8 of 16 bits, sums would go through shuffles.
    values = tl.load(
        grad + tl.max_contiguous(start + column, [1, ALIGN]), live & (column < dim), other=0.0
    ).to(tl.float32)
    if plan.details is not None:
        values *= factor
    return values
