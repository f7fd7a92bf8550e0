"""Rows that live in host memory, and pass through a table of slots on the GPU to be trained.

The GPU decides which rows move. The host's cores gather and scatter them, and they cross the bus in bulk.
Kernels that read host memory themselves would wait for its page tables at every row, and stall the step.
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

AHEAD = 2  # a batch may be planned before the steps of this many earlier ones
ID_BLOCK, ID_PROGRAMS = 1024, 128
HAND_SLOTS, HANDS = 1024, 128  # with fewer slots, chance could leave a hand without idle ones
GROUPS, GROUP = 128, 16
# A read counts half once the cache has fetched this many times its slots. So drift speeds the fading up.
HALF_LIFE, FIRST_AGE = 8, 16
TILE_VALUES, WRITTEN_VALUES = 4096, 1 << 24


class _Arrival(NamedTuple):
    buffer: Tensor
    arrived: Event


@dataclass
class Swap:
    """One batch's moves, as they go through `plan`, `start` and `finish`."""

    moves: kernels.Moves
    counts: Tensor  # on the host, once `planned`
    planned: Event
    packed: Event | None = None
    arrival: Future[_Arrival] | None = None


class RowCache:
    """`slots` are [slots, dim] matrices, whose rows lie side by side in the host's vectors, and then a
    [slots] tensor for each of its scalars.

    `readers` has, for each feature, its place in a batch, and its table's first row and rows.
    """

    def __init__(
        self, host: HostRows, slots: Sequence[Tensor], readers: Sequence[tuple[int, int, int]]
    ) -> None:
        self._host, self._sender, self.lookups, self.fetched = host, ThreadPoolExecutor(1), 0, 0
        self._wide, self._narrow = (tuple(part for part in slots if part.dim() == n) for n in (2, 1))
        (self._slots, self._dim), self._device = slots[0].shape, slots[0].device
        names = (None, "plans", "fetch", "write back")
        self._main, self._news, self._up, self._down = (SideStream(self._device, name) for name in names)
        self._up.record()  # makes its stream, before another thread could
        self._now, self._writing = 0, list[Future[None]]()
        lines = torch.tensor(readers, dtype=torch.int32, device=self._device)
        self._directory = kernels.Directory(
            slot_of=lines.new_empty(len(host.vectors)),
            row_of=lines.new_empty(self._slots),
            heats=lines.new_empty(self._slots, dtype=torch.float32),
            stamps=lines.new_empty(self._slots),
            hands=lines.new_zeros(min(HANDS, max(self._slots // HAND_SLOTS, 1))),
            readers=lines,
        )
        self.forget()

    def plan(self, indices: Tensor, offsets: Tensor, samples: int) -> Swap:
        """Queue the choice of a batch's moves, and the change of its readers' int32 ids to their slots."""
        self._now = now = (self._now + 1) % kernels.WRAP.value
        age = FIRST_AGE + self.fetched / self._slots / HALF_LIFE
        cache, lists = self._directory, (indices.new_empty(len(indices) + 1) for _ in range(4))
        moves = kernels.Moves(indices.new_zeros(3), *lists)
        by_id = min(triton.cdiv(len(indices) + 1, ID_BLOCK), ID_PROGRAMS), len(cache.readers)
        kernels.mark_kernel[by_id](cache, moves, indices, offsets, samples, now, age, ID_BLOCK)
        kernels.evict_kernel[(len(cache.hands),)](cache, moves, self._slots, now, age, AHEAD, GROUPS, GROUP)
        kernels.slot_kernel[by_id](cache, indices, offsets, samples, ID_BLOCK)
        # On another stream it would hold rows back, or wait behind them.
        with self._news.after(self._main.record()):
            return Swap(moves, _to_host(moves.counts), self._news.record())

    def start(self, swap: Swap) -> None:
        """Set the rows moving. This waits for the plan, so queue a step behind that first.

        It raises if the rows of AHEAD + 1 batches do not fit, and the cache cannot be used after that.
        """
        swap.planned.synchronize()
        lookups, count, found = swap.counts.tolist()
        if found < count:
            raise InputError(
                f"The GPU's cache is too small: {count - found:,} of a batch's rows found no slot, as its "
                "bags were far longer than usual. Raise train.gpu_percent, or limit the bags with `first` or "
                "`last`."
            )
        self.lookups, self.fetched = self.lookups + lookups, self.fetched + count
        if count:
            with self._news.after():
                coming, listed = _to_host(swap.moves.coming[:count]), self._news.record()
            buffer = torch.empty(count * self._host.row_values, pin_memory=self._device.type == "cuda")
            swap.arrival = self._sender.submit(self._send, buffer, self._host.gather(coming, buffer, listed))
            swap.packed = self._write(swap.moves.slots[:count], swap.moves.leaving[:count])

    def finish(self, swap: Swap) -> None:
        """What is queued from now on finds the batch's rows in their slots."""
        if swap.arrival and swap.packed:
            buffer, arrived = swap.arrival.result()
            with self._main.after(swap.packed, arrived):
                self._copy(self._main.keep_alive(buffer), swap.moves.slots, packs=False)

    def write_back(self) -> None:
        """Make the host's rows current. No batch may be between `plan` and `finish`."""
        size, row_of = max(WRITTEN_VALUES // self._host.row_values, 1), self._directory.row_of
        for start in range(0, self._slots, size):
            slots = torch.arange(
                start, min(start + size, self._slots), dtype=torch.int32, device=self._device
            )
            self._main.record().synchronize()
            self._write(slots, row_of[start : start + size]).synchronize()
        self.wait_for_writes()

    def wait_for_writes(self, left: int = 0) -> None:
        """Until evicted rows have reached the host, but for those of the last `left` batches."""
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
        """The slots may be overwritten after the result."""
        self.wait_for_writes(AHEAD)
        with self._down.after():
            buffer = self._wide[0].new_empty(len(slots) * self._host.row_values)
            self._copy(buffer, slots, packs=True)
            packed, leaving = self._down.record(), (_to_host(self._down.keep_alive(rows)), _to_host(buffer))
            self._writing.append(self._host.scatter(*leaving, self._down.record()))
        return packed

    def _send(self, buffer: Tensor, gathered: Future[None]) -> _Arrival:
        gathered.result()
        with self._up.after():
            return _Arrival(buffer.to(self._device, non_blocking=True), self._up.record())

    def _copy(self, buffer: Tensor, slots: Tensor, *, packs: bool) -> None:
        width, count = triton.next_power_of_2(self._dim), len(buffer) // self._host.row_values
        rows = min(max(TILE_VALUES // width, 1), 128)
        kernels.pack_kernel[(triton.cdiv(count, rows),)](
            buffer, slots, self._wide, self._narrow, count, packs, self._host.vectors.shape[1], self._dim,
            width, rows,
        )  # fmt: skip


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
