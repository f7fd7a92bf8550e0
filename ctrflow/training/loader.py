"""Batches from shards on disk, a window of shards at a time.

Threads read whole shards into pinned memory and copy them to the device. Another shuffles the next window
there and cuts it into batches, on a lane of its own, while the trainer works through this one.
"""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.errors import CtrflowError
from ctrflow.features.shards import count_rows, total_weight
from ctrflow.kernels import lanes
from ctrflow.threads import ahead, in_threads
from ctrflow.training.batches import Batch, Piece, cut

# Rows are mixed across this many shards, or fewer if they are very large, which bounds memory.
WINDOW_SHARDS = 8
WINDOW_BYTES = {"cuda": 256 << 20, "cpu": 128 << 20}  # cutting takes several times as much
_DTYPES = {"F32": torch.float32, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


class _Window(NamedTuple):
    batches: list[Batch]
    ready: torch.cuda.Event | None  # on a GPU


class Loader:
    """Weights are scaled so that those of a batch add up to 1 on average."""

    def __init__(
        self, paths: Sequence[Path], features: Sequence[int], batch_size: int, device: torch.device
    ) -> None:
        self._paths, self._features, self._device = paths, features, device
        self._stream = lanes.stream(device, "loader") if device.type == "cuda" else None  # before any thread
        self._sizes = np.array([count_rows(path) for path in paths])
        self.rows = int(self._sizes.sum())
        self.batch_size = min(batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)  # of an epoch
        self._weight_scale = self.rows / sum(map(total_weight, paths)) / self.batch_size
        row_bytes = sum(path.stat().st_size for path in paths) / self.rows
        most_rows = int(WINDOW_BYTES[device.type] / row_bytes) + 1
        window_rows = min(WINDOW_SHARDS * int(self._sizes.max()), most_rows)
        self._window_steps = -(-window_rows // self.batch_size)
        self._resident: dict[int, dict[str, Tensor]] = {}  # data of one window is read once

    def in_order(self) -> Generator[Batch, None, None]:
        return self._hand_over(self._windows(None, 0))

    def shuffled(self, seed: int, first_step: int = 0) -> Generator[Batch, None, None]:
        """Epoch after epoch, each with every row once. A batch depends on its step and the seed alone."""
        first, done = divmod(first_step, self.steps)
        epochs = (self._windows((seed, epoch), done if epoch == first else 0) for epoch in count(first))
        return self._hand_over(window for epoch in epochs for window in epoch)

    def _windows(self, key: tuple[int, int] | None, first_step: int) -> Iterator[_Window]:
        """One epoch. `key` decides its order, and None keeps that of the files."""
        first, done = divmod(first_step, self._window_steps)
        size = self._window_steps * self.batch_size
        spans = [range(at, min(at + size, self.rows)) for at in range(first * size, self.rows, size)]
        orders = (torch.from_numpy(_order(len(span), key, n)) for n, span in enumerate(spans, first + 1))
        orders = (rows if self._stream is None else rows.pin_memory() for rows in orders)
        windows = self._pieces(_order(len(self._paths), key, 0), spans)
        for pieces, rows in zip(windows, ahead(orders), strict=True):
            with self._lane():
                rows = rows.to(self._device, non_blocking=True)
                batches = cut(pieces, self._features, rows, self.batch_size, self._weight_scale)
            pieces.clear()  # so that its shards go before the next window's come
            yield _Window(batches[done:], None if self._stream is None else self._stream.record_event())
            done = 0

    def _pieces(self, shards: np.ndarray, spans: Sequence[range]) -> Iterator[list[Piece]]:
        """For each span of rows, counted through the shards in this order. The spans follow each other."""
        ends = self._sizes[shards].cumsum()
        needed = ends > spans[0].start
        stream = zip(ends[needed].tolist(), in_threads(self._read, shards[needed].tolist()), strict=True)
        end, arrays = next(stream)
        for span in spans:
            at, pieces = span.start, []
            while at < span.stop:
                if at == end:
                    end, arrays = next(stream)
                begin, stop = end - len(arrays["labels"]), min(end, span.stop)
                pieces.append(Piece(arrays, at - begin, stop - begin))
                at = stop
            yield pieces

    def _read(self, shard: int) -> dict[str, Tensor]:
        """safetensors itself would copy the file's bytes once more, and hold the GIL meanwhile."""
        if shard in self._resident:
            return self._resident[shard]
        path = self._paths[shard]
        with self._lane(), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            size = max(entry["data_offsets"][1] for entry in header.values())
            raw = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            if file.readinto(raw.numpy().data) != size:
                raise CtrflowError(f"{path} is cut short. Delete {path.parents[1]}, and run again.")
            raw = raw.to(self._device, non_blocking=True)
        arrays = {
            name: raw[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).view(entry["shape"])
            for name, entry in header.items()
        }
        if self._window_steps >= self.steps:
            self._resident[shard] = arrays
        return arrays

    def _lane(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _hand_over(self, windows: Iterator[_Window]) -> Generator[Batch, None, None]:
        """Steps are queued far faster than a GPU runs them, so a window's end waits for the one before it."""
        before: torch.cuda.Event | None = None
        with closing(ahead(windows)) as coming:
            for batches, ready in coming:
                if ready is None:
                    yield from batches
                    continue
                (stream := torch.cuda.current_stream()).wait_event(ready)
                for tensor in batches[0]:
                    tensor.record_stream(stream)
                yield from batches
                if before is not None:
                    before.synchronize()
                before = stream.record_event()


def _order(size: int, key: tuple[int, int] | None, draw: int) -> np.ndarray:
    numbers = np.arange(size, dtype=np.int32)
    if key is not None:
        np.random.default_rng([*key, draw]).shuffle(numbers)
    return numbers
