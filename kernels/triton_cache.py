"""The kernels of `RowCache`, in the order in which they run. None makes the host wait."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

ABSENT, COMING = tl.constexpr(-1), tl.constexpr(-2)  # in `slot_of`
MISSED, FREED, LOOKUPS, FETCHED, STRANDED = map(tl.constexpr, range(5))  # the places in `counts`
HOTTEST = tl.constexpr(7)  # also the mask of a mark's heat
_FROM_THE_CALLER = ["indices", "offsets"]


class Directory(NamedTuple):
    """Which row is where. All but the last two are int32."""

    slot_of: Tensor  # [rows]
    row_of: Tensor  # [slots], or ABSENT
    marks: Tensor  # [slots]: the last batch that read the slot, times 8, plus its heat
    hands: Tensor  # [programs of `evict_kernel`]: the next slot of each
    missed: Tensor  # [slots]: the rows that this batch lacks
    freed: Tensor  # [slots]: and the slots that they get, or ABSENT
    readers: (
        Tensor  # [features, 3] int64: a feature's place in the batch, its table's first row, and its rows
    )
    counts: Tensor  # int64. MISSED and FREED are of this batch, and the rest of all so far


@triton.jit
def _lookups(cache: Directory, offsets: tl.tensor, samples: int) -> tuple[tl.tensor, ...]:
    """Where this program's feature starts and stops in `indices`."""
    bags = offsets + tl.load(cache.readers + 3 * tl.program_id(1)) * samples
    return tl.load(bags).to(tl.int32), tl.load(bags + samples).to(tl.int32)


@triton.jit
def _find(cache: Directory, indices: tl.tensor, at: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows of these ids, and their slots. A bad id gets no slot, and so stays bad for the lookup."""
    reader, index = cache.readers + 3 * tl.program_id(1), tl.load(indices + at, at < stop, other=-1)
    row, valid = tl.load(reader + 1).to(tl.int32) + index, (index >= 0) & (index < tl.load(reader + 2))
    return row, tl.load(cache.slot_of + row, valid, other=COMING)


@triton.jit(do_not_specialize=["samples", "slots", "now"], do_not_specialize_on_alignment=_FROM_THE_CALLER)
def mark_kernel(
    cache: Directory, indices: tl.tensor, offsets: tl.tensor, samples: int, slots: int, now: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a feature take turns at its ids. They warm the slots that are hit, once for a batch,
    and list each missing row once: whoever swaps its ABSENT for COMING adds it.
    """
    start, stop = _lookups(cache, offsets, samples)
    for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        row, slot = _find(cache, indices, first + tl.arange(0, BLOCK), stop)
        mark = tl.load(cache.marks + slot, slot >= 0, other=0)
        warmer = now + tl.minimum((mark & HOTTEST) + 1, HOTTEST)
        tl.store(cache.marks + slot, warmer, (slot >= 0) & (mark & ~HOTTEST != now))
        before = tl.atomic_min(cache.slot_of + row, COMING, slot == ABSENT, sem="relaxed")
        is_first = ((slot == ABSENT) & (before == ABSENT)).to(tl.int32)
        place = (
            tl.atomic_add(cache.counts + MISSED, tl.sum(is_first), sem="relaxed") + tl.cumsum(is_first) - 1
        )
        tl.store(cache.missed + place, row, (is_first != 0) & (place < slots))
    if tl.program_id(0) == 0:
        tl.atomic_add(cache.counts + LOOKUPS, stop - start, sem="relaxed")


@triton.jit(do_not_specialize=["slots", "now", "before"])
def evict_kernel(cache: Directory, slots: int, now: int, before: int, BLOCK: tl.constexpr) -> None:
    """Each program owns a stretch of slots, with a clock hand, and serves every so many missing rows.

    A hand cools the slots that it passes, and frees the cold ones. It spares the slots of this batch, and of
    the one before, whose step may be running.
    """
    program, programs, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    size = (slots - program + programs - 1) // programs
    start = program * (slots // programs) + tl.minimum(program, slots % programs)
    first_place = (program + now // (HOTTEST + 1)) % programs  # so that no hand always has the odd rows
    missed = tl.minimum(tl.load(cache.counts + MISSED), slots).to(tl.int32)
    wanted, hand = (missed - first_place + programs - 1) // programs, tl.load(cache.hands + program)
    found, turns = 0, (tl.cdiv(size, BLOCK) + 1) * (HOTTEST + 1)
    while (found < wanted) & (turns > 0):
        slot, exists = start + hand + lane, hand + lane < size
        mark = tl.load(cache.marks + slot, exists, other=now)
        is_idle = (mark & ~HOTTEST != now) & (mark & ~HOTTEST != before)
        is_cold = is_idle & (mark & HOTTEST == 0)
        nth = found + tl.cumsum(is_cold.to(tl.int32)) - is_cold.to(tl.int32)
        is_passed = exists & (nth < wanted)
        tl.store(cache.freed + first_place + nth * programs, slot, is_passed & is_cold)
        tl.store(cache.marks + slot, tl.where(is_cold, now, mark - 1), is_passed & is_idle)
        tl.debug_barrier()  # the hand may come round to these marks again
        found += tl.sum((is_passed & is_cold).to(tl.int32))
        hand, turns = (hand + tl.sum(is_passed.to(tl.int32))) % size, turns - 1
    tl.store(cache.hands + program, hand)
    tl.atomic_add(cache.counts + FREED, found, sem="relaxed")
    for lacking in range(found, wanted, BLOCK):
        tl.store(cache.freed + first_place + (lacking + lane) * programs, ABSENT, lacking + lane < wanted)


@triton.jit(do_not_specialize=["slots"])
def swap_kernel(
    cache: Directory, records: tl.tensor, wide: "tuple[tl.tensor, ...]", narrow: "tuple[tl.tensor, ...]",
    slots: int, FETCHES: tl.constexpr, RECORD: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take turns at ROWS freed slots. They write each one's row to its record in host memory, and
    read the missing row's in its place, so the bus carries both directions at once. Without FETCHES, they
    write all slots back and change none.

    `wide` are [slots, DIM] and `narrow` are [slots]. A record holds its row of each, in that order.
    """
    count = tl.minimum(tl.load(cache.counts + MISSED), slots) if FETCHES else slots
    column, extra = tl.arange(0, WIDTH)[None, :], tl.arange(0, 2)[None, :]
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        slot = tl.load(cache.freed + at, at < count, other=ABSENT) if FETCHES else at
        live = (at < count) & (slot >= 0)
        old = tl.load(cache.row_of + slot, live, other=ABSENT)
        new = tl.load(cache.missed + at, live, other=0) if FETCHES else old
        leaving, coming = records + old.to(tl.int64) * RECORD, records + new.to(tl.int64) * RECORD
        if len(narrow) > 0:
            scalars = tl.where(extra == 0, narrow[0] + slot, narrow[len(narrow) - 1] + slot)
            tail, has_scalar = len(wide) * DIM + extra, live & (extra < len(narrow))
            if FETCHES:
                fetched_scalars = tl.load(coming + tail, has_scalar)
            tl.store(leaving + tail, tl.load(scalars, has_scalar), has_scalar & (old >= 0))
        for part in tl.static_range(len(wide)):
            values, exists = wide[part] + slot.to(tl.int64) * DIM + column, live & (column < DIM)
            if FETCHES:
                fetched = tl.load(coming + part * DIM + column, exists)
            tl.store(leaving + part * DIM + column, tl.load(values, exists), exists & (old >= 0))
            if FETCHES:
                tl.debug_barrier()  # another thread may have been the one to read what this one overwrites
                tl.store(values, fetched, exists)
        if FETCHES:
            if len(narrow) > 0:
                tl.store(scalars, fetched_scalars, has_scalar)
            tl.store(cache.slot_of + old, ABSENT, old >= 0)
            tl.store(cache.slot_of + new, slot, live)
            tl.store(cache.row_of + slot, new, live)


@triton.jit(do_not_specialize=["samples"], do_not_specialize_on_alignment=_FROM_THE_CALLER)
def slot_kernel(
    cache: Directory, indices: tl.tensor, offsets: tl.tensor, samples: int, BLOCK: tl.constexpr
) -> None:
    """The programs of a feature take turns at giving each id its slot. The first also closes the counts."""
    start, stop = _lookups(cache, offsets, samples)
    for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(indices + at, _find(cache, indices, at, stop)[1], at < stop)
    if tl.program_id(0) + tl.program_id(1) == 0:
        missed, freed = tl.atomic_xchg(cache.counts + MISSED, 0), tl.atomic_xchg(cache.counts + FREED, 0)
        tl.atomic_add(cache.counts + FETCHED, missed)
        tl.atomic_add(cache.counts + STRANDED, missed - freed)
