"""Rows that live in host memory, and pass through a table of slots on the GPU to be trained."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ctrflow.kernels import triton_cache as kernels

ID_BLOCK, ID_PROGRAMS = 1024, 128
SLOT_BLOCK, HANDS = 1024, 128  # a hand has a block or more, or chance could leave it without idle slots
# The bus needs few reads in flight, and each multiprocessor that waits for it is lost to the step beside.
SWAP_PROGRAMS, SWAP_VALUES, SWAP_WARPS = 16, 8192, 8
_BATCH, _WRAP = 8, 1 << 30  # a batch's number in a mark


class Traffic(NamedTuple):
    lookups: int
    fetched: int  # rows
    stranded: int  # rows that found no slot. Their ids became negative, so their batch trained nothing


class RowCache:
    """`records` is [rows, width] float32 in pinned memory. A record is a row of each of `slots`, side by
    side: first of those that are [slots, dim], then of at most two that are [slots].

    `readers` has, for each feature, its place in a batch, and its table's first record and rows.
    """

    def __init__(
        self, records: Tensor, slots: Sequence[Tensor], readers: Sequence[tuple[int, int, int]]
    ) -> None:
        self._records, self._now = records, _BATCH
        self._wide, self._narrow = (tuple(part for part in slots if part.dim() == n) for n in (2, 1))
        (self._slots, self._dim), device = slots[0].shape, slots[0].device
        hands = min(HANDS, max(self._slots // SLOT_BLOCK, 1))
        sizes = len(records), self._slots, self._slots, hands, self._slots, self._slots
        slot_of, row_of, marks, hand, missed, freed = (
            torch.zeros(size, dtype=torch.int32, device=device) for size in sizes
        )
        lines, counts = torch.tensor(readers, device=device), torch.zeros(5, dtype=torch.int64, device=device)
        self._directory = kernels.Directory(slot_of, row_of, marks, hand, missed, freed, lines, counts)
        self.forget()

    def admit(self, indices: Tensor, offsets: Tensor, samples: int) -> None:
        """Fetch a batch's missing rows, and replace its readers' int32 ids by their slots, in place.

        The slots of the batch before stay as they are, so its step may run meanwhile. Earlier ones may not.
        """
        cache, before = self._directory, self._now
        self._now = now = (before + _BATCH) % _WRAP
        by_id = min(triton.cdiv(len(indices) + 1, ID_BLOCK), ID_PROGRAMS), len(cache.readers)
        kernels.mark_kernel[by_id](cache, indices, offsets, samples, self._slots, now, ID_BLOCK)
        kernels.evict_kernel[(len(cache.hands),)](cache, self._slots, now, before, SLOT_BLOCK)
        self._swap(fetches=True)
        kernels.slot_kernel[by_id](cache, indices, offsets, samples, ID_BLOCK)

    def write_back(self) -> None:
        """Once the device has done this, every record is current."""
        self._swap(fetches=False)

    def forget(self) -> None:
        """Empty the slots without writing them back, as after a change to the records."""
        self._directory.slot_of.fill_(kernels.ABSENT.value)
        self._directory.row_of.fill_(kernels.ABSENT.value)
        self._directory.marks.zero_()

    def traffic(self) -> Traffic:
        """So far. This waits for the GPU."""
        return Traffic(*self._directory.counts[kernels.LOOKUPS.value :].tolist())

    def _swap(self, *, fetches: bool) -> None:
        width = triton.next_power_of_2(self._dim)
        rows = min(max(SWAP_VALUES // width, 1), 512)
        kernels.swap_kernel[(min(SWAP_PROGRAMS, triton.cdiv(self._slots, rows)),)](
            self._directory, self._records, self._wide, self._narrow, self._slots, fetches,
            self._records.shape[1], self._dim, width, rows, num_warps=SWAP_WARPS,
        )  # fmt: skip
