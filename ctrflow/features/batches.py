"""Batches: the runs of partitions that a device works on at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.partitions import partition_sizes, read_narrowed
from ctrflow.features.devices.base import Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.executors import Executor
from ctrflow.progress import progress

R = TypeVar("R")


class PartitionBatch(NamedTuple):
    """Consecutive partitions of one part of a split."""

    paths: Sequence[Path]
    first: int  # the number of the first partition
    bounds: list[int]  # the position in the part of each partition's first row, and then of the batch's end

    @property
    def rows(self) -> int:
        """How many rows the partitions have."""
        return self.bounds[-1] - self.bounds[0]

    def read(self, keys: Collection[str] | None = None) -> list[pa.Table]:
        """Returns each partition's checked rows with these columns, narrowed as they are stored."""
        return [read_narrowed(path, keys) for path in self.paths]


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

    def map(self, title: str, function: Callable[[PartitionBatch], R]) -> Iterator[R]:
        """Yields the function's result for each batch, in order, and reports the progress under `title`."""
        results = self.executor.map(function, self.batches, self.device.threads)
        with progress(f"features: {title}", self.rows) as advance:
            for batch, result in zip(self.batches, results, strict=True):
                yield result
                advance(batch.rows)
