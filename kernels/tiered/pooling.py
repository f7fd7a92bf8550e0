"""Pooling for serving, with partial sums and with tables that may lie in pinned host memory.

`mask_kernel` and `rewrite_kernel` replace the ids of one cluster in a bag by the id of their sum, as
`ctrflow.cache.clusters` does on a CPU. `tiered_kernel` sums each bag in pieces of PIECE ids, and
`join_kernel` adds the pieces up. The second axis of every grid is the lookup: a row of `lookups`.
`items_kernel` looks up the ids of a sequence, which are not pooled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.embedding.triton.rows import aligned
from ctrflow.kernels.tiered.arguments import ALIGN as TABLE_ALIGN
from ctrflow.kernels.tiered.arguments import LookupGroup, LookupInfo, Tiers

ALIGN = tl.constexpr(TABLE_ALIGN)
IDS, PROGRAMS = 32, 8192  # ids that a warp rewrites at a time, and the most warps for a lookup
MAX_IDS = 1 << 29  # of a batch, whose hash tables are numbered in 32 bits
_FIELDS = tl.constexpr(len(LookupInfo._fields))


class Tile(NamedTuple):
    """The size of a program that pools."""

    piece: int  # ids of a bag that it sums
    elements: int  # row values that it has in flight
    warps: int


# The tiles for tables in the GPU's memory, and in the host's. Each round of loads from the host pays for
# translating its pages' addresses, so HOST_TILE loads a whole piece of usual rows in one round.
DEVICE_TILE, HOST_TILE = Tile(128, 4096, 4), Tile(256, 32768, 16)


@triton.jit
def _load_lookup(lookups: tl.tensor) -> LookupInfo:
    """This program's row of `lookups`."""
    at = lookups + tl.program_id(1) * _FIELDS
    return LookupInfo(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        aligned(tl.load(at + 5), ALIGN), tl.load(at + 6), aligned(tl.load(at + 7), ALIGN), tl.load(at + 8),
        aligned(tl.load(at + 9), ALIGN), tl.load(at + 10),
    )  # fmt: skip


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """The number of set bits in each int32, which must not be negative."""
    word = word - (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    word += word >> 8
    return (word + (word >> 16)) & 63


@triton.jit
def _rank(index: tl.tensor, ids: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether each id is in the subset that a rank `index` describes, and its number there if it is."""
    pair = index + (ids >> 5) * 2
    word, before = tl.load(pair, live, other=0), tl.load(pair + 1, live, other=0)
    return word >> (ids & 31) & 1 != 0, before + _count_bits(word & ~(-1 << (ids & 31)))


@triton.jit
def _place(tiers: Tiers, lookup: LookupInfo, ids: tl.tensor) -> tl.tensor:
    """Each id's entry of `Tiers.places`, or -1 for an id that is in no cluster, or outside the table."""
    index = tiers.places + lookup.first_place
    is_clustered, number = _rank(index, ids, (ids >= 0) & (ids < lookup.rows))
    return tl.load(index + 2 * tl.cdiv(lookup.rows, 32) + number, is_clustered, other=-1)


@triton.jit
def _bag_at(offsets: tl.tensor, samples: int, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The start and the stop of the bags that hold the places `at`, found by bisection."""
    bag, left = at * 0, samples
    while left > 1:
        bag = tl.where(tl.load(offsets + bag + left // 2) <= at, bag + left // 2, bag)
        left -= left // 2
    return tl.load(offsets + bag), tl.load(offsets + bag + 1)


@triton.jit(do_not_specialize=["samples"])
def mask_kernel(
    tiers: Tiers, lookups: tl.tensor, indices: tl.tensor, offsets: tl.tensor, entries: tl.tensor,
    slots: tl.tensor, samples: int, IDS: tl.constexpr,
) -> None:  # fmt: skip
    """Find which members of each cluster each bag holds. One program owns every n-th block of IDS ids.

    A program is one warp, and its blocks ignore the bags' bounds, so long bags unbalance nothing. Each bag
    has a hash table in `entries`, of two slots for each id. A slot is two int32: a cluster's key, and a mask.
    The mask's low byte has the members that occur, and its second byte those that occur twice. Each id leaves
    the number of its slot in `slots`.
    """
    lookup = _load_lookup(lookups)
    offsets += lookup.number * samples
    end = tl.load(offsets + samples)
    for first in range(tl.load(offsets) + tl.program_id(0) * IDS, end, tl.num_programs(0) * IDS):
        is_live = first + tl.arange(0, IDS) < end
        at = tl.minimum(first + tl.arange(0, IDS), end - 1)
        place = _place(tiers, lookup, tl.load(indices + at))
        start, stop = _bag_at(offsets, samples, at)
        key, is_member = (place >> 3) + 1, is_live & (place >= 0)
        slot = 2 * start + ((key.to(tl.int64) * 0x9E3779B1 & 0xFFFFFFFF) * 2 * (stop - start) >> 32).to(
            tl.int32
        )
        is_waiting = is_member
        while tl.max(is_waiting.to(tl.int32)) > 0:
            # atomic_cas takes no mask, so the ids that are done compare with -1, which no slot holds.
            owner = tl.atomic_cas(entries + 2 * slot, tl.where(is_waiting, 0, -1), key, sem="relaxed")
            is_waiting &= (owner != 0) & (owner != key)
            slot = tl.where(is_waiting, tl.where(slot + 1 < 2 * stop, slot + 1, 2 * start), slot)
        bit = 1 << (place & 7)
        before = tl.atomic_or(entries + 2 * slot + 1, bit, is_member, sem="relaxed")
        tl.atomic_or(entries + 2 * slot + 1, bit << 8, is_member & (before & bit != 0), sem="relaxed")
        tl.store(slots + at, slot, is_live)


@triton.jit(do_not_specialize=["samples"])
def rewrite_kernel(
    tiers: Tiers, lookups: tl.tensor, indices: tl.tensor, offsets: tl.tensor, entries: tl.tensor,
    reads: tl.tensor, saved: tl.tensor, samples: int, IDS: tl.constexpr,
) -> None:  # fmt: skip
    """Turn each id's slot in `reads` into what to read. One program owns every n-th block of IDS ids.

    A mask's lowest member reads the mask's sum, and the other members get -1. `saved` counts those for each
    lookup. An id that occurs twice is left out of the mask and read by itself, so no race decides anything,
    and results repeat exactly.
    """
    lookup = _load_lookup(lookups)
    offsets += lookup.number * samples
    end, skipped = tl.load(offsets + samples), tl.zeros([IDS], tl.int64)
    for first in range(tl.load(offsets) + tl.program_id(0) * IDS, end, tl.num_programs(0) * IDS):
        at = first + tl.arange(0, IDS)
        own = tl.load(indices + at, at < end, other=-1)
        place = _place(tiers, lookup, own)
        found = tl.load(entries + 2 * tl.load(reads + at, at < end, other=0) + 1, place >= 0, other=0)
        mask, bit = found & 255 & ~(found >> 8), 1 << (place & 7)
        spread = mask | mask >> 1 | mask >> 2 | mask >> 3
        total = lookup.rows.to(tl.int32) + (place >> 3) + mask - 1 - _count_bits(spread | spread >> 4)
        is_alone, is_lowest = (mask & bit == 0) | (mask == bit), mask & (bit - 1) == 0
        tl.store(reads + at, tl.where(is_alone, own, tl.where(is_lowest, total, -1)), at < end)
        skipped += ~is_alone & ~is_lowest
    if tl.max(skipped) > 0:
        tl.atomic_add(saved + lookup.number, tl.sum(skipped), sem="relaxed")


@triton.jit
def _first_piece(offsets: tl.tensor, bag: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """The number of a bag's first piece. The numbers have gaps, so that no prefix sum is needed."""
    return bag + tl.cdiv(tl.load(offsets + bag) - tl.load(offsets), PIECE)


@triton.jit(do_not_specialize=["samples", "width"])
def tiered_kernel(
    tiers: Tiers, lookups: tl.tensor, reads: tl.tensor, offsets: tl.tensor, out: tl.tensor, pieces: tl.tensor,
    samples: int, width: int, PIECE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    IS_BAG: tl.constexpr, HAS_SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one piece of a bag, with ROWS reads in flight, so long bags unbalance nothing.

    A bag's first piece goes to `out` [samples, width], and its later ones to `pieces` [n, DIM]. The pieces of
    a bag run side by side, and so share the translation of host addresses, which costs more than the bytes.
    Ids outside the table read nothing.
    """
    lookup, piece = _load_lookup(lookups), tl.program_id(0)
    offsets += lookup.number * samples
    bag, number = piece, 0
    if IS_BAG:
        bag, left = 0, samples
        while left > 1:
            bag = tl.where(_first_piece(offsets, bag + left // 2, PIECE) <= piece, bag + left // 2, bag)
            left -= left // 2
        number = piece - _first_piece(offsets, bag, PIECE)
    start, stop = tl.load(offsets + bag) + number * PIECE, tl.load(offsets + bag + 1)
    if number == 0 or start < stop:
        # The first round stands before the loop, so that a piece of one round holds no running totals.
        stop, lane = tl.minimum(stop, start + PIECE), tl.arange(0, ROWS)[:, None]
        read = tl.load(reads + start + lane, start + lane < stop, other=-1)
        totals = _read(tiers, lookup, read, WIDTH, DIM, HAS_SUMS)
        if IS_BAG and ROWS < PIECE:
            for at in range(start + ROWS, stop, ROWS):
                read = tl.load(reads + at + lane, at + lane < stop, other=-1)
                totals += _read(tiers, lookup, read, WIDTH, DIM, HAS_SUMS)
        total = tl.sum(totals, 0)
        first = out + tl.cast(bag, tl.int64) * width + lookup.column
        later = pieces + (tl.load(offsets) // PIECE + lookup.number + piece - bag - 1).to(tl.int64) * DIM
        tl.store(tl.where(number == 0, first, later) + tl.arange(0, WIDTH), total, tl.arange(0, WIDTH) < DIM)


@triton.jit
def _either(condition: tl.tensor, first: tl.tensor, second: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """`tl.where` for [n, 1] pointers to float32 rows in two buffers.

    AMD's compiler can choose between buffers only by integer addresses. Those forget the rows' alignment,
    which wide loads need, so it is stated again.
    """
    BYTES: tl.constexpr = 16 if DIM % 4 == 0 else 8 if DIM % 2 == 0 else 4
    address = tl.where(condition, first.to(tl.int64), second.to(tl.int64))
    return tl.multiple_of(address.to(first.dtype), [BYTES, BYTES])


@triton.jit
def _read(
    tiers: Tiers, lookup: LookupInfo, read: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr,
    HAS_SUMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The [n, WIDTH] float32 rows and partial sums that `read` [n, 1] names, or zeros for a bad id.

    Each read goes to one of `hot`, `rows` and `sums`. All the buffers that hold float32 share one load, which
    saves registers.
    """
    column, row = tl.arange(0, WIDTH)[None, :], read.to(tl.int64)
    exists = (row >= 0) & (row < lookup.rows + (lookup.sums if HAS_SUMS else 0))
    is_cold_row = exists & (row < lookup.rows)
    float_rows = tiers.sums + lookup.first_sum + (row - lookup.rows) * DIM
    if tiers.hot is not None and tiers.hot_index is not None:
        is_hot, slot = _rank(tiers.hot_index + lookup.first_index, read, exists)
        float_rows = _either(is_hot, tiers.hot + lookup.first_hot + slot.to(tl.int64) * DIM, float_rows, DIM)
        is_cold_row &= ~is_hot
    rows = tiers.rows + lookup.first_row + row * DIM
    if tiers.rows.dtype == tiers.sums.dtype:
        values = tl.load(
            _either(is_cold_row, rows, float_rows, DIM) + column, exists & (column < DIM), other=0.0
        )
    else:
        values = tl.load(rows + column, is_cold_row & (column < DIM), other=0).to(tl.float32)
        if tiers.scales is not None:
            pair = tiers.scales + lookup.first_scale + row * 2
            scale, lowest = tl.load(pair, is_cold_row, other=0.0), tl.load(pair + 1, is_cold_row, other=0.0)
            values = values * scale + lowest
        if HAS_SUMS or tiers.hot is not None:
            values += tl.load(float_rows + column, exists & ~is_cold_row & (column < DIM), other=0.0)
    return values


@triton.jit(do_not_specialize=["items"], do_not_specialize_on_alignment=["ids", "count"])
def items_kernel(
    tiers: Tiers, lookups: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tensor, items: int,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies the rows of ROWS ids to `out` [items, DIM], without pooling them.

    Only the first `count` ids are read, and the other rows of `out` get zeros.
    """
    at, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    read = tl.load(ids + at, at < tl.load(count), other=-1)
    rows = _read(tiers, _load_lookup(lookups), read, WIDTH, DIM, False)
    tl.store(out + at.to(tl.int64) * DIM + column, rows, (at < items) & (column < DIM))


@triton.jit(do_not_specialize=["samples", "width"])
def join_kernel(
    lookups: tl.tensor, offsets: tl.tensor, out: tl.tensor, pieces: tl.tensor, samples: int, width: int,
    PIECE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a bag's vector in `out`. It adds the bag's later `pieces`, and takes any mean.

    The order of the sum is fixed, so results repeat without atomics.
    """
    lookup, sample = _load_lookup(lookups), tl.program_id(0)
    offsets += lookup.number * samples
    length = tl.load(offsets + sample + 1) - tl.load(offsets + sample)
    lane, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    target = out + sample.to(tl.int64) * width + lookup.column + column
    total, count = tl.load(target, column < DIM), tl.cdiv(length, PIECE) - 1
    first = tl.load(offsets) // PIECE + lookup.number + _first_piece(offsets, sample, PIECE) - sample
    for piece in range(0, count, ROWS):
        rows = pieces + (first + piece + lane).to(tl.int64) * DIM + column
        total += tl.sum(tl.load(rows, (piece + lane < count) & (column < DIM), other=0.0), 0, keep_dims=True)
    if lookup.is_mean != 0:
        total *= 1.0 / tl.maximum(length, 1)
    tl.store(target, total, column < DIM)


def pool(
    tiers: Tiers, groups: Sequence[LookupGroup], indices: Tensor, offsets: Tensor, out: Tensor, saved: Tensor
) -> None:
    """Pool a batch into `out` [samples, width], and add each lookup's saved reads to `saved` [lookups].

    The int32 bags are ordered by lookup and then by sample. Their offsets are not checked, and must be valid.
    """
    (samples, width), count = out.shape, len(indices)
    if count >= MAX_IDS:
        raise ValueError(f"A batch of {count:,} ids is too large. Split it.")
    if any(group.is_cached for group in groups):
        entries, rewritten = indices.new_zeros(4 * count + 2), indices.new_empty(count + 1)
    for lookups, dim, is_bag, is_cached in groups:
        if is_cached:
            grid, scratch = (min(count // IDS + 1, PROGRAMS), len(lookups)), (entries, rewritten)
            mask_kernel[grid](tiers, lookups, indices, offsets, *scratch, samples, IDS, num_warps=1)
            rewrite_kernel[grid](tiers, lookups, indices, offsets, *scratch, saved, samples, IDS, num_warps=1)
        piece, elements, warps = DEVICE_TILE if tiers.rows.is_cuda else HOST_TILE
        columns, extra_pieces = triton.next_power_of_2(dim), (count // piece + 1) * is_bag
        rows, warps = (min(max(elements // columns, 1), piece), warps) if is_bag else (1, 1)
        reads, pieces = rewritten if is_cached else indices, out.new_empty(extra_pieces + len(saved), dim)
        shared, shape = (offsets, out, pieces, samples, width, piece), (rows, columns, dim, is_bag, is_cached)
        tiered_kernel[samples + extra_pieces, len(lookups)](
            tiers, lookups, reads, *shared, *shape, num_warps=warps
        )
        if is_bag:
            join_kernel[samples, len(lookups)](
                lookups, *shared, max(512 // columns, 1), columns, dim, num_warps=1
            )


def gather(tiers: Tiers, group: LookupGroup, ids: Tensor, count: Tensor) -> Tensor:
    """Return [ids, dim] float32: the rows of the first `count` int32 ids, in the group's one lookup.

    `count` is a scalar on the device, so a CUDA graph reads no more rows than a batch has.
    """
    out, columns = ids.new_empty(len(ids), group.dim, dtype=torch.float32), triton.next_power_of_2(group.dim)
    rows = max(DEVICE_TILE.elements // columns, 1)
    items_kernel[(triton.cdiv(len(ids), rows),)](
        tiers, group.lookups, ids, count, out, len(ids), rows, columns, group.dim, num_warps=DEVICE_TILE.warps
    )
    return out
