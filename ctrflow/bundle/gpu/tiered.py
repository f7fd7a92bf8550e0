"""GPU tables for serving that can read partial sums, and can stay in host memory.

The cold tier holds every row and sum. If that tier is in host memory, the device holds a hot tier too, with
copies of the most read rows and sums.
"""

import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.bundle.format.tables import StoredTable
from ctrflow.cache.clusters import UNCLUSTERED
from ctrflow.cache.placement import Placement
from ctrflow.errors import CtrflowError
from ctrflow.kernels.tiered.arguments import ALIGN, LookupGroup, LookupInfo, Tiers

_HUGE_PAGE = 2 << 20
_PIECE = 1 << 24  # how many values are copied to the device at a time


class TableLookup(NamedTuple):
    """One lookup: the index of the table that a feature reads, and how the feature is pooled."""

    table: int
    is_bag: bool
    is_mean: bool


class FlatBuffer(NamedTuple):
    """One array of each table, laid end to end in a single tensor."""

    values: Tensor
    starts: list[int]  # the element at which each table starts, and then the total size


class ColdTier:
    """The rows, scales and sums of all tables, as a FlatBuffer each.

    The buffers are on the device, or with `is_on_host` in pinned host memory, which the device's kernels can
    read.
    """

    def __init__(self, tables: Sequence[StoredTable], device: torch.device, is_on_host: bool) -> None:
        self.tables, self.device = tables, device
        self.rows, self.scales, self.sums = (
            _flat(some, device, is_on_host) for some in zip(*tables, strict=True)
        )


class TieredTables:
    """Pools lookups from the cold and the hot tier. It is called as `TableBatchedEmbedding` is.

    `saved` is [lookups] int64 on the device: a running count of the reads that partial sums have saved.
    `cached_lookups` are the lookups that read sums. `device_bytes` is the device memory beside the cold tier.
    """

    def __init__(
        self,
        cold: ColdTier,
        readers: Sequence[TableLookup],
        placements: Sequence[Placement],
        min_samples: float = 0,
        sequence_tables: Sequence[int] = (),
    ) -> None:
        """`placements` has one for each table. A batch of fewer than `min_samples` rows reads no sums.

        `sequence_tables` has the table of each unpooled sequence.
        """
        self.min_samples = min_samples
        device, tables = cold.device, cold.tables
        places = _flat([_packed_places(placement.places) for placement in placements], device)
        has_hot_rows = any(placement.is_hot.any() for placement in placements)
        index = _flat([_rank_index(p.is_hot if has_hot_rows else p.is_hot[:0]) for p in placements], device)
        hot = _hot_rows(tables, placements, device)
        scales = cold.scales.values if len(tables[0].scales) else None
        fast = (hot.values, index.values) if has_hot_rows else (None, None)
        self.tiers = Tiers(cold.rows.values, scales, cold.sums.values, places.values, *fast)
        self.device_bytes = sum(flat.values.nbytes for flat in (places, index, hot))

        def places_of(table: int) -> list[int]:
            return [flat.starts[table] for flat in (cold.rows, cold.scales, cold.sums, places, hot, index)]

        self._sequences = []
        for table in sequence_tables:
            rows, dim = tables[table].rows.shape
            lookups = torch.tensor([LookupInfo(0, 0, False, rows, 0, *places_of(table))], device=device)
            self._sequences.append(LookupGroup(lookups, dim, is_bag=False, is_cached=False))
        groups: dict[tuple[int, bool, bool], list[LookupInfo]] = {}
        self._width = 0
        for number, (table, is_bag, is_mean) in enumerate(readers):
            rows, dim = tables[table].rows.shape
            is_cached = placements[table].places is not None
            info = LookupInfo(
                number, self._width, is_mean, rows, len(tables[table].sums) * is_cached, *places_of(table)
            )
            groups.setdefault((dim, is_bag, is_bag and is_cached), []).append(info)
            self._width += dim
        self._groups = [
            LookupGroup(torch.tensor(infos, device=device), *key) for key, infos in groups.items()
        ]
        self._plain_groups = [group._replace(is_cached=False) for group in self._groups]
        self.saved = torch.zeros(len(readers), dtype=torch.int64, device=device)
        self.cached_lookups = [info.number for key, infos in groups.items() for info in infos if key[-1]]

    def __call__(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Returns [rows, all lookups' dims] float32. `offsets` is [lookups * rows + 1], lookup by lookup."""
        from ctrflow.kernels.tiered import pooling  # here, since a machine without a GPU need not have Triton

        out = torch.empty((len(offsets) - 1) // len(self.saved), self._width, device=indices.device)
        groups = self._groups if len(out) >= self.min_samples else self._plain_groups
        pooling.pool(self.tiers, groups, indices, offsets, out, self.saved)
        return out

    def items(self, sequence: int, ids: Tensor, count: Tensor) -> Tensor:
        """Returns [ids, dim] float32: the embeddings of the first `count` ids of the nth sequence."""
        from ctrflow.kernels.tiered import pooling

        return pooling.gather(self.tiers, self._sequences[sequence], ids, count)


def upload(values: np.ndarray, target: Tensor) -> None:
    """Copies an array to the start of `target`, a piece at a time, so that it needs little memory."""
    values, target = values.reshape(-1), target.view(-1)
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        target[start : start + len(piece)] = torch.tensor(piece)


def _starts(sizes: Sequence[int]) -> list[int]:
    """Returns the aligned start of each table in a FlatBuffer, and then the total size, which is never 0."""
    return list(accumulate((size // ALIGN * ALIGN + ALIGN for size in sizes), initial=0))


def _flat(arrays: Sequence[np.ndarray], device: torch.device, is_on_host: bool = False) -> FlatBuffer:
    starts, dtype = _starts([array.size for array in arrays]), arrays[0].dtype
    if is_on_host and device.type == "cuda":
        values = _pinned(starts[-1], dtype)
    else:
        values = torch.empty(starts[-1], dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=device)
    for array, start in zip(arrays, starts, strict=False):
        upload(array, values[start:])
    return FlatBuffer(values, starts)


def _pinned(count: int, dtype: np.dtype) -> Tensor:
    """Returns a tensor of at least `count` elements in pinned host memory, which is freed with the tensor.

    Torch's own pinned memory would be rounded up to a power of two, and kept after the model is gone.
    """
    size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
    memory[:: mmap.PAGESIZE] = 0
    runtime, values = torch.cuda.cudart(), torch.from_numpy(memory.view(dtype))
    if int(status := runtime.cudaHostRegister(memory.ctypes.data, size, 0)):
        raise CtrflowError(f"{size / 1e9:.1f} GB of host memory cannot be pinned for the GPU: {status}.")
    weakref.finalize(values, lambda: runtime.cudaHostUnregister(memory.ctypes.data)).atexit = False
    return values


def _packed_places(places: np.ndarray | None) -> np.ndarray:
    """Returns one table's part of `Tiers.places`, which leaves out the rows that are in no cluster."""
    if places is None:
        return np.empty(0, np.int32)
    return np.append(_rank_index(places != UNCLUSTERED), places[places != UNCLUSTERED])


def _rank_index(is_in_subset: np.ndarray) -> np.ndarray:
    """Returns the [ids / 32, 2] int32 rank index of a subset of ids, which `Tiers` explains."""
    bits = np.append(is_in_subset, np.zeros(-len(is_in_subset) % 32, bool)).reshape(-1, 32)
    words, counts = np.packbits(bits, axis=1, bitorder="little").view("<i4")[:, 0], bits.sum(axis=1)
    return np.stack([words, (np.cumsum(counts) - counts).astype(np.int32)], axis=1)


def _hot_rows(
    tables: Sequence[StoredTable], placements: Sequence[Placement], device: torch.device
) -> FlatBuffer:
    """Returns the hot tier: float32 copies of each table's hot rows and then its hot sums, in order of id."""
    chosen = [np.flatnonzero(placement.is_hot) for placement in placements]
    starts = _starts([len(ids) * table.rows.shape[1] for ids, table in zip(chosen, tables, strict=True)])
    values = torch.empty(starts[-1], device=device)
    for table, ids, start in zip(tables, chosen, starts, strict=False):
        rows, dim = table.rows.shape
        for first in range(0, len(ids), _PIECE // dim):
            some = ids[first : first + _PIECE // dim]
            both = np.append(table.values(some[some < rows]), table.sums[some[some >= rows] - rows])
            upload(both, values[start + first * dim :])
    return FlatBuffer(values, starts)
