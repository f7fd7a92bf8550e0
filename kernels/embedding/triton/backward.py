"""Backward in Triton: sum the gradients of each table row, and step the row once.

In the sorted lookup order, the lookups of one row form a run. The order is cut into chunks of one size. A run
that crosses the end of a chunk leaves a partial sum for each of its chunks in `edges` [chunks, 2, MAX_DIM].
Slot 0 is the chunk's head, for a run that began in an earlier chunk. Slot 1 is its tail, for a run that
begins in the chunk and goes on.

`sum_kernel` steps the runs within chunks, `fold_kernel` shortens long chains of heads, and `edge_kernel`
steps the remaining runs. Every sum has a fixed order and every row one writer, so no atomics are needed and
results repeat bit for bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding import lookup_order
from ctrflow.kernels.embedding.arguments import Lookups, Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.entries import (
    NO_ROW,
    load_entries,
    open_chunk,
    payload_at,
    read_gradients,
    row_at,
)
from ctrflow.kernels.embedding.triton.rows import load_table_info
from ctrflow.kernels.embedding.triton.update import (
    StepCounter,
    is_frozen,
    load_for_update,
    read_settings,
    rule_arguments,
    update,
)
from ctrflow.kernels.launching import BoundKernel, addresses_of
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
    UNIT: tl.constexpr, DEPTH: tl.constexpr, STRIDE: tl.constexpr, MAX_DIM: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program, usually a single warp, owns a chunk, and steps each row whose run lies within it.

    It reads the chunk's entries and their parts of `grad`, and writes the chunk's head and tail to `edges`.
    Given `summed`, it stores the sums there and steps nothing. Tables whose dim is not from `narrowest` to
    `widest` are left to another launch.

    All programs have the same work, however skewed the ids are. A narrow row needs only some of a warp's
    threads, so the warp has ROWS lanes, and each lane walks its own stretch of the chunk. Threads then add
    only their own values until the stretches are joined at the end. Each iteration loads DEPTH gradients for
    each lane, the table rows whose runs end among them, and the next entries, so that these loads overlap. A
    row is stepped in the registers that hold its sum.
    """
    program = tl.program_id(0).to(tl.int64)
    start = program * chunk
    number, before, stop = open_chunk(order, start, TILE)
    if summed is None:
        number = tl.where(is_frozen(store), -1, number)
    dim = load_table_info(store, tl.maximum(number, 0), 1, 0).dim
    if (number < 0) | (dim < narrowest) | (dim > widest):
        return
    table, settings = load_table_info(store, number, ALIGN, DIM), read_settings(store)
    lane, column, stretch = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :], chunk // ROWS
    edge, exists = edges + 2 * program * MAX_DIM + column, column < table.dim
    if before == row_at(order, start + chunk - 1, True) and before != NO_ROW:
        # The chunk is all head. With no row to step, the registers can hold STRIDE gradients at once.
        whole, places = tl.zeros([1, WIDTH], tl.float32), start + tl.arange(0, STRIDE)[:, None]
        payload = payload_at(order, places)
        for taken in range(STRIDE, chunk + 1, STRIDE):
            found = read_gradients(order, grad, weights, payload, True, table.dim, UNIT, WIDTH, ALIGN)
            payload = payload_at(order, places + tl.minimum(taken, chunk - STRIDE))
            whole += tl.sum(found, 0, keep_dims=True)
        tl.store(edge, whole, exists)
        return

    first = start + lane * stretch
    left = tl.minimum(stop - first, 2 * chunk).to(tl.int32)
    earlier = tl.where(lane == 0, before, row_at(order, first - 1, lane > 0))  # the row before each stretch

    total = tl.zeros([ROWS, WIDTH], tl.float32)  # of the current run
    head = tl.zeros_like(total)  # the stretch's part of `earlier`'s run, once that has ended
    after = row_at(order, first, True)
    has_head = after == earlier
    payloads, following = load_entries(order, first, left > DEPTH, DEPTH)
    for done in range(0, stretch, DEPTH):
        rows = (after,) + following  # noqa: RUF005, since Triton cannot unpack a tuple
        gradients = ()  # type: tuple
        for nth in tl.static_range(DEPTH):
            source, live = payloads[nth], rows[nth] != NO_ROW
            gradients += (read_gradients(order, grad, weights, source, live, table.dim, UNIT, WIDTH, ALIGN),)
        states = ()  # type: tuple
        for nth in tl.static_range(DEPTH if summed is None else 0):
            owned = (rows[nth] != rows[nth + 1]) & (rows[nth] != earlier)
            states += (load_for_update(store, table, rows[nth], owned, ROWWISE, WIDTH),)
        after, ahead = rows[DEPTH], tl.minimum(done + DEPTH, stretch - DEPTH)
        payloads, following = load_entries(order, first + ahead, left > ahead + DEPTH, DEPTH)
        for nth in tl.static_range(DEPTH):
            row, ends = rows[nth], rows[nth] != rows[nth + 1]
            total += gradients[nth]
            # With several lanes, asking whether any run ends would cost more than it saves.
            if ROWS > 1 or tl.max(ends.to(tl.int32)) > 0:
                owned = ends & (row != earlier)
                if summed is None:
                    update(store, settings, table, row, owned, states[nth], total, RULE, ROWWISE)
                else:
                    _store_sums(summed, MAX_DIM, first + done + nth, number << 32 | row, owned, total)
                head = tl.where(row == earlier, total, head)
                total = tl.where(ends, 0.0, total)

    last = row_at(order, first + stretch - 1, True)
    has_head &= earlier != after
    if ROWS > 1:  # join the runs that cross from one stretch to the next
        owned = has_head & (earlier != before)
        if summed is None:
            state = load_for_update(store, table, earlier, owned, ROWWISE, WIDTH)
        _, total = tl.associative_scan((tl.broadcast_to(last, total.shape), total), 0, _add_within_run)
        carried = tl.gather(total, tl.broadcast_to(tl.maximum(lane - 1, 0), total.shape), 0)
        head += tl.where(lane > 0, carried, 0.0)
        if summed is None:
            update(store, settings, table, earlier, owned, state, head, RULE, ROWWISE)
        else:
            _store_sums(summed, MAX_DIM, first - 1, number << 32 | earlier, owned, head)
    tl.store(edge + 0 * lane, head, has_head & (earlier == before) & exists)
    goes_on = (lane == ROWS - 1) & (last == after) & (last != NO_ROW)
    tl.store(edge + tl.where(last == before, 0, MAX_DIM), total, goes_on & exists)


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
    if summed is None:
        number = tl.where(is_frozen(store), -1, number)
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


class Backward:
    """The backward kernels of one layout, for tensors of one signature. Without a `rule` they step no row."""

    def __init__(self, layout: Layout, rule: Rule | None) -> None:
        self._layout, self._rule, self._sums = layout, rule, []
        self._count_step, self._least_chunk = StepCounter(rule), tiles.MAX_TILE_ROWS
        sizes = {"MAX_DIM": layout.max_dim, "TILE": lookup_order.TILE}
        for group in tiles.groups(layout):
            tile = group.lanes()
            shape = {"DEPTH": tiles.DEPTH, "STRIDE": group.tile(tiles.EDGE_ELEMENTS).rows, **tile.arguments()}
            has_wide_state = rule and (rule.moments or rule.squares == "element")
            limit = {} if has_wide_state else tile.register_limit(tiles.SUM_REGISTERS)
            kernel = BoundKernel(
                sum_kernel, UNIT=layout.unit, **rule_arguments(rule), **sizes, **shape, **limit
            )
            self._sums.append((kernel, group))
            self._least_chunk = max(self._least_chunk, tile.rows * tiles.DEPTH)
        sizes |= {"FOLD": tiles.FOLD, **tiles.all_features(layout).tile(tiles.EDGE_ELEMENTS).arguments()}
        self._fold = BoundKernel(fold_kernel, **sizes)
        self._step_edges = BoundKernel(edge_kernel, **rule_arguments(rule), **sizes)

    def __call__(
        self, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor
    ) -> SummedGradients | None:
        """Launch the kernels. Without a rule, the summed gradients are returned."""
        slots, dim, summed = order.entries.shape[0], self._layout.max_dim, None
        if self._rule:
            self._count_step(store, order.fault)
        else:
            sums = grad.new_empty(slots, dim, dtype=torch.float32)
            summed = SummedGradients(torch.full_like(order.entries, -1), sums, sums.new_zeros(slots))
        chunk = max(min(1 << (slots // tiles.PROGRAMS).bit_length(), tiles.MAX_CHUNK), self._least_chunk)
        chunks = slots // chunk
        edges = grad.new_empty(chunks, 2, dim, dtype=torch.float32)
        buffers = addresses_of(store), addresses_of(order)
        shared = (*buffers, summed, edges, grad, batch.weights, chunk)
        for kernel, group in self._sums:
            kernel((chunks, 1), *shared, group.narrowest, group.widest)
        self._fold((math.ceil(chunks / tiles.FOLD), 1), *buffers, edges, chunk)
        self._step_edges((chunks, 1), *buffers, summed, edges, chunk)
        return summed
