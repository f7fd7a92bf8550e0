"""How the backward kernels read the sorted entries of a `LookupOrder`."""

import triton
import triton.language as tl

from ctrflow.kernels.embedding.layout import MAX_ROWS
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton.rows import aligned

NO_ROW = tl.constexpr(MAX_ROWS)  # the id of padding, which sorts last


@triton.jit
def row_at(order: LookupOrder, at: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The table row of the sorted lookup `at`: the upper half of its entry. NO_ROW unless it `exists`."""
    return tl.load(order.entries.to(tl.pointer_type(tl.int32)) + 2 * at + 1, exists, other=NO_ROW)


@triton.jit
def payload_at(order: LookupOrder, at: tl.tensor) -> tl.tensor:
    """The payload of the sorted lookup `at`: the lower half of its entry. That of padding is 0."""
    return tl.load(order.entries.to(tl.pointer_type(tl.uint32)) + 2 * at)


@triton.jit
def load_entries(
    order: LookupOrder, first: tl.tensor, goes_on: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], ...]:
    """The payloads of DEPTH lookups from `first`, and the row of the lookup that follows each.

    `goes_on` says whether the table has a lookup after the last of them.
    """
    payloads, following = (), ()  # type: tuple, tuple
    for nth in tl.static_range(DEPTH):
        payloads += (payload_at(order, first + nth),)
        following += (row_at(order, first + nth + 1, goes_on if nth == DEPTH - 1 else True),)
    return payloads, following


@triton.jit
def open_chunk(order: LookupOrder, start: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the table of the lookups from `start`, the row of the lookup before, and the table's end.

    The table is -1 if there is nothing to do: the batch had a fault, or only padding is left. The row is
    NO_ROW at the start of a table. The end is a position in `order.entries`.
    """
    table, fault = tl.load(order.tile_table + start // TILE), tl.load(order.fault)
    row, before = row_at(order, start, True), row_at(order, start - 1, start > 0)
    table = tl.where((fault == 0) & (row != NO_ROW), table, -1)
    first = tl.load(order.spans + 2 * table, table >= 0, other=0) * TILE
    stop = tl.load(order.spans + 2 * table + 1, table >= 0, other=0) * TILE
    return table, tl.where(start > first, before, NO_ROW), stop


@triton.jit
def read_gradients(
    order: LookupOrder, grad: tl.tensor, weights: tl.tensor, payload: tl.tensor, live: tl.tensor,
    dim: tl.tensor, UNIT: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The [n, WIDTH] float32 gradients of [n, 1] payloads, times their weights and their means' factors.

    Padding is not `live`. It reads the start of `grad`, which saves a mask.
    """
    source, column = payload, tl.arange(0, WIDTH)[None, :]
    if order.details is not None:
        halves = order.details.to(tl.pointer_type(tl.uint32)) + 2 * payload.to(tl.int64)
        factor = tl.load(halves, live, other=0).to(tl.float32, bitcast=True)
        source = tl.load(halves + 1, live, other=0)
        if weights is not None:
            factor *= tl.load(weights + payload.to(tl.int64))
    start = source.to(tl.int64) * UNIT
    if UNIT % ALIGN:
        start = aligned(start, ALIGN)
    # Give a thread as many columns of a gradient as it has of a table row. Otherwise it would load eight
    # 16-bit values at once, and the sums would have to be shuffled between threads.
    values = tl.load(grad + tl.max_contiguous(start + column, [1, ALIGN]), column < dim, other=0.0).to(
        tl.float32
    )
    if order.details is not None:
        values *= factor
    return values
