"""Sorts a batch's lookups by table and row, so that each row's gradients can be summed in one place.

This is a stable radix sort, least significant digit first. It beats a general sort because lookups already
arrive by feature: each table is sorted apart, on only as many digits as its ids have. A table of up to
2,047 rows takes one pass, and one of up to four million takes two.

An entry is one int64, `id << 32 | payload`. Each feature's entries are padded to whole tiles with the id
NO_ROW, which sorts last, so a tile belongs to one table and the sort needs no masks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels import triton_tiles as tiles
from ctrflow.kernels.layout import MAX_ROWS, Layout
from ctrflow.kernels.plan import Plan, tile_size
from ctrflow.kernels.records import Batch, Store
from ctrflow.kernels.triton_rows import feature_line, table_line

NO_ROW = tl.constexpr(MAX_ROWS)


@triton.jit
def _passes(store: Store, table: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The digits needed to tell all of a table's ids, and NO_ROW, apart."""
    rows, passes = table_line(store, table, 1).rows, 1
    for shift in tl.static_range(BITS, 31, BITS):
        passes += (rows >> shift > 0).to(tl.int32)
    return passes


@triton.jit
def _digit(entry: tl.tensor, turn: int, BITS: tl.constexpr) -> tl.tensor:
    return ((entry >> 32).to(tl.int32) >> (turn * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _buffer(plan: Plan, spare: tl.tensor, passes_left: tl.tensor) -> tl.tensor:
    """Entries go back and forth between two buffers, and must end in the plan."""
    return plan.entries if passes_left % 2 == 0 else spare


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
    do_not_specialize=["samples", "count", "features", "row_units"],
    do_not_specialize_on_alignment=["indices", "offsets"],
)
def expand_kernel(
    store: Store,
    plan: Plan,
    spare: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    samples: int,
    count: int,
    features: int,
    row_units: int,
    UNIT: tl.constexpr,
    POOLED: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """One program writes one tile of entries, and counts their first digits in `counts` [passes, tiles, bins].

    How many lookups a feature has is known on the device alone, so each program works out whose tile it is.
    """
    tile, tile_count = tl.program_id(0), tl.num_programs(0)
    places = tl.arange(0, FEATURES)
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
    bins = counts + tile.to(tl.int64) * (1 << BITS)
    for turn in range(_passes(store, table, BITS)):
        tl.store(bins + turn * tile_count.to(tl.int64) * (1 << BITS) + tl.arange(0, 1 << BITS), 0)

    size = tl.sum(tl.where(places == place, sizes, 0))
    nth = (tile - tl.sum(tl.where(places < place, needs, 0))) * TILE + tl.arange(0, TILE)
    live = nth < size
    bounds = offsets + feature * samples
    at = tl.load(bounds).to(tl.int32) + nth
    index = tl.load(indices + at, live, other=-1)
    row = tl.where((index >= 0) & (index < table_line(store, table, 1).rows), index, NO_ROW)
    factor = tl.full([TILE], 1.0, tl.float32)
    if POOLED:
        sample = _find_bags(bounds, samples, at, (nth + 0.5) / tl.maximum(size, 1), live)
        payload = sample * row_units + (first_column // UNIT).to(tl.int32)
        if plan.details is not None and is_mean:
            length = tl.load(bounds + sample + 1, live, other=1) - tl.load(bounds + sample, live, other=0)
            factor /= tl.maximum(length, 1).to(tl.float32)
    else:
        payload = at * row_units
    if plan.details is not None:
        tl.store(plan.details + at, payload.to(tl.int64) << 32 | factor.to(tl.int32, bitcast=True), live)
        payload = at
    entry = row.to(tl.int64) << 32 | tl.where(live, payload, 0)
    target = _buffer(plan, spare, _passes(store, table, BITS))
    tl.store(target + tile.to(tl.int64) * TILE + tl.arange(0, TILE), entry)
    tl.debug_barrier()  # the bins are zero before any thread adds to them
    tl.atomic_add(bins + _digit(entry, 0, BITS), 1, sem="relaxed")


@triton.jit(do_not_specialize=["turn"])
def scan_kernel(
    store: Store,
    plan: Plan,
    counts: tl.tensor,
    turn: int,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """One program turns BINS columns of one table's `counts` [tiles, bins] into running totals over tiles."""
    table = tl.program_id(1)
    first, stop = tl.load(plan.spans + 2 * table), tl.load(plan.spans + 2 * table + 1)
    if turn < _passes(store, table, BITS):
        columns = counts + tl.program_id(0) * BINS + tl.arange(0, BINS)[None, :]
        before = tl.zeros([1, BINS], tl.int32)
        for start in range(first, stop, TILES):
            tile = start + tl.arange(0, TILES)[:, None]
            found = tl.load(columns + tile * (1 << BITS), tile < stop, other=0)
            tl.store(columns + tile * (1 << BITS), before + tl.cumsum(found, 0), tile < stop)
            before += tl.sum(found, 0, keep_dims=True)


@triton.jit(do_not_specialize=["turn"])
def scatter_kernel(
    store: Store,
    plan: Plan,
    spare: tl.tensor,
    totals: tl.tensor,
    next_counts: tl.tensor,
    turn: int,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """One program orders a tile by one digit, in registers, and writes each entry to its place in the table.

    That place follows the table's entries of lower digits, and those of the same digit in earlier tiles.
    As it then knows each entry's next tile, it also counts the next digit.
    """
    tile = tl.program_id(0).to(tl.int64)
    table = tl.load(plan.tile_table + tile)
    if table < 0:
        return
    left = _passes(store, table, BITS) - turn
    if left <= 0:
        return
    first, stop = tl.load(plan.spans + 2 * table), tl.load(plan.spans + 2 * table + 1)
    nth = tl.arange(0, TILE)
    entry = tl.load(_buffer(plan, spare, left) + tile * TILE + nth)
    bins = totals + tl.arange(0, 1 << BITS)
    earlier = tl.load(bins + (tile - 1) * (1 << BITS), tile > first, other=0)
    elsewhere = tl.load(bins + (stop - 1) * (1 << BITS)) - (tl.load(bins + tile * (1 << BITS)) - earlier)
    shift = tl.cumsum(elsewhere, 0) - elsewhere + earlier

    # A key holds its own place, so the order going in is free. This one gives each thread a stretch of
    # neighbours, which most steps of the sorting network compare without a shuffle.
    key = _digit(entry, turn, BITS) * TILE + nth
    if RUN > 0:
        key = tl.reshape(tl.permute(tl.reshape(key, [RUN, TILE // RUN // 4, 4]), [1, 0, 2]), [TILE])
    key = tl.sort(key)
    entry = tl.gather(entry, key % TILE, 0)
    place = first * TILE + nth + tl.gather(shift, key // TILE, 0)
    tl.store(_buffer(plan, spare, left - 1) + place, entry)
    if left > 1:
        tl.atomic_add(
            next_counts + place // TILE * (1 << BITS) + _digit(entry, turn + 1, BITS), 1, sem="relaxed"
        )


class Scratch(NamedTuple):
    spare: Tensor  # like Plan.entries
    counts: Tensor  # [passes, tiles, bins] int32


def scratch(layout: Layout, plan: Plan) -> Scratch:
    id_bits = max(table.rows for table in layout.tables).bit_length()
    passes = triton.cdiv(id_bits, tiles.MAX_DIGIT_BITS)
    bins = 1 << max(triton.cdiv(id_bits, passes), 5)
    counts = plan.entries.new_empty(passes, len(plan.tile_table), bins, dtype=torch.int32)
    return Scratch(torch.empty_like(plan.entries), counts)


def sort(layout: Layout, store: Store, batch: Batch, plan: Plan, scratch: Scratch) -> None:
    (spare, counts), features = scratch, len(layout.features)
    passes, tile_count, bins = counts.shape
    shape = {"TILE": tile_size(plan), "BITS": bins.bit_length() - 1, "num_warps": tiles.SORT_WARPS}
    expand_kernel[(tile_count,)](
        store, plan, spare, counts, batch.indices, batch.offsets,
        (len(batch.offsets) - 1) // features, len(batch.indices), features, layout.width // layout.unit,
        UNIT=layout.unit, POOLED=layout.pooled, FEATURES=max(triton.next_power_of_2(features), 32), **shape,
    )  # fmt: skip
    for turn in range(passes):
        scan_kernel[bins // tiles.SCAN[1], len(layout.tables)](
            store,
            plan,
            counts[turn],
            turn,
            BITS=shape["BITS"],
            TILES=tiles.SCAN[0],
            BINS=tiles.SCAN[1],
            num_warps=tiles.SCAN[2],
        )
        scatter_kernel[(tile_count,)](
            store,
            plan,
            spare,
            counts[turn],
            counts[(turn + 1) % passes],
            turn,
            RUN=tile_size(plan) // tiles.SORT_WARPS // 128,
            **shape,
        )
