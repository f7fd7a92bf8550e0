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

BAD_OFFSETS = tl.constexpr(id_errors.BAD_OFFSETS)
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
    """The weighted [n, WIDTH] rows of the ids `index` [n, 1], and the last place of a bad id, or -1.

    `at` gives the ids' places in the batch. A bad id reads zeros. `index` must be 0 where it is not live.
    """
    # As unsigned numbers, negative ids are too large, so one comparison checks both ends.
    valid = index.to(tl.uint32 if index.dtype == tl.int32 else tl.uint64) < table.rows
    rows = read_rows(store, table, index.to(tl.int32), live & valid, WIDTH)
    if weights is not None:
        rows *= tl.load(weights + at, live, other=0.0)
    return rows, tl.max(tl.where(valid, -1, at))


@triton.jit(
    do_not_specialize=["samples", "count", "span", "first"], do_not_specialize_on_alignment=_CALLERS_TENSORS
)
def pool_kernel(
    store: Store, indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor,
    batch_fault: tl.tensor, samples: int, count: int, width: int, span: int, first: int,
    UNPOOLED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program, usually a single warp, pools `span` neighbouring bags of one feature.

    The grid is [samples / span, features from `first`]. Each bag's sum goes to its sample's row and its
    feature's columns of `out` [samples, width].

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

    starts, lengths, broken = _load_bags(offsets, first_bag + lane, lane < bags, count)
    _report_fault(store, batch_fault, BAD_OFFSETS, tl.max(broken))
    longest, bad = tl.max(lengths), -1
    if longest <= tl.sum(tl.cdiv(lengths, ROWS)):
        totals = tl.zeros([ROWS, WIDTH], tl.float32)
        index = tl.load(indices + starts, lengths > 0, other=0)
        for nth in range(longest):
            following = tl.load(indices + starts + nth + 1, nth + 1 < lengths, other=0)
            rows, place = _look_up(store, table, index, weights, starts + nth, nth < lengths, WIDTH)
            totals, bad, index = totals + rows, tl.maximum(bad, place), following
        if is_mean:
            totals *= 1.0 / tl.maximum(lengths, 1)
        tl.store(target + lane * stride, totals, (lane < bags) & (column < table.dim))
    else:
        for bag in range(bags):
            start, length, _ = _load_bags(offsets, first_bag + bag, True, count)
            total = tl.zeros([1, WIDTH], tl.float32)
            index = tl.load(indices + start + lane, lane < length, other=0)
            for at in range(start, start + length, ROWS):
                left = start + length - at
                following = tl.load(indices + at + ROWS + lane, ROWS + lane < left, other=0)
                rows, place = _look_up(store, table, index, weights, at + lane, lane < left, WIDTH)
                total, bad, index = total + tl.sum(rows, 0, keep_dims=True), tl.maximum(bad, place), following
            if is_mean:
                total *= 1.0 / tl.maximum(length, 1)
            tl.store(target + bag * stride, total, column < table.dim)
    _report_fault(store, batch_fault, feature + 1, bad)


@triton.jit(
    do_not_specialize=["samples", "count", "items", "place"], do_not_specialize_on_alignment=_CALLERS_TENSORS
)
def gather_kernel(
    store: Store, indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor,
    batch_fault: tl.tensor, samples: int, count: int, items: int, width: int, place: int,
    UNPOOLED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For the first UNPOOLED features: one program owns every n-th block of ROWS ids of one feature.

    The grid is [n, features from `place`]. Each id's row is copied to its own row of `out` [items, width].
    Bags play no part, so their lengths cannot unbalance the work. Their offsets are still checked.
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
    stride = aligned(width, ALIGN).to(tl.int64)
    for first in range(start + program * ROWS, end, programs * ROWS):
        at = first + lane
        index = tl.load(indices + at, at < stop, other=0)
        rows, bad = _look_up(store, table, index, weights, at, at < stop, WIDTH)
        tl.store(out + at * stride + column, rows, (at < end) & (column < stride))
        _report_fault(store, batch_fault, feature + 1, bad)


def look_up(layout: Layout, store: Store, batch: Lookups, out: Tensor, batch_fault: Tensor | None) -> None:
    """Launch the kernels that fill `out`. A fault is recorded in the store, and in any `batch_fault`."""
    features, bags, count = len(layout.features), len(batch.offsets) - 1, len(batch.indices)
    samples = bags // features
    pooled, items = layout.split_output(out, samples)
    if layout.unpooled:
        group = tiles.unpooled_features(layout)
        tile = group.tile(tiles.ELEMENTS)
        programs = min(len(items) // tile.rows + 1, max(4 * tiles.PROGRAMS // group.size, 128))
        gather_kernel[programs, group.size](
            store, *batch, items, batch_fault, samples, count, *items.shape, group.first, layout.unpooled,
            **tile.arguments(),
        )  # fmt: skip
    shared = (store, *batch, pooled, batch_fault, samples, count, layout.width)
    for group in tiles.groups(layout) if layout.unpooled < features else ():
        tile = group.tile(tiles.ELEMENTS)
        # Long bags are shared out more finely, down to one for each program.
        lookups = min(max(count / tiles.PROGRAMS, tile.rows), tiles.SPAN_LOOKUPS)
        span = min(triton.next_power_of_2(math.ceil(lookups * bags / max(count, 1))), tile.rows)
        grid = (triton.cdiv(samples, span), group.size)
        pool_kernel[grid](*shared, span, group.first, layout.unpooled, **tile.arguments())
