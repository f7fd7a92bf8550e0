"""A GPU as a `Device`, with torch and our Triton kernels for texts.

Rows stream through it in batches of several partitions. What outlasts a batch, such as a vocabulary, stays on
the GPU while there is room. A vocabulary that has no room is sent in pieces for each batch, and an array by
id stays on the host.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable
from ctrflow.data.storage.partitions import stored_bytes
from ctrflow.data.storage.sizes import slices
from ctrflow.features.devices.base import Counter, Values
from ctrflow.features.devices.cpu import HostCounter
from ctrflow.features.devices.transfer import Ids, download, upload_column, upload_texts
from ctrflow.kernels.text.sorting import TextIndex, sort_order
from ctrflow.kernels.text.texts import Texts
from ctrflow.threads import in_threads

# The GPU's memory is this many times what may stay on it, and this many times the stored bytes of a batch.
MEMORY_PER_RESIDENT_BYTE, MEMORY_PER_BATCH_BYTE = 3, 100
MAX_BATCH_BYTES = 256 << 20  # larger batches would take more pinned memory than they save in launches
INDEX_BYTES = 32  # what a `TextIndex` takes for each text, beside its bytes


class Gpu:
    """Implements `Device`. Ids are `Ids`. For tests, a CPU `device` runs the kernels in the interpreter."""

    xp: Any = torch

    def __init__(self, device: torch.device, memory: int) -> None:
        """`memory` is how many bytes of the device may be used."""
        self.device, self.memory = device, memory
        self.name = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
        self.room = memory // MEMORY_PER_RESIDENT_BYTE  # the bytes that may yet stay on the device
        self._batch_bytes = min(memory // MEMORY_PER_BATCH_BYTE, MAX_BATCH_BYTES)

    @classmethod
    def current(cls) -> "Gpu":
        """Returns the current GPU, with the memory that is free on it."""
        torch.cuda.empty_cache()
        return cls(torch.device("cuda", torch.cuda.current_device()), torch.cuda.mem_get_info()[0])

    def batches(self, partitions: Sequence[Path]) -> Iterator[Sequence[Path]]:
        sizes = np.array([stored_bytes(path) for path in partitions])
        numbers = (sizes.cumsum() - sizes) // self._batch_bytes
        for number in np.unique(numbers):
            yield [partitions[n] for n in np.flatnonzero(numbers == number)]

    def load(self, tables: Sequence[pa.Table], keys: Collection[str]) -> Mapping[str, Values]:
        def column(key: str) -> Values:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # for this thread
                return upload_column([table[key] for table in tables], self.device)

        return dict(zip(keys, in_threads(column, keys, most=8), strict=True))

    def array(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.device)

    def numpy(self, values: Tensor) -> np.ndarray:
        return download(values)

    def cast(self, values: Tensor, kind: str) -> Tensor:
        return values.to(getattr(torch, kind))

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def full(self, size: int, value: int) -> Tensor:
        return torch.full((size,), value, dtype=torch.int32, device=self.device)

    def take(self, values: Tensor, places: Tensor) -> Tensor:
        return values.index_select(0, places)

    def repeat(self, values: Tensor, counts: Tensor) -> Tensor:
        return values.repeat_interleave(counts)

    def entries(self, cells: Ids | Tensor) -> tuple[Texts | Tensor, Tensor]:
        if isinstance(cells, Ids):
            return cells.texts, cells.places
        places = torch.arange(len(cells), dtype=torch.int32, device=self.device)
        return cells.nan_to_num(), places.masked_fill_(cells.isnan(), len(cells))

    def join(self, columns: Sequence[Ids], separator: str) -> Ids:
        empty = Texts.of_lengths(columns[0].texts.data[:0], self.arange(1))
        texts = [Texts.concatenate([ids.texts, empty]).take(ids.places) for ids in columns]
        return Ids(Texts.join(texts, ord(separator)), self.arange(len(texts[0])).int())

    def hashes(self, texts: Texts) -> Tensor:
        return texts.murmur_hashes()

    def integers(self, texts: Texts) -> Tensor:
        return texts.integers()

    def sort_order(self, numbers: Tensor, texts: Texts) -> Tensor:
        return sort_order(numbers, texts)

    def finder(self, table: KeyedTable) -> Callable[[Texts], Tensor]:
        keys = table.table.select([KEY])
        if self._reserve(keys.nbytes + INDEX_BYTES * len(keys)):
            return self._index(keys).find
        most_rows = self._batch_bytes // INDEX_BYTES + 1
        runs = (keys[start : start + most_rows] for start in range(0, len(keys), most_rows))
        return partial(self._find_in_pieces, [one for run in runs for one in slices(run, self._batch_bytes)])

    def lookup(self, values: np.ndarray) -> Callable[[Tensor], Tensor]:
        if self._reserve(values.nbytes):
            return self.array(values).__getitem__
        return lambda places: self.array(values.take(download(places)))

    def counter(self, size: int) -> Counter:
        return _GpuCounter(size, self.device) if self._reserve(16 * size) else _DownloadingCounter(size)

    def lower(self, lowest: Tensor, places: Tensor, values: Tensor) -> None:
        lowest.scatter_reduce_(0, places.long(), values, "amin")

    def count_numbers(self, values: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        keys, counts = torch.unique(values.float().view(torch.int32).long() * 2 + labels, return_counts=True)
        return download((keys >> 1).int().view(torch.float32)), download(keys & 1), download(counts)

    def _reserve(self, size: int) -> bool:
        """Takes `size` bytes of `room`, if it has that many. Returns whether it had."""
        has_room = size <= self.room
        self.room -= size * has_room
        return has_room

    def _index(self, keys: pa.Table) -> TextIndex:
        return TextIndex(upload_texts(whole(keys[KEY]), self.device))

    def _find_in_pieces(self, pieces: Sequence[pa.Table], texts: Texts) -> Tensor:
        rows, start = torch.full_like(texts.starts, ABSENT), 0
        for piece in pieces:
            found = self._index(piece).find(texts)
            rows, start = torch.where(found < 0, rows, found + start), start + len(piece)
        return rows


class _GpuCounter:
    def __init__(self, size: int, device: torch.device) -> None:
        self._counts = torch.zeros(size, dtype=torch.int64, device=device)

    def add(self, places: Tensor) -> None:
        self._counts += torch.bincount(places, minlength=len(self._counts))

    def result(self) -> np.ndarray:
        return self._counts.cpu().numpy()


class _DownloadingCounter(HostCounter):
    def add(self, places: Tensor) -> None:  # type: ignore[override]
        super().add(download(places))
