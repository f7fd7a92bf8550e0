"""Sorts a batch's lookups by table and row, so that each row's gradients can be summed in one place.

This is a stable radix sort, least significant digit first. It beats a general sort because lookups already
arrive by feature: each table is sorted apart, on only as many digits as its ids have. A pass has three steps,
and no atomics: sort each tile by the digit, total the tiles' counts, and move every entry.

An entry is one int64, `id << 32 | payload`. Each feature's entries are padded to whole tiles with the id
NO_ROW, which sorts last, so a tile belongs to one table and the sort needs no masks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding import lookup_order
from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.bitonic_sort import sort_keys
from ctrflow.kernels.embedding.triton.entries import NO_ROW
from ctrflow.kernels.embedding.triton.rows import load_feature_info, load_table_info
from ctrflow.kernels.launching import BoundKernel, addresses_of


class Scratch(NamedTuple):
    """The sort's temporary buffers."""

    spare: Tensor  # the other buffer of entries, like `LookupOrder.entries`
    counts: Tensor  # [tiles, bins] int32, with a bin for each value of a digit


@triton.jit
def _passes(store: Store, table: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The number of digits that tell a table's ids and NO_ROW apart. A spare tile, of table -1, needs 0."""
    rows, passes = load_table_info(store, tl.maximum(table, 0), 1, 0).rows, 1
    for shift in tl.static_range(BITS, 31, BITS):
        passes += (rows >> shift > 0).to(tl.int32)
    return tl.where(table >= 0, passes, 0)


@triton.jit
def _buffer(order: LookupOrder, scratch: Scratch, passes_left: tl.tensor) -> tl.tensor:
    """The buffer that holds the entries now. They alternate between two, and must end in `order.entries`."""
    return order.entries if passes_left % 2 == 0 else scratch.spare


@triton.jit
def _sort_tile(
    entries: tl.tensor,
    bins: tl.tensor,
    nth_pass: int,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Sort a tile by one digit, in place. Each digit's bin gets its start and stop, as two int16."""
    nth = tl.arange(0, TILE)
    tl.store(bins + tl.arange(0, 1 << BITS)[None, :], 0)  # 2-D, or it would change the layout of `nth`
    rows = tl.load(entries.to(tl.pointer_type(tl.int32)) + 2 * nth + 1)
    keys, next_keys = sort_keys(
        ((rows >> (nth_pass * BITS)) & ((1 << BITS) - 1)).to(tl.uint32) * TILE + nth, WARPS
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
    """The sample that each lookup belongs to.

    `share` is how far the lookup is through its feature's ids, from 0 to 1. That gives the answer if all bags
    have one length. Otherwise the offsets are searched by bisection.
    """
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
    do_not_specialize=["samples", "count", "features", "unit", "width", "item_dim", "clears_fault"],
    do_not_specialize_on_alignment=["indices", "offsets"],
)
def expand_kernel(
    store: Store, order: LookupOrder, scratch: Scratch, indices: tl.tensor, offsets: tl.tensor,
    samples: int, count: int, features: int, unit: int, width: int, item_dim: int, clears_fault: int,
    UNPOOLED: tl.constexpr, FEATURES: tl.constexpr, WARPS: tl.constexpr, TILE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns one tile of the order: it makes the entries, and sorts them by the first digit.

    It also fills the tile's `tile_table` and its table's `spans`. Only the device knows how many lookups a
    feature has, so each program works out whose tile it is, and the host never waits. With
    `clears_fault`, the first program zeroes the batch's fault code.
    """
    tile, places = tl.program_id(0), tl.arange(0, FEATURES)
    tl.store(order.fault, 0, (tile == 0) & (clears_fault != 0))
    numbers, owners, _, _ = load_feature_info(store, tl.minimum(places, features - 1))
    starts, stops = tl.load(offsets + numbers * samples), tl.load(offsets + (numbers + 1) * samples)
    broken = tl.max(((starts < 0) | (stops < starts) | (stops > count)).to(tl.int32))
    sizes = tl.where(broken > 0, 0, stops - starts).to(tl.int32)
    needs = tl.where(places < features, tl.maximum(tl.cdiv(sizes, TILE), 1), 0)
    ends = tl.cumsum(needs, 0)
    place = tl.sum((ends <= tile).to(tl.int32))
    if place >= features:
        tl.store(order.tile_table + tile, -1)
        return
    feature, table, first_column, is_mean = load_feature_info(store, place)
    tl.store(order.tile_table + tile, table)
    tl.store(order.spans + 2 * table, tl.min(tl.where(owners == table, ends - needs, tile)))
    tl.store(order.spans + 2 * table + 1, tl.max(tl.where(owners == table, ends, 0)))

    size = tl.sum(tl.where(places == place, sizes, 0))
    nth = (tile - tl.sum(tl.where(places < place, needs, 0))) * TILE + tl.arange(0, TILE)
    live, bounds = nth < size, offsets + feature * samples
    at = tl.load(bounds).to(tl.int32) + nth
    index = tl.load(indices + at, live, other=-1)
    row = tl.where((index >= 0) & (index < load_table_info(store, table, 1, 0).rows), index, NO_ROW)
    factor = tl.full([TILE], 1.0, tl.float32)
    if feature >= UNPOOLED:
        sample = _find_bags(bounds, samples, at, (nth + 0.5) / tl.maximum(size, 1), live)
        payload = sample * (width // unit) + first_column.to(tl.int32) // unit
        if order.details is not None and is_mean:
            length = tl.load(bounds + sample + 1, live, other=1) - tl.load(bounds + sample, live, other=0)
            factor /= tl.maximum(length, 1).to(tl.float32)
    else:
        payload = samples * (width // unit) + at * (item_dim // unit)
    if order.details is not None:
        tl.store(order.details + at, payload.to(tl.int64) << 32 | factor.to(tl.int32, bitcast=True), live)
        payload = at
    entries = _buffer(order, scratch, _passes(store, table, BITS)) + tile.to(tl.int64) * TILE
    tl.store(entries + tl.arange(0, TILE), row.to(tl.int64) << 32 | tl.where(live, payload, 0))
    tl.debug_barrier()
    _sort_tile(entries, scratch.counts + (tile.to(tl.int64) << BITS), 0, TILE, BITS, WARPS)


@triton.jit(do_not_specialize=["nth_pass"])
def sort_tile_kernel(
    store: Store,
    order: LookupOrder,
    scratch: Scratch,
    nth_pass: int,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """One program owns one tile, and sorts it in registers by a later digit, if its table's ids have one.

    The tile's row of `scratch.counts` gets each digit's start and stop.
    """
    tile = tl.program_id(0).to(tl.int64)
    left = _passes(store, tl.load(order.tile_table + tile), BITS) - nth_pass
    if left > 0:
        _sort_tile(
            _buffer(order, scratch, left) + tile * TILE,
            scratch.counts + (tile << BITS),
            nth_pass,
            TILE,
            BITS,
            WARPS,
        )


@triton.jit(do_not_specialize=["nth_pass"])
def total_kernel(
    store: Store,
    order: LookupOrder,
    scratch: Scratch,
    nth_pass: int,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """One program owns BINS columns of one table's rows in `scratch.counts` [tiles, bins].

    It turns each tile's start and stop of a digit into a running count over the tiles, TILES tiles at a time.
    """
    table = tl.program_id(1)
    first, stop = tl.load(order.spans + 2 * table), tl.load(order.spans + 2 * table + 1)
    if nth_pass < _passes(store, table, BITS):
        columns = scratch.counts + tl.program_id(0) * BINS + tl.arange(0, BINS)[None, :]
        before = tl.zeros([1, BINS], tl.int32)
        for start in range(first, stop, TILES):
            tile = start + tl.arange(0, TILES)[:, None]
            halves = tl.load(columns + tile * (1 << BITS), tile < stop, other=0)
            found = (halves >> 16) - (halves & 0xFFFF)
            tl.store(columns + tile * (1 << BITS), before + tl.cumsum(found, 0), tile < stop)
            before += tl.sum(found, 0, keep_dims=True)


@triton.jit(do_not_specialize=["nth_pass"])
def move_kernel(
    store: Store, order: LookupOrder, scratch: Scratch, nth_pass: int, TILE: tl.constexpr, BITS: tl.constexpr
) -> None:
    """One program owns a sorted tile, and moves its entries to their places in the other buffer.

    An entry moves past those of other tiles that have a lower digit, or the same digit and an earlier tile.
    Entries of one digit stay side by side, so their writes coalesce.
    """
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the last tiles are still in the cache
    table = tl.load(order.tile_table + tile)
    left = _passes(store, table, BITS) - nth_pass
    if left > 0:
        first, stop = tl.load(order.spans + 2 * table), tl.load(order.spans + 2 * table + 1)
        nth, bins = tl.arange(0, TILE), scratch.counts + tl.arange(0, 1 << BITS)
        entry = tl.load(_buffer(order, scratch, left) + tile * TILE + nth)
        earlier = tl.load(bins + (tile - 1) * (1 << BITS), tile > first, other=0)
        elsewhere = tl.load(bins + (stop - 1) * (1 << BITS)) - tl.load(bins + tile * (1 << BITS)) + earlier
        digit = ((entry >> 32).to(tl.int32) >> (nth_pass * BITS)) & ((1 << BITS) - 1)
        passed = tl.gather(tl.cumsum(elsewhere, 0) - elsewhere + earlier, digit, 0)
        tl.store(_buffer(order, scratch, left - 1) + first * TILE + (nth + passed), entry)


class Sort:
    """The sort's kernels for one layout, and for tensors of one signature."""

    def __init__(self, layout: Layout) -> None:
        id_bits = max(table.rows for table in layout.tables).bit_length()
        # The largest table decides the passes, and a digit has the fewest bits that allow so few.
        self._layout, self._passes = layout, triton.cdiv(id_bits, tiles.MAX_DIGIT_BITS)
        self._bits = bits = max(triton.cdiv(id_bits, self._passes), 5)
        shape, warps = {"TILE": lookup_order.TILE, "BITS": bits}, tiles.SORT_WARPS
        features = max(triton.next_power_of_2(len(layout.features)), 32)
        self._expand = BoundKernel(
            expand_kernel, UNPOOLED=layout.unpooled, FEATURES=features, WARPS=warps, num_warps=warps, **shape
        )
        self._sort_tiles = BoundKernel(sort_tile_kernel, WARPS=warps, num_warps=warps, **shape)
        self._total = BoundKernel(
            total_kernel, BITS=bits, TILES=tiles.TOTAL_TILES, BINS=tiles.TOTAL_BINS, num_warps=1
        )
        self._move = BoundKernel(move_kernel, num_warps=tiles.MOVE_WARPS, **shape)

    def __call__(self, store: Store, batch: Lookups, order: LookupOrder, *, clears_fault: bool) -> None:
        """Launch the sort, which fills all of `order` but its `fault`. With `clears_fault` it zeroes that."""
        layout, grid, bins = self._layout, (order.tile_table.shape[0], 1), 1 << self._bits
        counts = order.entries.new_empty(grid[0], bins, dtype=torch.int32)
        scratch = Scratch(torch.empty_like(order.entries), counts)
        buffers = addresses_of(store), addresses_of(order), addresses_of(scratch)
        features = len(layout.features)
        samples = (batch.offsets.shape[0] - 1) // features
        sizes = (samples, batch.indices.shape[0], features, layout.unit, layout.width, layout.item_dim)
        self._expand(grid, *buffers, batch.indices, batch.offsets, *sizes, int(clears_fault))
        for nth_pass in range(self._passes):
            if nth_pass:
                self._sort_tiles(grid, *buffers, nth_pass)
            self._total((bins // tiles.TOTAL_BINS, len(layout.tables)), *buffers, nth_pass)
            self._move(grid, *buffers, nth_pass)
