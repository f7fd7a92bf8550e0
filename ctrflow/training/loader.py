"""Batches from shards on disk, a window of shards at a time.

Threads read whole shards into pinned memory and copy them to the device. Another unpacks the next window
there, shuffles it and cuts it into batches, on a lane of its own, while the trainer works through this one.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.features.shards import shard_size
from ctrflow.kernels import lanes
from ctrflow.threads import ahead, in_threads
from ctrflow.training.batches import Batch, Piece, cut
from ctrflow.training.raw_shards import RawShard

# Rows are mixed across this many shards, or fewer if they are very large, which bounds memory.
WINDOW_SHARDS = 8
WINDOW_BYTES = {"cuda": 256 << 20, "cpu": 128 << 20}  # cutting takes several times as much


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
        sizes = [shard_size(path) for path in paths]
        self._sizes = np.array([size.rows for size in sizes])
        self.rows = int(self._sizes.sum())
        self.batch_size = min(batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)  # of an epoch
        self._weight_scale = self.rows / sum(size.weight for size in sizes) / self.batch_size
        row_bytes = sum(size.unpacked_bytes for size in sizes) / self.rows
        most_rows = int(WINDOW_BYTES[device.type] / row_bytes) + 1
        window_rows = min(WINDOW_SHARDS * int(self._sizes.max()), most_rows)
        self._window_steps = -(-window_rows // self.batch_size)
        self._resident: dict[int, RawShard] = {}  # data of one window is read once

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
        read = in_threads(self._read, shards[needed].tolist())
        stream = zip(ends[needed].tolist(), map(self._unpack, read), strict=True)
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

    def _read(self, shard: int) -> RawShard:
        if shard in self._resident:
            return self._resident[shard]
        with self._lane():
            raw = RawShard.read(self._paths[shard], self._device)
        if self._window_steps >= self.steps:
            self._resident[shard] = raw
        return raw

    def _unpack(self, raw: RawShard) -> dict[str, Tensor]:
        """Not the readers' work: launches from that many threads slow the trainer's steps."""
        with self._lane():
            return raw.arrays()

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
