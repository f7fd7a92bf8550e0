"""The sample stage: training shards with every click, and a share of the other rows."""

from pathlib import Path

import numpy as np

from ctrflow.errors import InputError
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.shards.files import Shard, count_rows, read_shard, shard_path, shard_paths, write_shard
from ctrflow.progress import progress
from ctrflow.stages import run_stage
from ctrflow.threads import in_threads


def sample_negatives(shards: Path, rate: float, seed: int) -> Path:
    """Return a folder of training shards that keep only a share `rate` of the rows whose main label is 0.

    Sampling is done once, so that no epoch reads rows only to drop them. Shards that become small are merged.

    The trainer corrects the main task's logits by a constant shift. No shift could correct another task, so
    in the other tasks a sampled row's weight is divided by `rate`, and it stands for the dropped rows.
    """

    def thin(item: tuple[int, Path]) -> tuple[Shard, int]:
        """The rows that one numbered shard keeps, and how many it had."""
        number, path = item
        inputs, labels, weights = read_shard(path)
        draws = np.random.default_rng([seed, number]).random(len(labels))
        kept = np.flatnonzero((labels[:, 0] == 1) | (draws < rate))
        if labels.shape[1] > 1:
            stands_for = np.ones(labels.shape, np.float32)
            stands_for[labels[:, 0] == 0, 1:] = 1 / rate
            weights = stands_for if weights is None else stands_for * weights
        return Shard(inputs.take(kept), labels[kept], None if weights is None else weights[kept]), len(labels)

    def build(folder: Path) -> None:
        (folder / "train").mkdir()
        paths = shard_paths(shards, "train")
        negatives = 0
        waiting: list[Shard] = []
        for number, (shard, size) in enumerate(in_threads(thin, enumerate(paths))):
            advance(size)
            waiting.append(shard)
            negatives += int((shard.labels[:, 0] == 0).sum())
            rows = sum(len(part.labels) for part in waiting)
            if rows and (2 * rows >= size or number == len(paths) - 1):
                write_shard(_joined(waiting), shard_path(folder, "train", number))
                waiting = []
        if not negatives:
            raise InputError(f"train.negative_rate is {rate:g}, which leaves nothing but clicks. Raise it.")

    with progress("sample", count_rows(shards, "train")) as advance:
        return run_stage("sample", [shards, rate, seed], build)


def _joined(shards: list[Shard]) -> Shard:
    inputs, labels, weights = zip(*shards, strict=True)
    return Shard(
        Inputs.join(inputs), np.concatenate(labels), None if weights[0] is None else np.concatenate(weights)
    )
