"""Backward in Triton: sum the gradients of each row's run of sorted lookups, and step the row once.

Every sum has a fixed order and every row one writer, so results repeat bit for bit. The lookups are cut into
chunks of one size. A run that crosses their ends leaves a partial sum for each chunk in `edges`
[chunks, 2, MAX_DIM]: a head, if it came into the chunk from before, or a tail, if it starts there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Kept, Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder, tile_size
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.entries import NO_ROW, open_chunk, read_gradients, row_at
from ctrflow.kernels.embedding.triton.rows import table_line
from ctrflow.kernels.embedding.triton.update import fetch, read_settings, rule_arguments, tick, update
from ctrflow.kernels.optim.base import Rule


@triton.jit
def _keep(kept: Kept, stride: int, slot: tl.tensor, key: tl.tensor, live: tl.tensor, sums: tl.tensor) -> None:
    column = tl.arange(0, sums.shape[1])[None, :]
    tl.store(kept.keys + slot, key, live)
    tl.store(kept.sums + slot * stride + column, sums, live & (column < stride))
    tl.store(kept.squares + slot, tl.sum(sums * sums, 1, keep_dims=True), live)


@triton.jit
def _add_within_run(row_a: tl.tensor, a: tl.tensor, row_b: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, ...]:
    return row_b, tl.where(row_a == row_b, a + b, b)


@triton.jit(do_not_specialize=["chunk", "narrowest", "widest"], do_not_specialize_on_alignment=["weights"])
def sum_kernel(
    store: Store, plan: LookupOrder, kept: Kept, edges: tl.tensor, grad: tl.tensor, weights: tl.tensor,
    chunk: int, narrowest: int, widest: int, RULE: tl.constexpr, ROWWISE: tl.constexpr,
    UNIT: tl.constexpr, STRIDE: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program, a single warp, owns a chunk, and steps each row whose run lies within it.

    So all programs have the same work however skewed the ids are. Each turn loads ROWS gradients, together
    with the table rows whose runs end among them and the next turn's entries, and sums the runs with a scan.
    """
    program = tl.program_id(0).to(tl.int64)
    start = program * chunk
    number, before, stop = open_chunk(plan, start, TILE)
    dim = table_line(store, tl.maximum(number, 0), 1, 0).dim
    if (number < 0) | (dim < narrowest) | (dim > widest):
        return
    table, settings = table_line(store, number, ALIGN, DIM), read_settings(store)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    entries, left = plan.entries + start, tl.minimum(stop - start, 2 * chunk).to(tl.int32)
    head = edges + 2 * program * MAX_DIM + column

    # While the run from before goes on there is nothing to step, which frees registers for longer strides.
    carry, first = tl.zeros([1, WIDTH], tl.float32), 0
    payloads = entries.to(tl.pointer_type(tl.uint32)) + 2 * tl.arange(0, STRIDE)[:, None]
    payload = tl.load(payloads)
    goes_on = (before != NO_ROW) & (before == row_at(plan, start + STRIDE, left > STRIDE))
    while goes_on:
        found = read_gradients(plan, grad, weights, payload.to(tl.int64), table.dim, UNIT, WIDTH, ALIGN)
        first += STRIDE
        payload = tl.load(payloads + 2 * first, first < chunk, other=0)
        goes_on = before == row_at(plan, start + first + STRIDE, (first < chunk) & (first + STRIDE < left))
        carry += tl.sum(found, 0, keep_dims=True)

    entry = tl.load(entries + first + lane, first < chunk, other=0)
    following = row_at(plan, start + first + lane + 1, first + lane + 1 < left)
    for done in range(first, chunk, ROWS):
        row = (entry >> 32).to(tl.int32)
        sums = read_gradients(plan, grad, weights, entry, table.dim, UNIT, WIDTH, ALIGN)
        ends = row != following
        owned = ends & (row != before)
        if kept is None:
            fetched = fetch(store, table, row, owned, ROWWISE, WIDTH)
        entry = tl.load(entries + done + ROWS + lane, done + ROWS < chunk, other=0)
        following = row_at(plan, start + done + ROWS + lane + 1, done + ROWS + lane + 1 < left)

        sums = tl.where(lane == 0, sums + carry, sums)
        _, sums = tl.associative_scan((tl.broadcast_to(row, sums.shape), sums), 0, _add_within_run)
        carry = tl.sum(tl.where((lane == ROWS - 1) & ~ends, sums, 0.0), 0, keep_dims=True)
        if tl.max(ends.to(tl.int32)) > 0:
            tl.store(head + 0 * lane, sums, ends & ~owned & (column < table.dim))
            if kept is None:
                update(store, settings, table, row, owned, fetched, sums, RULE, ROWWISE)
            else:
                _keep(kept, MAX_DIM, start + done + lane, number << 32 | row, owned, sums)
    last = row_at(plan, start + chunk - 1, True)
    if (last != NO_ROW) & (last == row_at(plan, start + chunk, chunk < left)):
        tl.store(head + tl.where(last == before, 0, MAX_DIM), carry, column < table.dim)


@triton.jit
def _sum_heads(
    plan: LookupOrder, heads: tl.tensor, exists: tl.tensor, row: tl.tensor, first: tl.tensor, near: tl.tensor,
    stop: tl.tensor, chunk: int, MAX_DIM: tl.constexpr, FOLD: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of `row`'s heads: those of `near` chunks from `first`, and then that of every FOLD-th chunk."""
    nth = tl.arange(0, ROWS)[:, None]
    later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
    same = row_at(plan, later * chunk, later * chunk < stop) == row
    total = tl.zeros(heads.shape, tl.float32)
    while tl.max(same.to(tl.int32)) > 0:
        found = tl.load(heads + 2 * later * MAX_DIM, same & exists, other=0.0)
        nth += ROWS
        later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
        same = row_at(plan, later * chunk, later * chunk < stop) == row
        total += tl.sum(found, 0, keep_dims=True)
    return total


@triton.jit(do_not_specialize=["chunk"])
def fold_kernel(
    store: Store, plan: LookupOrder, edges: tl.tensor, chunk: int,
    FOLD: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns FOLD chunks, and sums into the first head all those of the same run.

    Without it, the whole run of a very popular id would be left to one program of `edge_kernel`.
    """
    first = tl.program_id(0).to(tl.int64) * FOLD
    number, row, stop = open_chunk(plan, first * chunk, TILE)
    if (number >= 0) & (row == row_at(plan, first * chunk, True)):
        column, stop = tl.arange(0, WIDTH)[None, :], tl.minimum(stop, (first + FOLD) * chunk)
        exists = column < table_line(store, number, ALIGN, DIM).dim
        total = _sum_heads(plan, edges + column, exists, row, first, FOLD, stop, chunk, MAX_DIM, FOLD, ROWS)
        tl.store(edges + 2 * first * MAX_DIM + column, total, exists)


@triton.jit(do_not_specialize=["chunk"])
def edge_kernel(
    store: Store, plan: LookupOrder, kept: Kept, edges: tl.tensor, chunk: int,
    RULE: tl.constexpr, ROWWISE: tl.constexpr, FOLD: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds the heads that follow its chunk's tail, if it has one, and steps that row."""
    after = tl.program_id(0).to(tl.int64) + 1
    end = after * chunk
    row = row_at(plan, end - 1, True)
    number, before, stop = open_chunk(plan, end - chunk, TILE)
    if (number < 0) | (row == NO_ROW) | (row == before) | (row != row_at(plan, end, end < stop)):
        return
    table, column = table_line(store, number, ALIGN, DIM), tl.arange(0, WIDTH)[None, :]
    exists, near = column < table.dim, (-after & (FOLD - 1)).to(tl.int32)
    rows, live = tl.full([1, 1], row, tl.int32), tl.full([1, 1], True, tl.int1)
    if kept is None:
        fetched = fetch(store, table, rows, live, ROWWISE, WIDTH)
    total = tl.load(edges + (2 * after - 1) * MAX_DIM + column, exists, other=0.0)
    total += _sum_heads(plan, edges + column, exists, row, after, near, stop, chunk, MAX_DIM, FOLD, ROWS)
    if kept is None:
        update(store, read_settings(store), table, rows, live, fetched, total, RULE, ROWWISE)
    else:
        _keep(kept, MAX_DIM, tl.full([1, 1], end - 1, tl.int64), number << 32 | rows, live, total)


def backward(
    layout: Layout, store: Store, batch: Lookups, plan: LookupOrder, grad: Tensor, rule: Rule | None
) -> Kept | None:
    """Step the rows by `rule`. Without one, return their summed gradients."""
    slots, kept = len(plan.entries), None
    if rule:
        tick(store, rule, plan.fault)
    else:
        sums = grad.new_empty(slots, layout.max_dim, dtype=torch.float32)
        kept = Kept(torch.full_like(plan.entries, -1), sums, sums.new_zeros(slots))
    chunk = triton.next_power_of_2(slots // tiles.PROGRAMS + 1)
    chunk = max(min(chunk, tiles.MAX_CHUNK), tiles.MAX_TILE_ROWS)
    edges = grad.new_empty(slots // chunk, 2, layout.max_dim, dtype=torch.float32)
    sizes = {"MAX_DIM": layout.max_dim, "TILE": tile_size(plan)}
    # A rule with moments needs more registers than this, and AMD's compiler has no such option.
    limit = {} if store.moments is not None or torch.version.hip else {"maxnreg": tiles.SUM_REGISTERS}
    for group in tiles.groups(layout):
        tile = group.tile(tiles.ELEMENTS)
        sum_kernel[(len(edges),)](
            store, plan, kept, edges, grad, batch.weights, chunk, group.narrowest, group.widest,
            UNIT=layout.unit, STRIDE=min(4 * tile.rows, tiles.MAX_TILE_ROWS),
            **rule_arguments(rule), **sizes, **tile.arguments(), **limit,
        )  # fmt: skip
    sizes |= {"FOLD": tiles.FOLD, **tiles.whole(layout).tile(tiles.EDGE_ELEMENTS).arguments()}
    fold_kernel[(triton.cdiv(len(edges), tiles.FOLD),)](store, plan, edges, chunk, **sizes)
    edge_kernel[(len(edges),)](store, plan, kept, edges, chunk, **rule_arguments(rule), **sizes)
    return kept
