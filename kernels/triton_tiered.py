"""Pooling for serving, with partial sums and with tables that may lie in pinned host memory."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.triton_rows import aligned

ALIGN = tl.constexpr(128)  # elements, at which each table starts in its buffers
WINDOW = tl.constexpr(4096)  # ids are compared within pieces of a bag, so that the work stays linear
ELEMENTS, MAX_ROWS, WARPS = 4096, 128, 4  # of the tile in which a bag is pooled
OWN_IDS, OTHER_IDS, REWRITERS = 32, 128, 2048


class Tiers(NamedTuple):
    """Flat buffers that all tables share. The first three may be pinned; the rest are on the GPU."""

    rows: Tensor  # float32, float16 or uint8
    scales: Tensor | None  # float32 pairs, for uint8
    sums: Tensor  # float32. A table's sums are numbered after its rows
    places: Tensor  # int32 for each row: its cluster's first sum * 8 + its bit, or -1
    hot: Tensor | None  # float32 copies of some rows and sums
    hot_index: Tensor | None  # int32 pairs, for each 32 of them: which are hot, and how many were before


class Line(NamedTuple):
    """One lookup: its number, its first column in the output, and where its table starts in each buffer."""

    number: int
    column: int
    is_mean: int
    rows: int
    sums: int
    first_row: int
    first_scale: int
    first_sum: int
    first_place: int
    first_hot: int
    first_index: int


class Group(NamedTuple):
    """Lookups that one launch serves."""

    lines: Tensor  # [lookups, fields of Line] int64
    dim: int
    is_bag: bool
    is_cached: bool


_FIELDS = tl.constexpr(len(Line._fields))


@triton.jit
def _line(lines: tl.tensor) -> Line:
    at = lines + tl.program_id(1) * _FIELDS
    return Line(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        aligned(tl.load(at + 5), ALIGN), tl.load(at + 6), aligned(tl.load(at + 7), ALIGN), tl.load(at + 8),
        aligned(tl.load(at + 9), ALIGN), tl.load(at + 10),
    )  # fmt: skip


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """Of int32 that are not negative."""
    word = word - (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    word += word >> 8
    return (word + (word >> 16)) & 63


@triton.jit
def _place(tiers: Tiers, line: Line, ids: tl.tensor) -> tl.tensor:
    return tl.load(tiers.places + line.first_place + ids, (ids >= 0) & (ids < line.rows), other=-1)


@triton.jit(do_not_specialize=["samples"])
def rewrite_kernel(
    tiers: Tiers, lines: tl.tensor, indices: tl.tensor, offsets: tl.tensor, reads: tl.tensor,
    saved: tl.tensor, samples: int, OWN: tl.constexpr, OTHERS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes OWN neighbouring ids at a time, whatever their bags, so long bags unbalance nothing.

    Each id is compared with the rest of its bag in registers. A cluster's first id becomes the read of its
    whole mask, and its later ones become -1. There is no sort and no race, so results repeat exactly.
    """
    line = _line(lines)
    offsets += line.number * samples
    end = tl.load(offsets + samples)
    for first in range(tl.load(offsets) + tl.program_id(0) * OWN, end, tl.num_programs(0) * OWN):
        at = tl.minimum(first + tl.arange(0, OWN), end - 1)
        own = tl.load(indices + at)
        place = _place(tiers, line, own)
        bag, left = tl.zeros([OWN], tl.int32), samples
        while left > 1:
            bag = tl.where(tl.load(offsets + bag + left // 2) <= at, bag + left // 2, bag)
            left -= left // 2
        start = at - (at - tl.load(offsets + bag)) % WINDOW
        stop = tl.minimum(start + WINDOW, tl.load(offsets + bag + 1))
        last = tl.max(stop)

        found = tl.zeros([OWN, OTHERS], tl.int32)  # a byte of all members present, and one of the earlier
        for begin in range(tl.min(start), last, OTHERS):
            other = begin + tl.arange(0, OTHERS)[None, :]
            theirs = _place(tiers, line, tl.load(indices + other, other < last, other=-1))
            is_mate = (
                (theirs >> 3 == place[:, None] >> 3) & (other >= start[:, None]) & (other < stop[:, None])
            )
            found |= tl.where(is_mate, tl.where(other < at[:, None], 257, 1) << (theirs & 7), 0)
        present = tl.reduce(found, 1, _either)
        mask, earlier, bit = present & 255, present >> 8, 1 << (place & 7)

        is_alone = (place < 0) | (mask == bit) | (earlier & bit != 0)  # the last is a repeat
        spread = mask | mask >> 1 | mask >> 2 | mask >> 3
        total = line.rows.to(tl.int32) + (place >> 3) + mask - 1 - _count_bits(spread | spread >> 4)
        read, is_live = (
            tl.where(is_alone, own, tl.where(earlier == 0, total, -1)),
            first + tl.arange(0, OWN) < end,
        )
        tl.store(reads + at, read, is_live)
        tl.atomic_add(saved + line.number, tl.sum((is_live & (read < 0)).to(tl.int64)), sem="relaxed")


@triton.jit(do_not_specialize=["samples", "width"])
def tiered_kernel(
    tiers: Tiers, lines: tl.tensor, reads: tl.tensor, offsets: tl.tensor, out: tl.tensor, samples: int,
    width: int, ROWS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, HAS_SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program pools one bag into `out` [samples, width], with ROWS reads in flight.

    Each read goes to one of three buffers, and the other two loads are masked. Host rows cross the bus
    straight into registers, with no staging copy. Ids outside the table read nothing.
    """
    line, sample = _line(lines), tl.program_id(0)
    bag = offsets + line.number * samples + sample
    start, stop = tl.load(bag), tl.load(bag + 1)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    totals = tl.zeros([ROWS, WIDTH], tl.float32)
    read = tl.load(reads + start + lane, start + lane < stop, other=-1)
    for at in range(start, stop, ROWS):
        following = tl.load(reads + at + ROWS + lane, at + ROWS + lane < stop, other=-1)
        row = read.to(tl.int64)
        is_cold = (row >= 0) & (row < line.rows + line.sums)
        if tiers.hot is not None:
            entry = tiers.hot_index + line.first_index + (row >> 5) * 2
            word = tl.load(entry, is_cold, other=0)
            slot = tl.load(entry + 1, is_cold, other=0) + _count_bits(word & ~(-1 << (read & 31)))
            is_hot = word >> (read & 31) & 1 != 0
            is_cold &= ~is_hot
            hot = tiers.hot + line.first_hot + slot.to(tl.int64) * DIM + column
            totals += tl.load(hot, is_hot & (column < DIM), other=0.0)
        is_row = is_cold & (row < line.rows)
        values = tl.load(tiers.rows + line.first_row + row * DIM + column, is_row & (column < DIM), other=0)
        values = values.to(tl.float32)
        if tiers.scales is not None:
            pair = tiers.scales + line.first_scale + row * 2
            values = values * tl.load(pair, is_row, other=0.0) + tl.load(pair + 1, is_row, other=0.0)
        if HAS_SUMS:
            sums = tiers.sums + line.first_sum + (row - line.rows) * DIM + column
            values += tl.load(sums, is_cold & ~is_row & (column < DIM), other=0.0)
        totals, read = totals + values, following
    total = tl.sum(totals, 0, keep_dims=True)
    if line.is_mean != 0:
        total *= 1.0 / tl.maximum(stop - start, 1)
    tl.store(out + sample.to(tl.int64) * width + line.column + column, total, column < DIM)


def pool(
    tiers: Tiers, groups: Sequence[Group], indices: Tensor, offsets: Tensor, out: Tensor, saved: Tensor
) -> None:
    """Feature-major int32 bags, whose offsets must be sound. Adds each lookup's saved reads to `saved`."""
    samples, width = out.shape
    rewritten = indices.new_empty(len(indices) if any(group.is_cached for group in groups) else 0)
    for lines, dim, is_bag, is_cached in groups:
        if is_cached:
            grid = min(len(indices) // OWN_IDS + 1, REWRITERS), len(lines)
            rewrite_kernel[grid](
                tiers, lines, indices, offsets, rewritten, saved, samples, OWN_IDS, OTHER_IDS
            )
        columns = triton.next_power_of_2(dim)
        rows = min(max(ELEMENTS // columns, 1), MAX_ROWS) if is_bag else 1
        arguments = (rewritten if is_cached else indices, offsets, out, samples, width, rows, columns, dim)
        tiered_kernel[samples, len(lines)](
            tiers, lines, *arguments, is_cached, num_warps=WARPS if is_bag else 1
        )
