"""Shuffled batches from shards on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ctrflow.features.inputs import Inputs
from ctrflow.features.shards import Shard, read_shard

WINDOW_SHARDS = 8  # rows are mixed across this many shards, which bounds memory


def shuffled_batches(paths: Sequence[Path], batch_size: int, rng: np.random.Generator) -> Iterator[Shard]:
    """One epoch: every row once. Only the last batch can be short."""
    order = rng.permutation(len(paths))
    left_over: list[Shard] = []
    for start in range(0, len(paths), WINDOW_SHARDS):
        shards = [*left_over, *(read_shard(paths[n]) for n in order[start : start + WINDOW_SHARDS])]
        inputs, labels = Inputs.join([s.inputs for s in shards]), np.concatenate([s.labels for s in shards])
        left_over = []
        for rows in np.split(rng.permutation(len(labels)), range(batch_size, len(labels), batch_size)):
            batch = Shard(inputs.take(rows), labels[rows])
            if len(rows) == batch_size:
                yield batch
            else:
                left_over = [batch]
    yield from left_over
