"""Backward in Triton: sum the gradients of each row's run of sorted lookups, and step the row once.

Every sum has a fixed order and every row one writer, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import triton_tiles as tiles
from ctrflow.kernels.layout import Layout
from ctrflow.kernels.plan import Plan, tile_size
from ctrflow.kernels.records import Batch, Kept, Store
from ctrflow.kernels.triton_rows import aligned, read_rows, table_line
from ctrflow.kernels.triton_sort import NO_ROW
from ctrflow.kernels.triton_update import fetch, read_rates, tick, update


@triton.jit
def _row_at(plan: Plan, at: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The row of a sorted lookup: the upper half of its entry."""
    return tl.load(plan.entries.to(tl.pointer_type(tl.int32)) + 2 * at + 1, exists, other=NO_ROW)


@triton.jit
def _chunk(plan: Plan, start: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The table of the lookups from `start`, the row just before them, and where that table's lookups stop.

    The table is -1 if there is nothing to do.
    """
    table, fault = tl.load(plan.tile_table + start // TILE), tl.load(plan.fault)
    row, before = _row_at(plan, start, True), _row_at(plan, start - 1, start > 0)
    table = tl.where((fault == 0) & (row != NO_ROW), table, -1)
    first = tl.load(plan.spans + 2 * table, table >= 0, other=0) * TILE
    stop = tl.load(plan.spans + 2 * table + 1, table >= 0, other=0) * TILE
    return table, tl.where(start > first, before, NO_ROW), stop


@triton.jit
def _gradients(
    plan: Plan,
    grad: tl.tensor,
    entry: tl.tensor,
    dim: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """[n, 1] entries -> [n, WIDTH] gradients of the rows that they read, before any per-sample weight."""
    live, source, column = (entry >> 32) != NO_ROW, entry.to(tl.int32), tl.arange(0, WIDTH)[None, :]
    if plan.details is not None:
        detail = tl.load(plan.details + source, live, other=0)
        source = (detail >> 32).to(tl.int32)
    start = source.to(tl.int64) * UNIT
    if UNIT % ALIGN:
        start = aligned(start, ALIGN)
    values = tl.load(grad + start + column, live & (column < dim), other=0.0).to(tl.float32)
    if plan.details is not None:
        values *= detail.to(tl.int32).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _keep(
    kept: Kept, stride: tl.tensor, slot: tl.tensor, key: tl.tensor, live: tl.tensor, sums: tl.tensor
) -> None:
    column = tl.arange(0, sums.shape[1])[None, :]
    tl.store(kept.keys + slot, key, live)
    tl.store(kept.sums + slot * stride + column, sums, live & (column < stride))
    tl.store(kept.squares + slot, tl.sum(sums * sums, 1, keep_dims=True), live)


@triton.jit
def _add_within_run(row_a: tl.tensor, a: tl.tensor, row_b: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, ...]:
    return row_b, tl.where(row_a == row_b, a + b, b)


@triton.jit(do_not_specialize=["chunk", "narrowest", "widest"], do_not_specialize_on_alignment=["weights"])
def sum_kernel(
    store: Store,
    plan: Plan,
    kept: Kept,
    edges: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    chunk: int,
    narrowest: int,
    widest: int,
    MAX_DIM: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One program, a single warp, owns `chunk` sorted lookups, and steps each row whose run lies within them.

    All programs have the same work however skewed the ids are. Each turn loads ROWS gradients, together
    with the table rows whose runs end among them, and sums the runs with a scan in registers. The sums
    of runs that cross the chunk's ends go to `edges` [chunks, 2, MAX_DIM].
    """
    program = tl.program_id(0).to(tl.int64)
    start = program * chunk
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    entry = tl.load(plan.entries + start + lane)
    number, before, stop = _chunk(plan, start, TILE)
    table = table_line(store, tl.maximum(number, 0), ALIGN)
    if (number < 0) | (table.dim < narrowest) | (table.dim > widest):
        return
    rates = read_rates(store)
    head = edges + 2 * program * MAX_DIM + column
    is_last = tl.where(start + chunk < stop, -1, chunk - 1)
    entries = plan.entries + start + lane
    carry = tl.zeros([1, WIDTH], tl.float32)
    for done in range(0, chunk, ROWS):
        row = (entry >> 32).to(tl.int32)
        sums = _gradients(plan, grad, entry, table.dim, UNIT, WIDTH, ALIGN)
        if weights is not None:
            sums *= tl.load(weights + entry.to(tl.int32), row != NO_ROW, other=0.0)
        ends = row != _row_at(plan, start + done + lane + 1, done + lane != is_last)
        owned = ends & (row != before)
        if kept is None:
            fetched = fetch(store, table, row, owned, RULE, WIDTH)
        entry = tl.load(entries + done + ROWS, done + ROWS < chunk, other=0)

        sums = tl.where(lane == 0, sums + carry, sums)
        _, sums = tl.associative_scan((tl.broadcast_to(row, sums.shape), sums), 0, _add_within_run)
        carry = tl.sum(tl.where((lane == ROWS - 1) & ~ends, sums, 0.0), 0, keep_dims=True)
        if tl.max(ends.to(tl.int32)) > 0:
            tl.store(head + 0 * lane, sums, ends & ~owned & (column < table.dim))
            if kept is None:
                update(store, rates, table, row, owned, fetched, sums, RULE)
            else:
                _keep(kept, MAX_DIM, start + done + lane, number << 32 | row, owned, sums)
    last = _row_at(plan, start + chunk - 1, True)
    if (last != NO_ROW) & (last == _row_at(plan, start + chunk, is_last < 0)):
        tl.store(head + tl.where(last == before, 0, MAX_DIM), carry, column < table.dim)


@triton.jit
def _sum_heads(
    plan: Plan, heads: tl.tensor, exists: tl.tensor, row: tl.tensor, first: tl.tensor, near: tl.tensor, stop: tl.tensor, chunk: int, MAX_DIM: tl.constexpr, FOLD: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The sum of `row`'s heads: those of `near` chunks from `first`, and then that of every FOLD-th chunk."""
    nth = tl.arange(0, ROWS)[:, None]
    later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
    same = _row_at(plan, later * chunk, later * chunk < stop) == row
    total = tl.zeros(heads.shape, tl.float32)
    while tl.max(same.to(tl.int32)) > 0:
        found = tl.load(heads + 2 * later * MAX_DIM, same & exists, other=0.0)
        nth += ROWS
        later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
        same = _row_at(plan, later * chunk, later * chunk < stop) == row
        total += tl.sum(found, 0, keep_dims=True)
    return total


@triton.jit(do_not_specialize=["chunk"])
def fold_kernel(
    store: Store, plan: Plan, edges: tl.tensor, chunk: int, MAX_DIM: tl.constexpr, TILE: tl.constexpr, FOLD: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr
) -> None:
    """One program owns FOLD chunks. If a run comes into them from before, it sums that run's heads into the first.

    So the run of a very popular id is not left to one program.
    """
    first = tl.program_id(0).to(tl.int64) * FOLD
    number, row, stop = _chunk(plan, first * chunk, TILE)
    if (number >= 0) & (row == _row_at(plan, first * chunk, True)):
        column = tl.arange(0, WIDTH)[None, :]
        exists, stop = column < table_line(store, number, ALIGN).dim, tl.minimum(stop, (first + FOLD) * chunk)
        total = _sum_heads(plan, edges + column, exists, row, first, FOLD, stop, chunk, MAX_DIM, FOLD, ROWS)
        tl.store(edges + 2 * first * MAX_DIM + column, total, exists)


@triton.jit(do_not_specialize=["chunk"])
def edge_kernel(
    store: Store,
    plan: Plan,
    kept: Kept,
    edges: tl.tensor,
    chunk: int,
    MAX_DIM: tl.constexpr,
    TILE: tl.constexpr,
    FOLD: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One program finishes the run, if any, that starts in its chunk and goes on into later ones."""
    program = tl.program_id(0).to(tl.int64)
    end = (program + 1) * chunk
    row = _row_at(plan, end - 1, True)
    number, before, stop = _chunk(plan, end - chunk, TILE)
    if (number < 0) | (row == NO_ROW) | (row == before):
        return
    if row != _row_at(plan, end, end < stop):
        return
    table = table_line(store, number, ALIGN)
    column, near = tl.arange(0, WIDTH)[None, :], (FOLD - 1 - program % FOLD).to(tl.int32)
    total = tl.load(edges + (2 * program + 1) * MAX_DIM + column, column < table.dim, other=0.0)
    rows, live = tl.full([1, 1], row, tl.int32), tl.full([1, 1], True, tl.int1)
    if kept is None:
        fetched = fetch(store, table, rows, live, RULE, WIDTH)
    total += _sum_heads(plan, edges + column, column < table.dim, row, program + 1, near, stop, chunk, MAX_DIM, FOLD, ROWS)
    if kept is None:
        update(store, read_rates(store), table, rows, live, fetched, total, RULE)
    else:
        _keep(kept, MAX_DIM, tl.full([1, 1], end - 1, tl.int64), number << 32 | rows, live, total)


@triton.jit
def weight_kernel(
    store: Store,
    plan: Plan,
    grad: tl.tensor,
    out: tl.tensor,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One program gives ROWS per-sample weights their gradients. In sorted order, equal rows hit the cache."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    number, _, _ = _chunk(plan, start, TILE)
    if number >= 0:
        table, entry = (
            table_line(store, number, ALIGN),
            tl.load(plan.entries + start + tl.arange(0, ROWS)[:, None]),
        )
        row = (entry >> 32).to(tl.int32)
        products = _gradients(plan, grad, entry, table.dim, UNIT, WIDTH, ALIGN)
        products *= read_rows(store, table, row, row != NO_ROW, WIDTH)
        tl.store(out + entry.to(tl.int32), tl.sum(products, 1, keep_dims=True), row != NO_ROW)


def weight_gradients(
    layout: Layout, store: Store, batch: Batch, plan: Plan, grad: Tensor, out: Tensor
) -> None:
    tile = tiles.whole(layout).tile(tiles.POOL_ELEMENTS)
    weight_kernel[(len(plan.entries) // tile.rows,)](
        store, plan, grad, out, UNIT=layout.unit, TILE=tile_size(plan), **tile.arguments()
    )


def backward(
    layout: Layout, store: Store, batch: Batch, plan: Plan, grad: Tensor, rule: str | None
) -> Kept | None:
    """Step the rows by `rule`. Without one, return their summed gradients."""
    slots, kept = len(plan.entries), None
    if rule:
        tick(store, plan.fault)
    else:
        values = grad.new_empty(slots, layout.max_dim, dtype=torch.float32)
        kept = Kept(torch.full_like(plan.entries, -1), values, values.new_zeros(slots))
    shapes = [(group, group.tile(tiles.SUM_ELEMENTS)) for group in tiles.groups(layout)]
    # A small batch is cut finely, so that it still fills the GPU.
    chunk = min(triton.next_power_of_2(slots // tiles.PROGRAMS + 1), tiles.MAX_CHUNK)
    chunk = max(chunk, 16, *(tile.rows for _, tile in shapes))
    edges = grad.new_empty(slots // chunk, 2, layout.max_dim, dtype=torch.float32)
    grid, shared = (len(edges),), {"MAX_DIM": layout.max_dim, "TILE": tile_size(plan)}
    for group, tile in shapes:
        sum_kernel[grid](
            store, plan, kept, edges, grad, batch.weights, chunk, group.narrowest, group.widest,
            UNIT=layout.unit, RULE=rule, **shared, **tile.arguments(), **({"maxnreg": tiles.MAXNREG} if tiles.MAXNREG else {})
        )  # fmt: skip
    tile = tiles.whole(layout).tile(tiles.EDGE_ELEMENTS)
    shared |= {"FOLD": tiles.FOLD, **tile.arguments()}
    fold_kernel[(triton.cdiv(len(edges), tiles.FOLD),)](store, plan, edges, chunk, **shared)
    edge_kernel[grid](store, plan, kept, edges, chunk, RULE=rule, **shared)
    return kept
