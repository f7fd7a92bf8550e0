"""Batches: the runs of partitions that a device works on at once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.partitions import partition_sizes, read_narrowed
from ctrflow.features.devices.base import Device, Values
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.executors import Executor
from ctrflow.progress import progress
from ctrflow.threads import in_threads


class PartitionBatch(NamedTuple):
    """Consecutive partitions of one part of a split."""

    paths: Sequence[Path]
    first: int  # the number of the first partition
    bounds: list[int]  # the position in the part of each partition's first row, and then of the batch's end

    @property
    def rows(self) -> int:
        """How many rows the partitions have."""
        return self.bounds[-1] - self.bounds[0]

    def read(self) -> list[pa.Table]:
        """Returns each partition's checked rows, narrowed as they are stored."""
        return [read_narrowed(path) for path in self.paths]


class Loaded(NamedTuple):
    """A batch with its partitions' tables, and with some of their columns on a device."""

    batch: PartitionBatch
    tables: Sequence[pa.Table]
    columns: Mapping[str, Values]


@dataclass(frozen=True)
class Batches:
    """All partitions of one part, cut into batches for a device."""

    paths: Sequence[Path]
    batches: Sequence[PartitionBatch]
    device: Device
    executor: Executor

    @classmethod
    def of(cls, paths: Sequence[Path], device: Device = CPU, executor: Executor | None = None) -> "Batches":
        """Cuts the partitions at `paths` into batches."""
        bounds, batches, first = np.append(0, partition_sizes(paths).cumsum()).tolist(), [], 0
        for some in device.batches(paths):
            batches.append(PartitionBatch(some, first, bounds[first : first + len(some) + 1]))
            first += len(some)
        return cls(paths, batches, device, executor or Executor())

    @property
    def rows(self) -> int:
        """How many rows the part has."""
        return self.batches[-1].bounds[-1]

    def map(self, title: str, *steps: Callable[[Any], Any]) -> Iterator[Any]:
        """Takes each batch through the steps, yields the results in order, and reports progress as `title`.

        The second step uses the device. The first reads and loads the batch, and a third may write a result.
        On a GPU, threads run those two for other batches, while this thread alone gives the GPU its work.
        """
        if self.device is CPU:
            results = self.executor.map(partial(_in_turn, steps), self.batches)
        else:
            results = map(steps[1], in_threads(steps[0], self.batches, most=2))
            results = in_threads(steps[2], results, most=2) if steps[2:] else results
        with progress(f"features: {title}", self.rows) as advance:
            for batch, result in zip(self.batches, results, strict=True):
                yield result
                advance(batch.rows)

    def loading(self, keys: Collection[str]) -> Callable[[PartitionBatch], Loaded]:
        """Returns a first step for `map`, which puts these columns on the device."""
        return partial(_load, self.device, keys)


def _load(device: Device, keys: Collection[str], batch: PartitionBatch) -> Loaded:
    tables = batch.read()
    return Loaded(batch, tables, device.load(tables, keys))


def _in_turn(steps: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value
