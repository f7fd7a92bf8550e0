"""The kernels of `RowCache`, in the order in which they run."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

ABSENT, COMING = tl.constexpr(-1), tl.constexpr(-2)  # in `slot_of`
HOTTEST, BATCH, WRAP = tl.constexpr(7), tl.constexpr(8), tl.constexpr(1 << 30)  # of a mark
_FROM_THE_CALLER = ["indices", "offsets"]


class Directory(NamedTuple):
    """Which row is where, once all planned moves are made. It is int32."""

    slot_of: Tensor  # [rows]
    row_of: Tensor  # [slots], or ABSENT
    marks: Tensor  # [slots]: the last batch that read the slot, times BATCH, plus its heat
    hands: Tensor  # [programs of `evict_kernel`]: the next slot of each
    readers: Tensor  # [features, 3]: a feature's place in the batch, its table's first row, and its rows


class Moves(NamedTuple):
    """What one batch needs. Each list has room for all its ids."""

    counts: Tensor  # [3]: its lookups, the rows that are missing, and the slots that were found for them
    coming: Tensor  # those rows
    slots: Tensor  # their slots
    leaving: Tensor  # the rows that were in these, or ABSENT


@triton.jit
def _lookups(cache: Directory, offsets: tl.tensor, samples: int) -> tuple[tl.tensor, ...]:
    """Where this program's feature starts and stops in `indices`."""
    bags = offsets + tl.load(cache.readers + 3 * tl.program_id(1)) * samples
    return tl.load(bags).to(tl.int32), tl.load(bags + samples).to(tl.int32)


@triton.jit
def _find(cache: Directory, indices: tl.tensor, at: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows of these ids, and their slots. A bad id gets no slot, and so stays bad for the lookup."""
    reader, index = cache.readers + 3 * tl.program_id(1), tl.load(indices + at, at < stop, other=-1)
    row, valid = tl.load(reader + 1) + index, (index >= 0) & (index < tl.load(reader + 2))
    return row, tl.load(cache.slot_of + row, valid, other=COMING)


@triton.jit(do_not_specialize=["samples", "now"], do_not_specialize_on_alignment=_FROM_THE_CALLER)
def mark_kernel(
    cache: Directory, moves: Moves, indices: tl.tensor, offsets: tl.tensor, samples: int, now: int,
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
        place = tl.atomic_add(moves.counts + 1, tl.sum(is_first), sem="relaxed") + tl.cumsum(is_first) - 1
        tl.store(moves.coming + place, row, is_first != 0)
    if tl.program_id(0) == 0:
        tl.atomic_add(moves.counts, stop - start, sem="relaxed")


@triton.jit(do_not_specialize=["slots", "now"])
def evict_kernel(
    cache: Directory, moves: Moves, slots: int, now: int, AHEAD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program owns a stretch of slots, with a clock hand, and serves every so many missing rows.

    A hand cools the slots that it passes, and frees the cold ones. It spares the slots of this batch, and of
    the AHEAD before it, whose steps are still to come.
    """
    program, programs, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    size = (slots - program + programs - 1) // programs
    start = program * (slots // programs) + tl.minimum(program, slots % programs)
    first_place = (program + now // BATCH) % programs  # so that no hand always has the odd rows
    wanted = (tl.load(moves.counts + 1) - first_place + programs - 1) // programs
    hand, found, turns = tl.load(cache.hands + program), 0, (tl.cdiv(size, BLOCK) + 1) * (HOTTEST + 1)
    while (found < wanted) & (turns > 0):
        slot, exists = start + hand + lane, hand + lane < size
        mark = tl.load(cache.marks + slot, exists, other=now)
        leaving = tl.load(cache.row_of + slot, exists, other=ABSENT)
        is_idle = (now - (mark & ~HOTTEST)) & (WRAP - 1) > AHEAD * BATCH
        is_cold = is_idle & (mark & HOTTEST == 0)
        nth = found + tl.cumsum(is_cold.to(tl.int32)) - is_cold.to(tl.int32)
        is_passed, place = exists & (nth < wanted), first_place + nth * programs
        is_freed = is_passed & is_cold
        coming = tl.load(moves.coming + place, is_freed, other=0)
        tl.store(moves.slots + place, slot, is_freed)
        tl.store(moves.leaving + place, leaving, is_freed)
        tl.store(cache.slot_of + leaving, ABSENT, is_freed & (leaving >= 0))
        tl.store(cache.slot_of + coming, slot, is_freed)
        tl.debug_barrier()  # a thread may store what another has loaded
        tl.store(cache.row_of + slot, coming, is_freed)
        tl.store(cache.marks + slot, tl.where(is_cold, now, mark - 1), is_passed & is_idle)
        tl.debug_barrier()  # and the hand may come round to these slots again
        found += tl.sum(is_freed.to(tl.int32))
        hand, turns = (hand + tl.sum(is_passed.to(tl.int32))) % size, turns - 1
    tl.store(cache.hands + program, hand)
    tl.atomic_add(moves.counts + 2, found, sem="relaxed")


@triton.jit(do_not_specialize=["samples"], do_not_specialize_on_alignment=_FROM_THE_CALLER)
def slot_kernel(
    cache: Directory, indices: tl.tensor, offsets: tl.tensor, samples: int, BLOCK: tl.constexpr
) -> None:
    """The programs of a feature take turns at replacing each id by its slot."""
    start, stop = _lookups(cache, offsets, samples)
    for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(indices + at, _find(cache, indices, at, stop)[1], at < stop)


@triton.jit
def _copy(cached: tl.tensor, packed: tl.tensor, mask: tl.tensor, PACKS: tl.constexpr) -> None:
    if PACKS:
        tl.store(packed, tl.load(cached, mask), mask)
    else:
        tl.store(cached, tl.load(packed, mask), mask)


@triton.jit(do_not_specialize=["count"])
def pack_kernel(
    buffer: tl.tensor, slots: tl.tensor, wide: "tuple[tl.tensor, ...]", narrow: "tuple[tl.tensor, ...]",
    count: int, PACKS: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program packs ROWS slots into a buffer, or unpacks them.

    `wide` are [slots, DIM] and `narrow` are [slots]. The buffer has [count, STRIDE] for the rows of the first
    side by side, and then [count, len(narrow)].
    """
    at, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    slot, vectors = tl.load(slots + at, at < count, other=0).to(tl.int64), buffer + at.to(tl.int64) * STRIDE
    scalars = buffer + tl.cast(count, tl.int64) * STRIDE + at * len(narrow)
    for part in tl.static_range(len(wide)):
        exists = (at < count) & (column < DIM)
        _copy(wide[part] + slot * DIM + column, vectors + part * DIM + column, exists, PACKS)
    for part in tl.static_range(len(narrow)):
        _copy(narrow[part] + slot, scalars + part, at < count, PACKS)
