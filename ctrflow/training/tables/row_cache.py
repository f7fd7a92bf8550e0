"""The GPU's cache of table rows that live in host memory. A row is trained while it is in a cache slot.

The GPU decides which rows move. The host's cores gather and scatter those rows, which cross the bus in bulk.
Kernels that read host memory directly would wait for its page tables at every row, and stall the step.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ctrflow.errors import InputError
from ctrflow.kernels.streams import Event, SideStream
from ctrflow.kernels.tiered import row_cache as kernels
from ctrflow.training.tables.host_rows import HostRows

AHEAD = 2  # a batch may be planned while this many earlier batches still wait for their steps
ID_BLOCK, ID_PROGRAMS = 1024, 128  # the ids in a kernel's block, and the most programs for one feature
# Eviction runs in at most HANDS programs, which each own at least HAND_SLOTS slots. With fewer slots, a
# program could by chance have none that is idle.
HAND_SLOTS, HANDS = 1024, 128
GROUPS, GROUP = 128, 16  # eviction frees the coldest of GROUP slots, in GROUPS groups at a time
# An earlier read counts half once the cache has fetched HALF_LIFE times as many rows as it has slots. So old
# reads fade faster when the data drifts. FIRST_AGE is the kernels' `age` at the start.
HALF_LIFE, FIRST_AGE = 8, 16
TILE_VALUES = 4096  # the values that one program of `pack_kernel` copies
WRITTEN_VALUES = 1 << 24  # the values in one transfer of `write_back`


class _Arrival(NamedTuple):
    """Fetched rows in a buffer on the GPU, which is complete once the event `arrived` is reached."""

    buffer: Tensor
    arrived: Event


@dataclass
class Swap:
    """The rows that enter and leave the cache for one batch, as `plan`, `start` and `finish` move them."""

    moves: kernels.Moves
    counts: Tensor  # the host's copy of `moves.counts`, which is valid once `planned` is reached
    planned: Event
    packed: Event | None = None  # reached once the evicted rows have been copied out of their slots
    arrival: Future[_Arrival] | None = None


class RowCache:
    """Moves rows between `host` and the GPU's slots, so that each batch finds its rows on the GPU.

    `slots` has a [slots, dim] matrix for each part of the host's `vectors`, and then a [slots] tensor for
    each column of its `scalars`. `readers` has three numbers for each lookup that uses the cache: its place
    in a batch, its table's first row in `host`, and its table's number of rows.
    """

    def __init__(
        self, host: HostRows, slots: Sequence[Tensor], readers: Sequence[tuple[int, int, int]]
    ) -> None:
        self._host = host
        self._sender = ThreadPoolExecutor(1)  # starts each upload once its rows have been gathered
        self.lookups, self.fetched = 0, 0  # the ids that were looked up, and the rows fetched, so far
        self._wide, self._narrow = (tuple(part for part in slots if part.dim() == n) for n in (2, 1))
        self._slots, self._dim = slots[0].shape
        self._device = slots[0].device
        self._main = SideStream(self._device, None)
        self._plans = SideStream(self._device, "plans")
        self._uploads = SideStream(self._device, "fetch")
        self._downloads = SideStream(self._device, "write back")
        self._uploads.record()  # makes the stream now, so that no two threads race to make it
        self._now = 0  # the number of the last batch that was planned
        self._writing: list[Future[None]] = []  # the scatters of evicted rows that may still be running
        reader_info = torch.tensor(readers, dtype=torch.int32, device=self._device)
        self._directory = kernels.Directory(
            slot_of=reader_info.new_empty(len(host.vectors)),
            row_of=reader_info.new_empty(self._slots),
            heats=reader_info.new_empty(self._slots, dtype=torch.float32),
            stamps=reader_info.new_empty(self._slots),
            hands=reader_info.new_zeros(min(HANDS, max(self._slots // HAND_SLOTS, 1))),
            readers=reader_info,
        )
        self.forget()

    def plan(self, indices: Tensor, offsets: Tensor, samples: int) -> Swap:
        """Queue the kernels that choose a batch's moves, and rewrite its int32 `indices` to slots."""
        self._now = now = (self._now + 1) % kernels.WRAP.value
        age = FIRST_AGE + self.fetched / self._slots / HALF_LIFE
        cache = self._directory
        lists = (indices.new_empty(len(indices) + 1) for _ in range(4))
        moves = kernels.Moves(indices.new_zeros(3), *lists)
        by_id = min(triton.cdiv(len(indices) + 1, ID_BLOCK), ID_PROGRAMS), len(cache.readers)
        kernels.mark_kernel[by_id](cache, moves, indices, offsets, samples, now, age, ID_BLOCK)
        kernels.evict_kernel[(len(cache.hands),)](cache, moves, self._slots, now, age, AHEAD, GROUPS, GROUP)
        kernels.slot_kernel[by_id](cache, indices, offsets, samples, ID_BLOCK)
        # The counts have a stream of their own, so that they neither delay rows nor wait behind them.
        with self._plans.after(self._main.record()):
            return Swap(moves, _to_host(moves.counts), self._plans.record())

    def start(self, swap: Swap) -> None:
        """Start to fetch the missing rows, and to write back the evicted ones.

        The call waits for the plan, so queue a step after the plan first, to keep the GPU busy. It raises an
        InputError if the rows of AHEAD + 1 batches do not fit, and the cache cannot be used after that.
        """
        swap.planned.synchronize()
        lookups, count, found = swap.counts.tolist()
        if found < count:
            raise InputError(
                f"The GPU's cache is too small: {count - found:,} of a batch's rows found no slot, as its "
                "bags were far longer than usual. Raise train.gpu_percent, or limit the bags with `first` or "
                "`last`."
            )
        self.lookups += lookups
        self.fetched += count
        if count:
            with self._plans.after():
                coming = _to_host(swap.moves.coming[:count])
                listed = self._plans.record()
            buffer = torch.empty(count * self._host.row_values, pin_memory=self._device.type == "cuda")
            swap.arrival = self._sender.submit(self._send, buffer, self._host.gather(coming, buffer, listed))
            swap.packed = self._write(swap.moves.slots[:count], swap.moves.leaving[:count])

    def finish(self, swap: Swap) -> None:
        """Queue the copy of the fetched rows into their slots.

        A step that is queued afterwards finds them there.
        """
        if swap.arrival and swap.packed:
            buffer, arrived = swap.arrival.result()
            with self._main.after(swap.packed, arrived):
                self._copy(self._main.keep_alive(buffer), swap.moves.slots, packs=False)

    def write_back(self) -> None:
        """Copy every cached row to the host, and wait for that.

        No batch may be between `plan` and `finish`.
        """
        size = max(WRITTEN_VALUES // self._host.row_values, 1)
        row_of = self._directory.row_of
        for start in range(0, self._slots, size):
            slots = torch.arange(
                start, min(start + size, self._slots), dtype=torch.int32, device=self._device
            )
            self._main.record().synchronize()
            self._write(slots, row_of[start : start + size]).synchronize()
        self.wait_for_writes()

    def wait_for_writes(self, left: int = 0) -> None:
        """Wait until the evicted rows have reached the host, apart from those of the last `left` batches."""
        while len(self._writing) > left:
            self._writing.pop(0).result()

    def forget(self) -> None:
        """Empty the slots without writing them back, as after a change to the host's rows."""
        self._directory.slot_of.fill_(kernels.UNSEEN.value)
        self._directory.row_of.fill_(kernels.EMPTY.value)
        self._directory.heats.fill_(kernels.EMPTY.value)
        self._directory.stamps.zero_()
        self._now = AHEAD

    def _write(self, slots: Tensor, rows: Tensor) -> Event:
        """Start to copy `slots` to the host's `rows`.

        The slots may be reused once the returned event is reached.
        """
        self.wait_for_writes(AHEAD)
        with self._downloads.after():
            buffer = self._wide[0].new_empty(len(slots) * self._host.row_values)
            self._copy(buffer, slots, packs=True)
            packed = self._downloads.record()
            leaving = _to_host(self._downloads.keep_alive(rows)), _to_host(buffer)
            self._writing.append(self._host.scatter(*leaving, self._downloads.record()))
        return packed

    def _send(self, buffer: Tensor, gathered: Future[None]) -> _Arrival:
        """Wait until the host has gathered rows into `buffer`, and start its copy to the GPU."""
        gathered.result()
        with self._uploads.after():
            return _Arrival(buffer.to(self._device, non_blocking=True), self._uploads.record())

    def _copy(self, buffer: Tensor, slots: Tensor, *, packs: bool) -> None:
        """Copy the state in `slots` to a transfer buffer on the GPU if `packs`, and otherwise back."""
        width = triton.next_power_of_2(self._dim)
        count = len(buffer) // self._host.row_values
        rows = min(max(TILE_VALUES // width, 1), 128)
        kernels.pack_kernel[(triton.cdiv(count, rows),)](
            buffer, slots, self._wide, self._narrow, count, packs, self._host.vectors.shape[1], self._dim,
            width, rows,
        )  # fmt: skip


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
