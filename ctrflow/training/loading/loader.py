"""The loader, which streams batches from shards on disk, one window of consecutive rows at a time.

Reader threads load whole shards into pinned memory and copy them to the device. While the trainer works
through one window, another thread unpacks the next on the device, shuffles it and makes its batches. On a
GPU, all of this runs on the loader's own stream.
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

from ctrflow.allocator import release_freed_memory
from ctrflow.features.shards.files import shard_size
from ctrflow.features.shards.statistics import read_statistics
from ctrflow.kernels import streams
from ctrflow.threads import ahead, in_threads
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.loading.batches import Batch, ShardSlice, assign_rows, make_batches
from ctrflow.training.loading.raw_shards import RawShard

# Rows are mixed across this many shards, or fewer if they are very large, which bounds memory.
WINDOW_SHARDS = 8
WINDOW_BYTES = {"cuda": 256 << 20, "cpu": 128 << 20}  # making batches takes several times as much
# Rows that stay in order need no mixing. A GPU still takes large windows, since each costs it some launches.
ORDERED_WINDOW_BYTES = WINDOW_BYTES | {"cpu": 16 << 20}


class _Window(NamedTuple):
    batches: list[Batch]
    ready: torch.cuda.Event | None  # on a GPU, reached once the batches have been made


class _Assignment(NamedTuple):
    """The rows of a window that one process trains on."""

    span: range  # the rows that the process must read, counted through the epoch
    # One tensor as `assign_rows` gives it, counted from the span's start. It is popped when it is used, since
    # `tee` keeps this record alive.
    rows: list[Tensor]


class Loader:
    """Reads the shards at `paths` as batches on a device, in order or shuffled.

    `features` and `details` are those of a `Network`. `batch_size` counts the rows of all processes together,
    and each process gets its part of the batch that a single process would make. Weights are scaled so that
    the main task's weights in a batch add up to 1 on average.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        features: Sequence[int],
        batch_size: int,
        device: torch.device,
        group: ProcessGroup = ALONE,
        details: Sequence[int] = (),
    ) -> None:
        self._details = details
        self._paths, self._features, self._device, self._group = paths, features, device, group
        # The stream is made here, so that no two threads race to make it.
        self._stream = streams.stream(device, "loader") if device.type == "cuda" else None
        sizes = [shard_size(path) for path in paths]
        self._sizes = np.array([size.rows for size in sizes])
        self.rows = int(self._sizes.sum())
        self.batch_size = min(batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)  # batches in an epoch
        self._weight_scale = self.rows / sum(size.weight for size in sizes) / self.batch_size
        row_bytes = sum(size.unpacked_bytes for size in sizes) / self.rows

        def steps_within(window_bytes: int) -> int:
            rows = min(WINDOW_SHARDS * int(self._sizes.max()), int(window_bytes / row_bytes) + 1)
            return -(-rows // self.batch_size)

        self._window_steps = steps_within(WINDOW_BYTES[device.type])
        self._ordered_window_steps = steps_within(ORDERED_WINDOW_BYTES[device.type])
        statistics = read_statistics(paths[0].parent)
        self._statistics = {name: torch.tensor(array, device=device) for name, array in statistics.items()}
        self._resident: dict[int, RawShard] = {}  # if all rows fit in one window, shards are read once

    def in_order(self) -> Generator[Batch, None, None]:
        """Yield the batches of one epoch, with the rows in the order of the files."""
        self._release_memory()
        return self._hand_over(self._windows(None, 0))

    def shuffled(self, seed: int, first_step: int = 0) -> Generator[Batch, None, None]:
        """Yield shuffled batches without end, from `first_step` on. Each epoch has every row once.

        A batch depends only on its step and the seed, so a resumed training gets the same batches.
        """
        first, done = divmod(first_step, self.steps)
        epochs = (self._windows((seed, epoch), done if epoch == first else 0) for epoch in count(first))
        return self._hand_over(window for epoch in epochs for window in epoch)

    def _windows(self, key: tuple[int, int] | None, first_step: int) -> Iterator[_Window]:
        """The windows of one epoch. `key` is the seed and the epoch, or None to keep the files' order."""
        steps = self._window_steps if key else self._ordered_window_steps
        first, done = divmod(first_step, steps)
        numbers = range(first, -(-self.steps // steps))
        assignments, coming = tee(ahead(self._assign(key, number, steps) for number in numbers))
        windows = self._slices(_order(len(self._paths), key, 0), (assignment.span for assignment in coming))
        for slices, assignment in zip(windows, assignments, strict=True):
            with self._on_stream():
                rows = assignment.rows.pop().to(self._device, non_blocking=True)
                batches = make_batches(slices, self._features, self._details, rows, self._weight_scale)
            slices.clear()  # frees this window's shards before the next window's are unpacked
            if key:
                self._release_memory()
            yield _Window(batches[done:], None if self._stream is None else self._stream.record_event())
            done = 0

    def _assign(self, key: tuple[int, int] | None, window: int, steps: int) -> _Assignment:
        """Shuffle the rows of one window of `steps` batches, and choose this process's part of each batch."""
        size = steps * self.batch_size
        order = _order(min(size, self.rows - window * size), key, window + 1)
        rows = assign_rows(order, self.batch_size, self._group.rank, self._group.count)
        span = range(len(order))
        if self._group.count > 1:
            read = np.maximum(rows, ~rows)
            span = range(int(read.min()), int(read.max()) + 1)
            rows = np.where(rows < 0, rows + span.start, rows - span.start)
        with self._on_stream():
            tensor = torch.from_numpy(rows) if self._stream is None else torch.from_numpy(rows).pin_memory()
        return _Assignment(range(window * size + span.start, window * size + span.stop), [tensor])

    def _slices(self, shards: np.ndarray, spans: Iterator[range]) -> Iterator[list[ShardSlice]]:
        """Yield the shard slices that make up each span of rows.

        Rows are counted through the shards in the order `shards`. The spans must rise and not overlap.
        """
        bounds = [0, *self._sizes[shards].cumsum().tolist()]

        def places(span: range) -> range:
            return range(bisect(bounds, span.start) - 1, bisect(bounds, span[-1]))

        spans, coming = tee(spans)
        needed = (int(shards[place]) for place, _ in groupby(chain.from_iterable(map(places, coming))))
        unpacked = map(self._unpack, in_threads(self._read, needed, WINDOW_SHARDS))
        current = None  # the place of the shard that `arrays` holds
        for span in spans:
            slices = []
            for place in places(span):
                if place != current:
                    current, arrays = place, next(unpacked)
                begin, end = bounds[place : place + 2]
                slices.append(ShardSlice(arrays, max(span.start, begin) - begin, min(span.stop, end) - begin))
            yield slices

    def _read(self, shard: int) -> RawShard:
        if shard in self._resident:
            return self._resident[shard]
        with self._on_stream():
            raw = RawShard.read(self._paths[shard], self._device)
        if self._window_steps >= self.steps:
            self._resident[shard] = raw
        return raw

    def _unpack(self, raw: RawShard) -> dict[str, Tensor]:
        """Unpack a shard.

        The reader threads do not, since launches from many threads slow the trainer's steps.
        """
        with self._on_stream():
            return raw.arrays(self._statistics)

    def _release_memory(self) -> None:
        """On a CPU, give back what making earlier windows has freed, which no other thread would reuse."""
        if self._device.type == "cpu" and self._window_steps < self.steps:
            release_freed_memory()

    def _on_stream(self) -> AbstractContextManager[object]:
        """A context in which the calling thread queues its work on the loader's stream."""
        if self._stream is None:
            return nullcontext()
        # A new thread starts on GPU 0, and would take memory there.
        torch.cuda.set_device(self._stream.device)
        return torch.cuda.stream(self._stream)

    def _hand_over(self, windows: Iterator[_Window]) -> Generator[Batch, None, None]:
        """Yield the windows' batches to the trainer's stream, while a thread prepares the next window.

        Steps are queued far faster than a GPU runs them. To bound memory, the end of each window therefore
        waits until the GPU has finished the window before it.
        """
        before: torch.cuda.Event | None = None
        with closing(ahead(windows)) as coming:
            for batches, ready in coming:
                if ready is None:
                    yield from batches
                    continue
                stream = torch.cuda.current_stream()
                stream.wait_event(ready)
                for field in batches[0]:  # all batches of a window are views of the same buffers
                    if isinstance(field, Tensor):
                        field.record_stream(stream)
                yield from batches
                if before is not None:
                    before.synchronize()
                before = stream.record_event()


def _order(size: int, key: tuple[int, int] | None, draw: int) -> np.ndarray:
    """The numbers below `size`, shuffled by `key` and `draw`, or in order if `key` is None."""
    numbers = np.arange(size, dtype=np.int32)
    if key is not None:
        np.random.default_rng([*key, draw]).shuffle(numbers)
    return numbers
