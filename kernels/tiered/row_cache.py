"""The kernels of a cache of rows, in the order in which they run.

The rows that were read least often leave. A row's heat is the log of the batches that read it, each counted
as `2 ** age`, so old reads fade without a pass over the rows. A row keeps its heat while it is away.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

COMING, UNSEEN, HEAT_STEPS = tl.constexpr(-1), tl.constexpr(-2), tl.constexpr(256)
EMPTY, WRAP = tl.constexpr(-1), tl.constexpr(1 << 30)
_FROM_THE_CALLER = ["indices", "offsets"]


class Directory(NamedTuple):
    """Which row is where, once all planned moves are made. All but `heats` are int32."""

    slot_of: Tensor  # [rows]. A row that is away has UNSEEN less its heat in HEAT_STEPS
    row_of: Tensor  # [slots], or EMPTY
    heats: Tensor  # [slots], or EMPTY
    stamps: Tensor  # [slots]: the last batch that read each, counted up to WRAP
    hands: Tensor  # [programs of `evict_kernel`]: the next slot of each
    readers: Tensor  # [features, 3]: a feature's place in the batch, its table's first row, and its rows


class Moves(NamedTuple):
    """What one batch needs. Each list has room for all its ids."""

    counts: Tensor  # [3]: its lookups, the rows that are missing, and the slots that were found for them
    coming: Tensor  # those rows
    heats: Tensor  # theirs so far, in HEAT_STEPS
    slots: Tensor  # their slots
    leaving: Tensor  # the rows that were in these, or EMPTY


@triton.jit
def _warmer(heat: tl.tensor, age: float) -> tl.tensor:
    return tl.maximum(heat, age) + tl.log2(1 + tl.exp2(-tl.abs(heat - age)))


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
    age: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a feature take turns at its ids. They warm the slots that are hit, once for a batch,
    and list each missing row once: whoever first calls it COMING adds it.
    """
    start, stop = _lookups(cache, offsets, samples)
    for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        row, slot = _find(cache, indices, first + tl.arange(0, BLOCK), stop)
        is_news = tl.load(cache.stamps + slot, slot >= 0, other=now) != now
        tl.store(cache.heats + slot, _warmer(tl.load(cache.heats + slot, is_news, other=0.0), age), is_news)
        tl.store(cache.stamps + slot, now, is_news)
        before = tl.atomic_max(cache.slot_of + row, COMING, slot <= UNSEEN, sem="relaxed")
        is_first = ((slot <= UNSEEN) & (before <= UNSEEN)).to(tl.int32)
        place = tl.atomic_add(moves.counts + 1, tl.sum(is_first), sem="relaxed") + tl.cumsum(is_first) - 1
        tl.store(moves.coming + place, row, is_first != 0)
        tl.store(moves.heats + place, -slot + UNSEEN, is_first != 0)
    if tl.program_id(0) == 0:
        tl.atomic_add(moves.counts, stop - start, sem="relaxed")


@triton.jit(do_not_specialize=["slots", "now"])
def evict_kernel(
    cache: Directory, moves: Moves, slots: int, now: int, age: float, AHEAD: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program owns a stretch of slots, and serves every so many missing rows.

    Its hand goes round, and frees the coldest of each GROUP slots. It spares the slots of this batch, and of
    the AHEAD before it, whose steps are still to come.
    """
    program, programs, group = tl.program_id(0), tl.num_programs(0), tl.arange(0, GROUPS) * GROUP
    size = (slots - program + programs - 1) // programs
    start = program * (slots // programs) + tl.minimum(program, slots % programs)
    first_place = (program + now) % programs  # so that no hand always has the odd rows
    wanted = (tl.load(moves.counts + 1) - first_place + programs - 1) // programs
    hand, found, turns = tl.load(cache.hands + program), 0, tl.cdiv(size, GROUPS * GROUP) * (GROUP + 1)
    while (found < wanted) & (turns > 0):
        at = hand + group[:, None] + tl.arange(0, GROUP)[None, :]
        is_idle = (now - tl.load(cache.stamps + start + at, at < size, other=now)) & (WRAP - 1) > AHEAD
        heats = tl.where(is_idle, tl.load(cache.heats + start + at, at < size, other=0.0), float("inf"))
        heat = tl.min(heats, 1)
        slot, has_one = start + tl.min(tl.where(heats == heat[:, None], at, size), 1), heat < float("inf")
        nth = found + tl.cumsum(has_one.to(tl.int32)) - has_one.to(tl.int32)
        is_freed, place = has_one & (nth < wanted), first_place + nth * programs
        leaving = tl.load(cache.row_of + slot, is_freed, other=EMPTY)
        coming = tl.load(moves.coming + place, is_freed, other=0)
        its_heat = _warmer(tl.load(moves.heats + place, is_freed, other=0) * (1 / HEAT_STEPS), age)
        tl.store(moves.slots + place, slot, is_freed)
        tl.store(moves.leaving + place, leaving, is_freed)
        tl.store(
            cache.slot_of + leaving,
            -tl.where(has_one, heat * HEAT_STEPS, 0.0).to(tl.int32) + UNSEEN,
            leaving >= 0,
        )
        tl.store(cache.slot_of + coming, slot, is_freed)
        tl.debug_barrier()  # a thread may store what another has loaded
        tl.store(cache.row_of + slot, coming, is_freed)
        tl.store(cache.heats + slot, its_heat, is_freed)
        tl.store(cache.stamps + slot, now, is_freed)
        tl.debug_barrier()  # and the hand may come round to these slots again
        found += tl.sum(is_freed.to(tl.int32))
        hand += GROUP * tl.sum((nth < wanted).to(tl.int32))
        hand, turns = tl.where(hand < size, hand, 0), turns - 1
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
