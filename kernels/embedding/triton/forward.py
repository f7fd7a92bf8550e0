"""Forward in Triton: check the ids, read their rows, and pool them."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding import id_errors
from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.triton import tiles
from ctrflow.kernels.embedding.triton.rows import (
    TableInfo,
    aligned,
    load_feature_info,
    load_table_info,
    read_rows,
)
from ctrflow.kernels.launching import BoundKernel

BAD_OFFSETS = tl.constexpr(id_errors.BAD_OFFSETS)
SCANNED_BAGS = tl.constexpr(1024)  # whose lengths `long_bag_kernel` reads at once
_CALLERS_TENSORS = ["indices", "offsets", "weights"]  # these may be slices, of any alignment


@triton.jit
def _report_fault(store: Store, batch_fault: tl.tensor, kind: tl.tensor, place: tl.tensor) -> None:
    """Record a fault for the module and for this batch. A `place` of -1 means no fault."""
    if place >= 0:
        code = (tl.cast(kind, tl.int64) << 32) + place
        tl.atomic_max(store.fault, code)
        if batch_fault is not None:
            tl.atomic_max(batch_fault, code)


@triton.jit
def _load_bags(offsets: tl.tensor, bag: tl.tensor, wanted: tl.tensor, count: int) -> tuple[tl.tensor, ...]:
    """Each bag's start and length, and its number if its offsets are bad, else -1. A bad bag is empty."""
    start, stop = tl.load(offsets + bag, wanted, other=0), tl.load(offsets + bag + 1, wanted, other=0)
    broken = (start < 0) | (stop < start) | (stop > count) | ((bag == 0) & (start != 0))
    return start.to(tl.int32), tl.where(broken, 0, stop - start).to(tl.int32), tl.where(broken, bag, -1)


@triton.jit
def _look_up(
    store: Store, table: TableInfo, index: tl.tensor, weights: tl.tensor, at: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weighted [n, WIDTH] rows of the ids `index` [n, 1], and the place of each bad id, or -1.

    `at` gives the ids' places in the batch. A bad id reads zeros. `index` must be 0 where it is not live.
    """
    # As unsigned numbers, negative ids are too large, so one comparison checks both ends.
    valid = index.to(tl.uint32 if index.dtype == tl.int32 else tl.uint64) < table.rows
    rows = read_rows(store, table, index.to(tl.int32), live & valid, WIDTH)
    if weights is not None:
        rows *= tl.load(weights + at, live, other=0.0)
    return rows, tl.where(valid, -1, at)


@triton.jit
def _pool_bag(
    store: Store, table: TableInfo, indices: tl.tensor, weights: tl.tensor, start: tl.tensor,
    length: tl.tensor, is_mean: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Pool one bag, ROWS ids at a time. Returns its [1, WIDTH] sum, and the last place of a bad id, or -1."""
    lane = tl.arange(0, ROWS)[:, None]
    totals, bad = tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS, 1], -1, tl.int32)
    index = tl.load(indices + start + lane, lane < length, other=0)
    for at in range(start, start + length, ROWS):
        left = start + length - at
        following = tl.load(indices + at + ROWS + lane, ROWS + lane < left, other=0)
        rows, place = _look_up(store, table, index, weights, at + lane, lane < left, WIDTH)
        totals, bad, index = totals + rows, tl.maximum(bad, place), following
    total = tl.sum(totals, 0, keep_dims=True)
    if is_mean:
        total *= 1.0 / tl.maximum(length, 1)
    return total, tl.max(bad)


@triton.jit(
    do_not_specialize=["samples", "count", "limit", "span", "first"],
    do_not_specialize_on_alignment=_CALLERS_TENSORS,
)
def pool_kernel(
    store: Store, indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor,
    batch_fault: tl.tensor, samples: int, count: int, width: int, limit: int, span: int, first: int,
    UNPOOLED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program, usually a single warp, pools `span` neighbouring bags of one feature.

    The grid is [samples / span, features from `first`]. Each bag's sum goes to its sample's row and its
    feature's columns of `out` [samples, width]. Bags of over `limit` ids are left to `long_bag_kernel`.

    Speed comes from keeping ROWS row loads in flight whatever the bags' lengths. The tile takes one id from
    each bag, or ROWS ids from one bag, whichever needs fewer iterations. The next iteration's ids are loaded
    while this iteration's rows arrive.
    """
    feature, table_number, first_column, is_mean = load_feature_info(store, first + tl.program_id(1))
    if UNPOOLED > 0 and feature < UNPOOLED:
        return
    table = load_table_info(store, table_number, ALIGN, DIM)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    first_sample, stride = tl.program_id(0) * span, aligned(width, ALIGN).to(tl.int64)
    bags, first_bag = tl.minimum(span, samples - first_sample), feature * samples + first_sample
    target = out + first_sample * stride + aligned(first_column, ALIGN) + column

    first_lengths, first_broken = _load_bags(offsets, first_bag + lane, lane < bags, count)[1:]
    first_lengths, bad = tl.where(first_lengths > limit, 0, first_lengths), -1
    if (span > ROWS) | (tl.max(first_lengths) <= tl.sum(tl.cdiv(first_lengths, ROWS))):
        for done in range(0, bags, ROWS):
            # Do not carry the lengths over from the iteration before. Where a carried value only bounds an
            # inner loop, Triton 3.6 wrongly keeps its first value.
            starts, lengths, broken = _load_bags(offsets, first_bag + done + lane, done + lane < bags, count)
            _report_fault(store, batch_fault, BAD_OFFSETS, tl.max(broken))
            lengths = tl.where(lengths > limit, 0, lengths)
            totals = tl.zeros([ROWS, WIDTH], tl.float32)
            index = tl.load(indices + starts, lengths > 0, other=0)
            at, stops = starts, starts + lengths
            for _step in range(tl.max(lengths)):
                following = tl.load(indices + (at + 1), at + 1 < stops, other=0)
                rows, place = _look_up(store, table, index, weights, at, at < stops, WIDTH)
                totals, bad, index, at = totals + rows, tl.maximum(bad, tl.max(place)), following, at + 1
            if is_mean:
                totals *= 1.0 / tl.maximum(lengths, 1)
            tl.store(target + (done + lane) * stride, totals, (done + lane < bags) & (column < table.dim))
    else:
        _report_fault(store, batch_fault, BAD_OFFSETS, tl.max(first_broken))
        for bag in range(bags):
            start, length, _ = _load_bags(offsets, first_bag + bag, True, count)
            length = tl.where(length > limit, 0, length)
            total, place = _pool_bag(store, table, indices, weights, start, length, is_mean, ROWS, WIDTH)
            tl.store(target + bag * stride, total, column < table.dim)
            bad = tl.maximum(bad, place)
    _report_fault(store, batch_fault, feature + 1, bad)


@triton.jit(
    do_not_specialize=["samples", "count", "limit", "features"],
    do_not_specialize_on_alignment=_CALLERS_TENSORS,
)
def long_bag_kernel(
    store: Store, indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor,
    batch_fault: tl.tensor, samples: int, count: int, width: int, limit: int, features: int,
    UNPOOLED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program of many warps owns every n-th bag, and pools those of over `limit` ids into `out`.

    A single warp would still be busy with such a bag long after the rest of the batch was done. Bags are
    counted in `Layout.feature_order`.
    """
    programs, column = tl.num_programs(0), tl.arange(0, WIDTH)[None, :]
    for first in range(tl.program_id(0), features * samples, programs * SCANNED_BAGS):
        numbers = first + tl.arange(0, SCANNED_BAGS) * programs
        exists = numbers < features * samples
        owners = load_feature_info(store, tl.where(exists, numbers // samples, 0))[0]
        bags = owners * samples + numbers % samples
        lengths = _load_bags(offsets, bags, exists & (owners >= UNPOOLED), count)[1]
        waiting = tl.where(lengths > limit, numbers, -1)
        number = tl.max(waiting)
        while number >= 0:
            feature, table_number, first_column, is_mean = load_feature_info(store, number // samples)
            table, sample = load_table_info(store, table_number, ALIGN, DIM), number % samples
            start, length, _ = _load_bags(offsets, feature * samples + sample, True, count)
            total, bad = _pool_bag(store, table, indices, weights, start, length, is_mean, ROWS, WIDTH)
            target = out + sample * aligned(width, ALIGN).to(tl.int64) + aligned(first_column, ALIGN)
            tl.store(target + column, total, column < table.dim)
            _report_fault(store, batch_fault, feature + 1, bad)
            number = tl.max(tl.where(waiting < number, waiting, -1))


@triton.jit(
    do_not_specialize=["samples", "count", "items", "place"], do_not_specialize_on_alignment=_CALLERS_TENSORS
)
def gather_kernel(
    store: Store, indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor,
    batch_fault: tl.tensor, samples: int, count: int, width: int, items: int, item_dim: int, place: int,
    UNPOOLED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For the first UNPOOLED features: one program owns every n-th block of ROWS ids of one feature.

    The grid is [n, features from `place`]. Each id's row is copied to its own row of [items, item_dim],
    which follows the pooled [samples, width] in `out`. Bags play no part, so their lengths cannot unbalance
    the work. Their offsets are still checked.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    feature, table_number, _, _ = load_feature_info(store, place + tl.program_id(1))
    if feature >= UNPOOLED:
        return
    table = load_table_info(store, table_number, ALIGN, DIM)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    for sample in range(program * ROWS, samples, programs * ROWS):
        broken = _load_bags(offsets, feature * samples + sample + lane, sample + lane < samples, count)[2]
        _report_fault(store, batch_fault, BAD_OFFSETS, tl.max(broken))

    limit = tl.minimum(count, items)
    start = tl.minimum(tl.maximum(tl.load(offsets + feature * samples), 0), limit).to(tl.int32)
    stop = tl.minimum(tl.maximum(tl.load(offsets + (feature + 1) * samples), 0), limit).to(tl.int32)
    end = items if feature == UNPOOLED - 1 else stop  # ids past the last offset get zeros
    out += samples * aligned(width, ALIGN).to(tl.int64)
    stride = aligned(item_dim, ALIGN).to(tl.int64)
    for first in range(start + program * ROWS, end, programs * ROWS):
        at = first + lane
        index = tl.load(indices + at, at < stop, other=0)
        rows, bad = _look_up(store, table, index, weights, at, at < stop, WIDTH)
        tl.store(out + at * stride + column, rows, (at < end) & (column < stride))
        _report_fault(store, batch_fault, feature + 1, tl.max(bad))


class Forward:
    """The forward kernels of one layout, for tensors of one signature."""

    def __init__(self, layout: Layout) -> None:
        self._layout, unpooled = layout, layout.unpooled
        self._pools: list[tuple[BoundKernel, tiles.FeatureGroup, int]] = []  # each with its tile's rows
        if unpooled:
            group = tiles.unpooled_features(layout)
            tile = group.tile(tiles.ELEMENTS)
            self._gather = BoundKernel(gather_kernel, UNPOOLED=unpooled, **tile.arguments()), group, tile.rows
        for group in tiles.groups(layout) if unpooled < len(layout.features) else ():
            tile = group.tile(tiles.ELEMENTS)
            options = tile.arguments() | tile.register_limit(tiles.POOL_REGISTERS)
            self._pools.append((BoundKernel(pool_kernel, UNPOOLED=unpooled, **options), group, tile.rows))
        tile = tiles.all_features(layout).tile(tiles.ELEMENTS)
        tile = tile._replace(rows=tile.rows * tiles.LONG_WARPS // tile.warps, warps=tiles.LONG_WARPS)
        self._pool_long_bags = BoundKernel(long_bag_kernel, UNPOOLED=unpooled, **tile.arguments())

    def __call__(self, store: Store, batch: Lookups, out: Tensor, batch_fault: Tensor | None) -> None:
        """Launch the kernels that fill `out`. A fault is recorded in the store, and in any `batch_fault`."""
        layout, bags, count = self._layout, batch.offsets.shape[0] - 1, batch.indices.shape[0]
        samples = bags // len(layout.features)
        if layout.unpooled:
            gather, group, rows = self._gather
            items = (out.numel() - samples * layout.width) // layout.item_dim
            programs = min(items // rows + 1, max(4 * tiles.PROGRAMS // group.size, 128))
            sizes = (samples, count, layout.width, items, layout.item_dim, group.first)
            gather((programs, group.size), store, *batch, out, batch_fault, *sizes)
        if not self._pools:
            return
        limit = _longest_usual_bag(bags, count)
        shared = (store, *batch, out, batch_fault, samples, count, layout.width, limit)
        for pool, group, rows in self._pools:
            span = _span(bags, count, rows)
            pool((math.ceil(samples / span), group.size), *shared, span, group.first)
        programs = min(count // (limit + 1), tiles.LONG_PROGRAMS)
        self._pool_long_bags((programs, 1), *shared, len(layout.features))


def _longest_usual_bag(bags: int, count: int) -> int:
    """The length above which a bag goes to `long_bag_kernel`.

    Such a bag is far longer than the mean, and holds more than one program's share of the batch's ids.
    """
    if count <= bags + tiles.LONG_BAG:  # looking for long bags would take longer than it is likely to save
        return count
    return min(max(tiles.LONG_BAG, 4 * count // bags, count // tiles.PROGRAMS), count)


def _span(bags: int, count: int, rows: int) -> int:
    """How many bags one program of `pool_kernel` takes, with a tile of this many `rows`.

    Long bags are shared out finely, down to one for each program. Very short ones fill several tiles, since
    starting a program would otherwise take as long as its work.
    """
    mean_length = max(count, 1) / bags
    in_one_tile = min(tiles.SPAN_LOOKUPS / mean_length, rows)
    worth_a_program = tiles.SHORT_LOOKUPS / max(mean_length, 1)
    to_fill_the_gpu = max(count / tiles.PROGRAMS, rows) / mean_length  # a small batch is cut more finely
    span = math.ceil(min(max(in_one_tile, worth_a_program), to_fill_the_gpu))
    return 1 << (span - 1).bit_length()  # rounded up to a power of two
