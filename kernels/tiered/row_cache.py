"""The kernels of the GPU's cache of table rows, for training with tables in host memory.

For each batch, `mark_kernel` lists the rows that are missing, `evict_kernel` finds slots for them, and
`slot_kernel` replaces the ids by slots. `pack_kernel` then copies rows between slots and transfer buffers.

The least frequently used rows are evicted. A row's heat is the base-2 log of a weighted count of the batches
that read it. A batch counts as `2 ** age`, and `age` rises over time, so old reads fade without a pass over
the rows. A row keeps its heat while it is not cached.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

PENDING = tl.constexpr(-1)  # in `slot_of`: the row is listed as missing, and has no slot yet
UNSEEN = tl.constexpr(-2)  # in `slot_of`: the row is not cached, and has no heat
HEAT_STEPS = tl.constexpr(256)  # a heat is multiplied by this to be stored as an integer
EMPTY = tl.constexpr(-1)  # the row and the heat of a slot that holds no row
WRAP = tl.constexpr(1 << 30)  # batches are counted modulo this
_CALLERS_TENSORS = ["indices", "offsets"]


class Directory(NamedTuple):
    """Which row is in which slot, once all planned moves are made. All but `heats` are int32."""

    slot_of: Tensor  # [rows]: each row's slot, or if it is not cached, UNSEEN - heat * HEAT_STEPS
    row_of: Tensor  # [slots]: each slot's row, or EMPTY
    heats: Tensor  # [slots] float32: the heat of each slot's row, or EMPTY
    stamps: Tensor  # [slots]: the last batch that read each slot
    hands: Tensor  # [programs of `evict_kernel`]: the next slot that each program looks at
    readers: Tensor  # [features, 3]: a feature's place in the batch, its table's first row, and its rows


class Moves(NamedTuple):
    """The rows that must enter and leave the cache for one batch. Each list has room for all its ids."""

    counts: Tensor  # [3]: how many lookups, missing rows, and slots found for those rows
    coming: Tensor  # the missing rows
    heats: Tensor  # each missing row's heat so far, times HEAT_STEPS
    slots: Tensor  # the slot that each missing row gets
    leaving: Tensor  # the row that was in each of those slots, or EMPTY


@triton.jit
def _add_read(heat: tl.tensor, age: float) -> tl.tensor:
    """The heat after one more read: `log2(2 ** heat + 2 ** age)`, computed without overflow."""
    return tl.maximum(heat, age) + tl.log2(1 + tl.exp2(-tl.abs(heat - age)))


@triton.jit
def _lookups(cache: Directory, offsets: tl.tensor, samples: int) -> tuple[tl.tensor, ...]:
    """Where this program's feature starts and stops in `indices`."""
    bags = offsets + tl.load(cache.readers + 3 * tl.program_id(1)) * samples
    return tl.load(bags).to(tl.int32), tl.load(bags + samples).to(tl.int32)


@triton.jit
def _find(cache: Directory, indices: tl.tensor, at: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows of the ids `at`, and their `slot_of`. A bad id gets -1, and so stays bad for the lookup."""
    reader, index = cache.readers + 3 * tl.program_id(1), tl.load(indices + at, at < stop, other=-1)
    row, valid = tl.load(reader + 1) + index, (index >= 0) & (index < tl.load(reader + 2))
    return row, tl.load(cache.slot_of + row, valid, other=PENDING)


@triton.jit(do_not_specialize=["samples", "now"], do_not_specialize_on_alignment=_CALLERS_TENSORS)
def mark_kernel(
    cache: Directory, moves: Moves, indices: tl.tensor, offsets: tl.tensor, samples: int, now: int,
    age: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns every n-th block of BLOCK ids of one feature, in a grid of [n, features].

    It raises the heat of each slot that is hit, once for a batch, and appends the missing rows to `moves`.
    The thread that first sets a row to PENDING lists it, so duplicates are dropped without a sort. One atomic
    reserves room in the list for a whole block.
    """
    start, stop = _lookups(cache, offsets, samples)
    for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        row, slot = _find(cache, indices, first + tl.arange(0, BLOCK), stop)
        is_first_hit = tl.load(cache.stamps + slot, slot >= 0, other=now) != now
        tl.store(
            cache.heats + slot,
            _add_read(tl.load(cache.heats + slot, is_first_hit, other=0.0), age),
            is_first_hit,
        )
        tl.store(cache.stamps + slot, now, is_first_hit)
        before = tl.atomic_max(cache.slot_of + row, PENDING, slot <= UNSEEN, sem="relaxed")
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
    """One program owns a contiguous range of slots, and finds slots there for every n-th missing row.

    As in the CLOCK algorithm, its hand goes round the range. It frees the coldest of each GROUP slots, GROUPS
    groups at a time, so it needs neither a sort nor a lock. It spares the slots of this batch, and of the
    AHEAD batches before, whose steps are still to come.
    """
    program, programs, group = tl.program_id(0), tl.num_programs(0), tl.arange(0, GROUPS) * GROUP
    size = (slots - program + programs - 1) // programs
    start = program * (slots // programs) + tl.minimum(program, slots % programs)
    first_place = (program + now) % programs  # rotates, so that no program always gets the remainder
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
        new_heat = _add_read(tl.load(moves.heats + place, is_freed, other=0) * (1 / HEAT_STEPS), age)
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
        tl.store(cache.heats + slot, new_heat, is_freed)
        tl.store(cache.stamps + slot, now, is_freed)
        tl.debug_barrier()  # the hand may come round to these slots again
        found += tl.sum(is_freed.to(tl.int32))
        hand += GROUP * tl.sum((nth < wanted).to(tl.int32))
        hand, turns = tl.where(hand < size, hand, 0), turns - 1
    tl.store(cache.hands + program, hand)
    tl.atomic_add(moves.counts + 2, found, sem="relaxed")


@triton.jit(do_not_specialize=["samples"], do_not_specialize_on_alignment=_CALLERS_TENSORS)
def slot_kernel(
    cache: Directory, indices: tl.tensor, offsets: tl.tensor, samples: int, BLOCK: tl.constexpr
) -> None:
    """One program owns every n-th block of BLOCK ids of one feature, and replaces each by its slot."""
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
    """One program owns ROWS of `slots`. It copies their values into `buffer` if PACKS, and otherwise back.

    `wide` are [slots, DIM] matrices and `narrow` are [slots] vectors. The buffer holds [count, STRIDE], with
    each slot's `wide` rows side by side, and then [count, len(narrow)]. So all state crosses the bus in one
    copy.
    """
    at, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    slot, vectors = tl.load(slots + at, at < count, other=0).to(tl.int64), buffer + at.to(tl.int64) * STRIDE
    scalars = buffer + tl.cast(count, tl.int64) * STRIDE + at * len(narrow)
    for part in tl.static_range(len(wide)):
        exists = (at < count) & (column < DIM)
        _copy(wide[part] + slot * DIM + column, vectors + part * DIM + column, exists, PACKS)
    for part in tl.static_range(len(narrow)):
        _copy(narrow[part] + slot, scalars + part, at < count, PACKS)
