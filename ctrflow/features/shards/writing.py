"""Encoding batches of checked rows, and writing a shard for each of their partitions."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctrflow.data.splitting.assignment import Part
from ctrflow.data.tasks import label_matrix
from ctrflow.data.values.columns import Column
from ctrflow.features.batches import PartitionBatch
from ctrflow.features.devices.base import Device, Values
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.fitting.fit import SCRATCH
from ctrflow.features.operators.tally import folds_of
from ctrflow.features.shards.files import shard_path, write_packed
from ctrflow.features.shards.masking import UnknownMasker, with_nulls
from ctrflow.features.shards.packing import Packed, pack
from ctrflow.features.shards.statistics import looked_up_statistics, write_statistics
from ctrflow.features.state import STATE, FittedFeatures, statistic_path
from ctrflow.stages import start_flushing
from ctrflow.threads import for_each


def prepare_part(features: FittedFeatures, stage: Path, part: Part) -> None:
    """Makes a part's folder in the features stage's folder, with the statistics that its shards leave out."""
    (stage / part).mkdir()
    if numbers := looked_up_statistics(features):
        write_statistics(features, {n: _statistic(stage, part, n) for n in numbers}, stage / part)


class ShardWriter:
    """Writes the shards of one part. Threads may share it.

    The device gives the ids, masks them and packs them. The host scales the numbers, which need no lookup and
    go straight to the disk. Training rows get a few masked cells, and their click rates from the other folds.
    """

    def __init__(
        self,
        encoder: Encoder,
        stage: Path,
        part: Part,
        labels: Sequence[Column],
        weight: Column | None,
        without_nulls: Sequence[Column],
    ) -> None:
        """`without_nulls` are the columns in which some training cells are masked as null."""
        self._encoder, self._stage, self._part, self._labels, self._weight = (
            encoder,
            stage,
            part,
            labels,
            weight,
        )
        features, device = encoder.features, encoder.device
        self._without_nulls = without_nulls if part == "train" else ()
        self._masker = UnknownMasker(features, stage / SCRATCH, device) if part == "train" else None
        self._looked_up, coded = looked_up_statistics(features), features.coded
        # For each stored statistic: its feature's index, its values, and their distance from fold to fold.
        self._stored = []
        for number in sorted(set(range(len(features.statistics))) - set(self._looked_up)):
            values, feature = (
                _statistic(stage, part, number),
                coded.index(features.statistics[number].feature),
            )
            self._stored.append(
                (feature, device.lookup(values.ravel()), values.shape[-1] * (values.ndim - 1))
            )

    def write(self, batch: PartitionBatch) -> None:
        """Encodes a batch, and writes the shard of each of its partitions."""
        encoder, device = self._encoder, self._encoder.device
        tables = [
            with_nulls(table, self._without_nulls, start)
            for table, start in zip(batch.read(), batch.bounds, strict=False)
        ]
        coded, folds = encoder.coded(tables), folds_of(batch.bounds[0], batch.rows)
        bounds = np.array(batch.bounds) - batch.bounds[0]
        if self._masker:
            self._masker.mask(coded, batch.bounds)
        by_row = device.array(folds.astype(np.int64)) if self._stored else None
        statistics = [
            device.numpy(find(stride * by_row + coded[n].cells)) for n, find, stride in self._stored
        ]
        sparse = coded[: len(encoder.features.sparse)]

        def write(item: tuple[int, dict[str, tuple[Sequence[int], Packed]]]) -> None:
            number, packed = item
            table, rows = tables[number], slice(bounds[number], bounds[number + 1])
            columns = [*encoder.scaled(table), *(own[rows] for own in statistics), *encoder.vectors(table)]
            arrays = {
                "dense": Inputs.stack(len(table), columns, [], []).dense,
                "labels": label_matrix(table, self._labels),
            }
            if self._weight:
                arrays["weights"] = table[self._weight.key].to_numpy()[:, None]
            if self._looked_up:
                arrays["folds"] = folds[rows]
            # The shard is written under another name and then renamed. A worker may die here, or go on
            # writing after Dask has given its task to another worker.
            draft = self._stage / SCRATCH / uuid.uuid4().hex
            write_packed(arrays, packed, len(self._looked_up), draft)
            start_flushing(draft)
            draft.replace(shard_path(self._stage, self._part, batch.first + number))

        ranges = zip(bounds.tolist(), bounds[1:].tolist(), strict=False)
        for_each(write, enumerate(_packed(sparse, start, stop, device) for start, stop in ranges))


def _packed(
    sparse: Sequence[Values], start: int, stop: int, device: Device
) -> dict[str, tuple[Sequence[int], Packed]]:
    """Returns the shape and the packed form of each array of ids, for the rows from `start` to `stop`."""
    bags = [(ids, offsets[start : stop + 1]) for ids, offsets in sparse if offsets is not None]
    pieces = {
        "ids": [ids[start:stop] for ids, offsets in sparse if offsets is None],
        "lengths": [device.cast(offsets[1:] - offsets[:-1], "int32") for _, offsets in bags],
        "indices": [ids[int(offsets[0]) : int(offsets[-1])] for ids, offsets in bags],
    }
    return {
        name: ([sum(map(len, own))] if name == "indices" else [len(own), stop - start], pack(own, device))
        for name, own in pieces.items()
    }


def _statistic(stage: Path, part: Part, number: int) -> np.ndarray:
    """Returns a statistic's values for a part's rows: [ids], or [folds, ids] if they are out of fold."""
    by_fold = statistic_path(stage / SCRATCH, number)
    path = by_fold if part == "train" and by_fold.exists() else statistic_path(stage / STATE, number)
    return np.asarray(np.load(path, mmap_mode="r"))
