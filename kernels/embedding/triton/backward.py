"""Backward in Triton: sum the gradients of each table row, and step the row once.

In the sorted lookup order, the lookups of one row form a run. The order is cut into chunks of one size. A run
that crosses the end of a chunk leaves a partial sum for each of its chunks in `edges` [chunks, 2, MAX_DIM].
Slot 0 is the chunk's head, for a run that began in an earlier chunk. Slot 1 is its tail, for a run that
begins in the chunk and goes on.

`sum_kernel` steps the runs within chunks, `fold_kernel` shortens long chains of heads, and `edge_kernel`
steps the remaining runs. Every sum has a fixed order and every row one writer, so no atomics are needed and
results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups, Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder, tile_size
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.entries import NO_ROW, open_chunk, read_gradients, row_at
from ctrflow.kernels.embedding.triton.rows import load_table_info
from ctrflow.kernels.embedding.triton.update import (
    count_step,
    load_for_update,
    read_settings,
    rule_arguments,
    update,
)
from ctrflow.kernels.optim.base import Rule


@triton.jit
def _store_sums(
    summed: SummedGradients, stride: int, slot: tl.tensor, key: tl.tensor, live: tl.tensor, sums: tl.tensor
) -> None:
    """Write [n, width] sums, their keys and their squared norms to [n, 1] slots, for a deferred step."""
    column = tl.arange(0, sums.shape[1])[None, :]
    tl.store(summed.keys + slot, key, live)
    tl.store(summed.sums + slot * stride + column, sums, live & (column < stride))
    tl.store(summed.squares + slot, tl.sum(sums * sums, 1, keep_dims=True), live)


@triton.jit
def _add_within_run(row_a: tl.tensor, a: tl.tensor, row_b: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, ...]:
    """The combining function of a scan whose running sum starts again at each new row."""
    return row_b, tl.where(row_a == row_b, a + b, b)


@triton.jit(do_not_specialize=["chunk", "narrowest", "widest"], do_not_specialize_on_alignment=["weights"])
def sum_kernel(
    store: Store, order: LookupOrder, summed: SummedGradients, edges: tl.tensor, grad: tl.tensor,
    weights: tl.tensor, chunk: int, narrowest: int, widest: int, RULE: tl.constexpr, ROWWISE: tl.constexpr,
    UNIT: tl.constexpr, STRIDE: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program, usually a single warp, owns a chunk, and steps each row whose run lies within it.

    It reads the chunk's entries and their parts of `grad`, and writes the chunk's head and tail to `edges`.
    Given `summed`, it stores the sums there and steps nothing. Tables whose dim is not from `narrowest` to
    `widest` are left to another launch.

    All programs have the same work, however skewed the ids are. Each iteration loads ROWS gradients, the
    table rows whose runs end among them, and the next iteration's entries, so that these loads overlap. A
    scan then sums the runs, and a row is stepped in the registers that hold its sum.
    """
    program = tl.program_id(0).to(tl.int64)
    start = program * chunk
    number, before, stop = open_chunk(order, start, TILE)
    dim = load_table_info(store, tl.maximum(number, 0), 1, 0).dim
    if (number < 0) | (dim < narrowest) | (dim > widest):
        return
    table, settings = load_table_info(store, number, ALIGN, DIM), read_settings(store)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    entries, left = order.entries + start, tl.minimum(stop - start, 2 * chunk).to(tl.int32)
    head = edges + 2 * program * MAX_DIM + column

    # While the head's run goes on there is no row to step, so the registers hold STRIDE gradients at once.
    carry, first = tl.zeros([1, WIDTH], tl.float32), 0
    payloads = entries.to(tl.pointer_type(tl.uint32)) + 2 * tl.arange(0, STRIDE)[:, None]
    payload = tl.load(payloads)
    goes_on = (before != NO_ROW) & (before == row_at(order, start + STRIDE, left > STRIDE))
    while goes_on:
        found = read_gradients(order, grad, weights, payload.to(tl.int64), table.dim, UNIT, WIDTH, ALIGN)
        first += STRIDE
        payload = tl.load(payloads + 2 * first, first < chunk, other=0)
        goes_on = before == row_at(order, start + first + STRIDE, (first < chunk) & (first + STRIDE < left))
        carry += tl.sum(found, 0, keep_dims=True)

    entry = tl.load(entries + first + lane, first < chunk, other=0)
    following = row_at(order, start + first + lane + 1, first + lane + 1 < left)
    for done in range(first, chunk, ROWS):
        row = (entry >> 32).to(tl.int32)
        sums = read_gradients(order, grad, weights, entry, table.dim, UNIT, WIDTH, ALIGN)
        ends = row != following
        owned = ends & (row != before)
        if summed is None:
            loaded = load_for_update(store, table, row, owned, ROWWISE, WIDTH)
        entry = tl.load(entries + done + ROWS + lane, done + ROWS < chunk, other=0)
        following = row_at(order, start + done + ROWS + lane + 1, done + ROWS + lane + 1 < left)

        sums = tl.where(lane == 0, sums + carry, sums)
        _, sums = tl.associative_scan((tl.broadcast_to(row, sums.shape), sums), 0, _add_within_run)
        carry = tl.sum(tl.where((lane == ROWS - 1) & ~ends, sums, 0.0), 0, keep_dims=True)
        if tl.max(ends.to(tl.int32)) > 0:
            tl.store(head + 0 * lane, sums, ends & ~owned & (column < table.dim))
            if summed is None:
                update(store, settings, table, row, owned, loaded, sums, RULE, ROWWISE)
            else:
                _store_sums(summed, MAX_DIM, start + done + lane, number << 32 | row, owned, sums)
    last = row_at(order, start + chunk - 1, True)
    if (last != NO_ROW) & (last == row_at(order, start + chunk, chunk < left)):
        tl.store(head + tl.where(last == before, 0, MAX_DIM), carry, column < table.dim)


@triton.jit
def _sum_heads(
    order: LookupOrder, heads: tl.tensor, exists: tl.tensor, row: tl.tensor, first: tl.tensor,
    near: tl.tensor, stop: tl.tensor, chunk: int, MAX_DIM: tl.constexpr, FOLD: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the heads of `row`'s run: those of `near` chunks from `first`, and then every FOLD-th chunk's.

    After `fold_kernel`, the head of every FOLD-th chunk includes the heads of the chunks up to the next.
    """
    nth = tl.arange(0, ROWS)[:, None]
    later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
    same = row_at(order, later * chunk, later * chunk < stop) == row
    total = tl.zeros(heads.shape, tl.float32)
    while tl.max(same.to(tl.int32)) > 0:
        found = tl.load(heads + 2 * later * MAX_DIM, same & exists, other=0.0)
        nth += ROWS
        later = first + nth + tl.maximum(nth - near, 0) * (FOLD - 1)
        same = row_at(order, later * chunk, later * chunk < stop) == row
        total += tl.sum(found, 0, keep_dims=True)
    return total


@triton.jit(do_not_specialize=["chunk"])
def fold_kernel(
    store: Store, order: LookupOrder, edges: tl.tensor, chunk: int,
    FOLD: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns FOLD chunks of `edges`, and adds to the first head the later heads of the same run.

    Without this kernel, one program of `edge_kernel` would sum all the heads of a very popular id.
    """
    first = tl.program_id(0).to(tl.int64) * FOLD
    number, row, stop = open_chunk(order, first * chunk, TILE)
    if (number >= 0) & (row == row_at(order, first * chunk, True)):
        column, stop = tl.arange(0, WIDTH)[None, :], tl.minimum(stop, (first + FOLD) * chunk)
        exists = column < load_table_info(store, number, ALIGN, DIM).dim
        total = _sum_heads(order, edges + column, exists, row, first, FOLD, stop, chunk, MAX_DIM, FOLD, ROWS)
        tl.store(edges + 2 * first * MAX_DIM + column, total, exists)


@triton.jit(do_not_specialize=["chunk"])
def edge_kernel(
    store: Store, order: LookupOrder, summed: SummedGradients, edges: tl.tensor, chunk: int,
    RULE: tl.constexpr, ROWWISE: tl.constexpr, FOLD: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a chunk's tail in `edges`. It adds the heads that follow, and steps that row.

    A chunk without a tail costs only a few scalar loads. Given `summed`, the sum is stored there instead.
    """
    after = tl.program_id(0).to(tl.int64) + 1
    end = after * chunk
    row = row_at(order, end - 1, True)
    number, before, stop = open_chunk(order, end - chunk, TILE)
    if (number < 0) | (row == NO_ROW) | (row == before) | (row != row_at(order, end, end < stop)):
        return
    table, column = load_table_info(store, number, ALIGN, DIM), tl.arange(0, WIDTH)[None, :]
    exists, near = column < table.dim, (-after & (FOLD - 1)).to(tl.int32)
    rows, live = tl.full([1, 1], row, tl.int32), tl.full([1, 1], True, tl.int1)
    if summed is None:
        loaded = load_for_update(store, table, rows, live, ROWWISE, WIDTH)
    total = tl.load(edges + (2 * after - 1) * MAX_DIM + column, exists, other=0.0)
    total += _sum_heads(order, edges + column, exists, row, after, near, stop, chunk, MAX_DIM, FOLD, ROWS)
    if summed is None:
        update(store, read_settings(store), table, rows, live, loaded, total, RULE, ROWWISE)
    else:
        _store_sums(summed, MAX_DIM, tl.full([1, 1], end - 1, tl.int64), number << 32 | rows, live, total)


def sum_and_step(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Launch the three kernels. Without a `rule`, no row changes and the summed gradients are returned."""
    slots, summed = len(order.entries), None
    if rule:
        count_step(store, rule, order.fault)
    else:
        sums = grad.new_empty(slots, layout.max_dim, dtype=torch.float32)
        summed = SummedGradients(torch.full_like(order.entries, -1), sums, sums.new_zeros(slots))
    chunk = triton.next_power_of_2(slots // tiles.PROGRAMS + 1)
    chunk = max(min(chunk, tiles.MAX_CHUNK), tiles.MAX_TILE_ROWS)
    edges = grad.new_empty(slots // chunk, 2, layout.max_dim, dtype=torch.float32)
    sizes = {"MAX_DIM": layout.max_dim, "TILE": tile_size(order)}
    # A rule with moments needs more registers than the limit, and AMD's compiler has no such option.
    limit = {} if store.moments is not None or torch.version.hip else {"maxnreg": tiles.SUM_REGISTERS}
    for group in tiles.groups(layout):
        tile = group.tile(tiles.ELEMENTS)
        sum_kernel[(len(edges),)](
            store, order, summed, edges, grad, batch.weights, chunk, group.narrowest, group.widest,
            UNIT=layout.unit, STRIDE=min(4 * tile.rows, tiles.MAX_TILE_ROWS),
            **rule_arguments(rule), **sizes, **tile.arguments(), **limit,
        )  # fmt: skip
    sizes |= {"FOLD": tiles.FOLD, **tiles.all_features(layout).tile(tiles.EDGE_ELEMENTS).arguments()}
    fold_kernel[(triton.cdiv(len(edges), tiles.FOLD),)](store, order, edges, chunk, **sizes)
    edge_kernel[(len(edges),)](store, order, summed, edges, chunk, **rule_arguments(rule), **sizes)
    return summed
