"""Batches from shards on disk, a window of shards at a time.

Threads read whole shards into pinned memory and copy them to the device. Another unpacks the next window
there, shuffles it and cuts it into batches, on a lane of its own, while the trainer works through this one.
"""

from bisect import bisect
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import chain, count, groupby, tee
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.features.shards.files import shard_size
from ctrflow.kernels import streams
from ctrflow.threads import ahead, in_threads
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.batches import Batch, Piece, cut, deal
from ctrflow.training.loading.raw_shards import RawShard

# Rows are mixed across this many shards, or fewer if they are very large, which bounds memory.
WINDOW_SHARDS = 8
WINDOW_BYTES = {"cuda": 256 << 20, "cpu": 128 << 20}  # cutting takes several times as much


class _Window(NamedTuple):
    batches: list[Batch]
    ready: torch.cuda.Event | None  # on a GPU


class _Share(NamedTuple):
    """A process's part of a window."""

    span: range  # the rows that it reads, counted through the epoch
    # As `deal` gives them, from the span's start. They are taken out when used, since `tee` keeps the share.
    rows: list[Tensor]


class Loader:
    """Weights are scaled so that those of a batch add up to 1 on average.

    `batch_size` is of all processes together. Each gets a share of the batches that one would make.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        features: Sequence[int],
        batch_size: int,
        device: torch.device,
        group: ProcessGroup = ALONE,
    ) -> None:
        self._paths, self._features, self._device, self._group = paths, features, device, group
        self._stream = (
            streams.stream(device, "loader") if device.type == "cuda" else None
        )  # before any thread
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
        numbers = range(first, -(-self.steps // self._window_steps))
        shares, coming = tee(ahead(self._share(key, number) for number in numbers))
        windows = self._pieces(_order(len(self._paths), key, 0), (share.span for share in coming))
        for pieces, share in zip(windows, shares, strict=True):
            with self._lane():
                rows = share.rows.pop().to(self._device, non_blocking=True)
                batches = cut(pieces, self._features, rows, self._weight_scale)
            pieces.clear()  # so that its shards go before the next window's come
            yield _Window(batches[done:], None if self._stream is None else self._stream.record_event())
            done = 0

    def _share(self, key: tuple[int, int] | None, window: int) -> _Share:
        size = self._window_steps * self.batch_size
        order = _order(min(size, self.rows - window * size), key, window + 1)
        rows, span = deal(order, self.batch_size, self._group.rank, self._group.count), range(len(order))
        if self._group.count > 1:
            read = np.maximum(rows, ~rows)
            span = range(int(read.min()), int(read.max()) + 1)
            rows = np.where(rows < 0, rows + span.start, rows - span.start)
        with self._lane():
            tensor = torch.from_numpy(rows) if self._stream is None else torch.from_numpy(rows).pin_memory()
        return _Share(range(window * size + span.start, window * size + span.stop), [tensor])

    def _pieces(self, shards: np.ndarray, spans: Iterator[range]) -> Iterator[list[Piece]]:
        """For each span of rows, counted through the shards in this order. Spans rise, and do not overlap."""
        bounds = [0, *self._sizes[shards].cumsum().tolist()]

        def places(span: range) -> range:
            return range(bisect(bounds, span.start) - 1, bisect(bounds, span[-1]))

        spans, coming = tee(spans)
        needed = (int(shards[place]) for place, _ in groupby(chain.from_iterable(map(places, coming))))
        stream, held = map(self._unpack, in_threads(self._read, needed)), None
        for span in spans:
            pieces = []
            for place in places(span):
                if place != held:
                    held, arrays = place, next(stream)
                begin, end = bounds[place : place + 2]
                pieces.append(Piece(arrays, max(span.start, begin) - begin, min(span.stop, end) - begin))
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
        if self._stream is None:
            return nullcontext()
        # A new thread starts on GPU 0, and would take memory there.
        torch.cuda.set_device(self._stream.device)
        return torch.cuda.stream(self._stream)

    def _hand_over(self, windows: Iterator[_Window]) -> Generator[Batch, None, None]:
        """Steps are queued far faster than a GPU runs them, so a window's end waits for the one before it."""
        before: torch.cuda.Event | None = None
        with closing(ahead(windows)) as coming:
            for batches, ready in coming:
                if ready is None:
                    yield from batches
                    continue
                (stream := torch.cuda.current_stream()).wait_event(ready)
                for tensor in batches[0][:3]:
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
