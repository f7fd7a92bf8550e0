"""Sorts a batch's lookups by table and row, so that each row's gradients can be summed in one place.

This is a stable radix sort, least significant digit first. It beats a general sort because lookups already
arrive by feature: each table is sorted apart, on only as many digits as its ids have. A pass has three
steps, and no atomics: order each tile by the digit, total the tiles' counts, and move every entry.

An entry is one int64, `id << 32 | payload`. Each feature's entries are padded to whole tiles with the id
NO_ROW, which sorts last, so a tile belongs to one table and the sort needs no masks.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder, tile_size
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.bitonic_sort import sort_keys
from ctrflow.kernels.embedding.triton.entries import NO_ROW
from ctrflow.kernels.embedding.triton.rows import feature_line, table_line


class Scratch(NamedTuple):
    spare: Tensor  # like Plan.entries
    counts: Tensor  # [tiles, bins] int32


@triton.jit
def _passes(store: Store, table: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The digits needed to tell all of a table's ids, and NO_ROW, apart. A spare tile's table needs none."""
    rows, passes = table_line(store, tl.maximum(table, 0), 1, 0).rows, 1
    for shift in tl.static_range(BITS, 31, BITS):
        passes += (rows >> shift > 0).to(tl.int32)
    return tl.where(table >= 0, passes, 0)


@triton.jit
def _buffer(plan: LookupOrder, scratch: Scratch, passes_left: tl.tensor) -> tl.tensor:
    """Entries go back and forth between two buffers, and must end in the plan."""
    return plan.entries if passes_left % 2 == 0 else scratch.spare


@triton.jit
def _order(
    entries: tl.tensor,
    bins: tl.tensor,
    turn: int,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Order a tile by one digit, in place. A digit's bin gets where it starts and stops, as two int16."""
    nth = tl.arange(0, TILE)
    tl.store(bins + tl.arange(0, 1 << BITS)[None, :], 0)  # in the shape of `nth`, it would change its layout
    rows = tl.load(entries.to(tl.pointer_type(tl.int32)) + 2 * nth + 1)
    keys, next_keys = sort_keys(
        ((rows >> (turn * BITS)) & ((1 << BITS) - 1)).to(tl.uint32) * TILE + nth, WARPS
    )
    ordered, digit, following = tl.load(entries + keys % TILE), keys // TILE, next_keys // TILE
    tl.debug_barrier()  # every entry is read, and every bin is zero
    tl.store(entries + nth, ordered)
    halves, last = bins.to(tl.pointer_type(tl.int16)), nth == TILE - 1
    tl.store(halves + 2 * digit + 1, nth + 1, (digit != following) | last)
    tl.store(halves + 2 * following, nth + 1, (digit != following) & ~last)


@triton.jit
def _find_bags(
    offsets: tl.tensor, samples: int, at: tl.tensor, share: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The sample of each lookup. Where a feature's bags are of one length, its `share` of the way tells."""
    sample = tl.where(live, tl.minimum((share * samples).to(tl.int32), samples - 1), 0)
    start, stop = tl.load(offsets + sample, live, other=0), tl.load(offsets + sample + 1, live, other=0)
    if tl.max((live & ((at < start) | (at >= stop))).to(tl.int32)) > 0:
        sample, left = tl.zeros_like(sample), samples
        while left > 1:
            half = left // 2
            sample += tl.where(tl.load(offsets + sample + half) <= at, half, 0)
            left -= half
    return sample


@triton.jit(
    do_not_specialize=["samples", "count", "features", "unit", "width"],
    do_not_specialize_on_alignment=["indices", "offsets"],
)
def expand_kernel(
    store: Store, plan: LookupOrder, scratch: Scratch, indices: tl.tensor, offsets: tl.tensor,
    samples: int, count: int, features: int, unit: int, width: int,
    POOLED: tl.constexpr, FEATURES: tl.constexpr, WARPS: tl.constexpr, TILE: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes one tile of entries from the batch, and orders it by the first digit.

    How many lookups a feature has is known on the device alone, so each program works out whose tile it is.
    """
    tile, places = tl.program_id(0), tl.arange(0, FEATURES)
    numbers, owners, _, _ = feature_line(store, tl.minimum(places, features - 1))
    starts, stops = tl.load(offsets + numbers * samples), tl.load(offsets + (numbers + 1) * samples)
    broken = tl.max(((starts < 0) | (stops < starts) | (stops > count)).to(tl.int32))
    sizes = tl.where(broken > 0, 0, stops - starts).to(tl.int32)
    needs = tl.where(places < features, tl.maximum(tl.cdiv(sizes, TILE), 1), 0)
    ends = tl.cumsum(needs, 0)
    place = tl.sum((ends <= tile).to(tl.int32))
    if place >= features:
        tl.store(plan.tile_table + tile, -1)
        return
    feature, table, first_column, is_mean = feature_line(store, place)
    tl.store(plan.tile_table + tile, table)
    tl.store(plan.spans + 2 * table, tl.min(tl.where(owners == table, ends - needs, tile)))
    tl.store(plan.spans + 2 * table + 1, tl.max(tl.where(owners == table, ends, 0)))

    size = tl.sum(tl.where(places == place, sizes, 0))
    nth = (tile - tl.sum(tl.where(places < place, needs, 0))) * TILE + tl.arange(0, TILE)
    live, bounds = nth < size, offsets + feature * samples
    at = tl.load(bounds).to(tl.int32) + nth
    index = tl.load(indices + at, live, other=-1)
    row = tl.where((index >= 0) & (index < table_line(store, table, 1, 0).rows), index, NO_ROW)
    factor = tl.full([TILE], 1.0, tl.float32)
    if POOLED:
        sample = _find_bags(bounds, samples, at, (nth + 0.5) / tl.maximum(size, 1), live)
        payload = sample * (width // unit) + first_column.to(tl.int32) // unit
        if plan.details is not None and is_mean:
            length = tl.load(bounds + sample + 1, live, other=1) - tl.load(bounds + sample, live, other=0)
            factor /= tl.maximum(length, 1).to(tl.float32)
    else:
        payload = at * (width // unit)
    if plan.details is not None:
        tl.store(plan.details + at, payload.to(tl.int64) << 32 | factor.to(tl.int32, bitcast=True), live)
        payload = at
    entries = _buffer(plan, scratch, _passes(store, table, BITS)) + tile.to(tl.int64) * TILE
    tl.store(entries + tl.arange(0, TILE), row.to(tl.int64) << 32 | tl.where(live, payload, 0))
    tl.debug_barrier()
    _order(entries, scratch.counts + (tile.to(tl.int64) << BITS), 0, TILE, BITS, WARPS)


@triton.jit(do_not_specialize=["turn"])
def order_kernel(
    store: Store,
    plan: LookupOrder,
    scratch: Scratch,
    turn: int,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """One program orders one tile by a later digit, in registers, if its table's ids have that digit."""
    tile = tl.program_id(0).to(tl.int64)
    left = _passes(store, tl.load(plan.tile_table + tile), BITS) - turn
    if left > 0:
        _order(
            _buffer(plan, scratch, left) + tile * TILE,
            scratch.counts + (tile << BITS),
            turn,
            TILE,
            BITS,
            WARPS,
        )


@triton.jit(do_not_specialize=["turn"])
def total_kernel(
    store: Store,
    plan: LookupOrder,
    scratch: Scratch,
    turn: int,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """One program turns BINS columns of one table's `counts` [tiles, bins] into running totals over tiles."""
    table = tl.program_id(1)
    first, stop = tl.load(plan.spans + 2 * table), tl.load(plan.spans + 2 * table + 1)
    if turn < _passes(store, table, BITS):
        columns = scratch.counts + tl.program_id(0) * BINS + tl.arange(0, BINS)[None, :]
        before = tl.zeros([1, BINS], tl.int32)
        for start in range(first, stop, TILES):
            tile = start + tl.arange(0, TILES)[:, None]
            halves = tl.load(columns + tile * (1 << BITS), tile < stop, other=0)
            found = (halves >> 16) - (halves & 0xFFFF)
            tl.store(columns + tile * (1 << BITS), before + tl.cumsum(found, 0), tile < stop)
            before += tl.sum(found, 0, keep_dims=True)


@triton.jit(do_not_specialize=["turn"])
def move_kernel(
    store: Store, plan: LookupOrder, scratch: Scratch, turn: int, TILE: tl.constexpr, BITS: tl.constexpr
) -> None:
    """One program moves an ordered tile's entries to their places. Those of one digit stay side by side.

    An entry moves past those of other tiles that have a lower digit, or the same digit and an earlier tile.
    """
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the last tiles are still in the cache
    table = tl.load(plan.tile_table + tile)
    left = _passes(store, table, BITS) - turn
    if left > 0:
        first, stop = tl.load(plan.spans + 2 * table), tl.load(plan.spans + 2 * table + 1)
        nth, bins = tl.arange(0, TILE), scratch.counts + tl.arange(0, 1 << BITS)
        entry = tl.load(_buffer(plan, scratch, left) + tile * TILE + nth)
        earlier = tl.load(bins + (tile - 1) * (1 << BITS), tile > first, other=0)
        elsewhere = tl.load(bins + (stop - 1) * (1 << BITS)) - tl.load(bins + tile * (1 << BITS)) + earlier
        digit = ((entry >> 32).to(tl.int32) >> (turn * BITS)) & ((1 << BITS) - 1)
        passed = tl.gather(tl.cumsum(elsewhere, 0) - elsewhere + earlier, digit, 0)
        tl.store(_buffer(plan, scratch, left - 1) + first * TILE + (nth + passed), entry)


@lru_cache
def _digits(layout: Layout) -> tuple[int, int]:
    """The passes that the largest table needs, and the fewest bits for a digit that still allow it."""
    id_bits = max(table.rows for table in layout.tables).bit_length()
    passes = triton.cdiv(id_bits, tiles.MAX_DIGIT_BITS)
    return passes, max(triton.cdiv(id_bits, passes), 5)


def new_scratch(layout: Layout, plan: LookupOrder) -> Scratch:
    counts = plan.entries.new_empty(len(plan.tile_table), 1 << _digits(layout)[1], dtype=torch.int32)
    return Scratch(torch.empty_like(plan.entries), counts)


def sort(layout: Layout, store: Store, batch: Lookups, plan: LookupOrder, scratch: Scratch) -> None:
    (passes, bits), features, warps = _digits(layout), len(layout.features), tiles.SORT_WARPS
    buffers, grid = (store, plan, scratch), (len(plan.tile_table),)
    shape = {"TILE": tile_size(plan), "BITS": bits, "num_warps": warps}
    sizes = ((len(batch.offsets) - 1) // features, len(batch.indices), features, layout.unit, layout.width)
    room = max(triton.next_power_of_2(features), 32)
    expand_kernel[grid](*buffers, batch.indices, batch.offsets, *sizes, layout.pooled, room, warps, **shape)
    for turn in range(passes):
        if turn:
            order_kernel[grid](*buffers, turn, WARPS=warps, **shape)
        columns = ((1 << bits) // tiles.TOTAL_BINS, len(layout.tables))
        total_kernel[columns](*buffers, turn, bits, tiles.TOTAL_TILES, tiles.TOTAL_BINS, num_warps=1)
        move_kernel[grid](*buffers, turn, **shape)
