"""Encoding batches of checked rows, and writing a shard for each of their partitions."""

import uuid
from collections.abc import Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.splitting.assignment import Part
from ctrflow.data.tasks import label_matrix
from ctrflow.data.values.columns import Column
from ctrflow.features.batches import Loaded, PartitionBatch
from ctrflow.features.devices.base import Array, Device, Values
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.fitting.fit import SCRATCH
from ctrflow.features.operators.tally import folds_of
from ctrflow.features.shards.files import PackedIds, shard_path, write_packed
from ctrflow.features.shards.masking import UnknownMasker, with_nulls
from ctrflow.features.shards.novelty import Clock
from ctrflow.features.shards.packing import pack
from ctrflow.features.shards.statistics import looked_up_statistics, write_statistics
from ctrflow.features.state import STATE, FittedFeatures, statistic_path
from ctrflow.stages import start_flushing
from ctrflow.threads import for_each


def prepare_part(features: FittedFeatures, stage: Path, part: Part) -> None:
    """Makes a part's folder in the features stage's folder, with the statistics that its shards leave out."""
    (stage / part).mkdir()
    if numbers := looked_up_statistics(features):
        write_statistics(features, {n: _statistic(stage, part, n) for n in numbers}, stage / part)


class _Unwritten(NamedTuple):
    """One partition, once the device has done its part."""

    number: int
    table: pa.Table
    packed: PackedIds
    statistics: list[np.ndarray]  # those that the shard stores
    folds: np.ndarray


class ShardWriter:
    """Writes the shards of one part, in the three steps of `Batches.map`. Threads may share it.

    The device gives the ids, masks them and packs them. The host scales the numbers, which need no lookup and
    go straight to the disk. Training rows get a few masked cells, and their click rates from the other folds.
    Held-out rows get the constants that served rows get.
    """

    def __init__(
        self,
        encoder: Encoder,
        stage: Path,
        part: Part,
        labels: Sequence[Column],
        weight: Column | None,
        without_nulls: Sequence[Column],
        clock: Clock | None,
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
        self._masker = UnknownMasker(features, stage / SCRATCH, device, clock) if part == "train" else None
        self._keys = [*encoder.coded_keys, *([clock.key] if clock and self._masker else [])]
        self._looked_up, coded = looked_up_statistics(features), features.coded_numbers
        # For each stored statistic: its feature's index, its values, and their distance from fold to fold.
        self._stored = []
        for number in sorted(set(range(len(features.statistics))) - set(self._looked_up)):
            values, feature = (
                _statistic(stage, part, number),
                coded[features.statistics[number].feature],
            )
            self._stored.append(
                (feature, device.lookup(values.ravel()), values.shape[-1] * (values.ndim - 1))
            )

    def load(self, batch: PartitionBatch) -> Loaded:
        """The first step: reads a batch, masks a few cells as null, and puts its ids on the device."""
        starts = zip(batch.read(), batch.bounds, strict=False)
        tables = [with_nulls(table, self._without_nulls, start) for table, start in starts]
        if self._part != "train":
            tables = list(map(self._encoder.features.as_served, tables))
        return Loaded(batch, tables, self._encoder.device.load(tables, self._keys))

    def encode(self, loaded: Loaded) -> list[_Unwritten]:
        """The second step: finds, masks and packs the ids of each partition."""
        (batch, tables, columns), device = loaded, self._encoder.device
        coded, folds = self._encoder.coded(columns), folds_of(batch.bounds[0], batch.rows)
        if self._masker:
            self._masker.mask(coded, batch.bounds, columns)
        by_row = device.array(folds.astype(np.int64)) if self._stored else 0
        stored = [device.numpy(find(stride * by_row + coded[n].cells)) for n, find, stride in self._stored]
        sparse = coded[: len(self._encoder.features.sparse)]
        one_hot = [ids for ids, offsets in sparse if offsets is None]
        matrix = device.xp.stack(one_hot) if one_hot else device.full(0, 0).reshape(0, batch.rows)
        bounds, shards = [bound - batch.bounds[0] for bound in batch.bounds], []
        for number, (table, rows) in enumerate(zip(tables, starmap(slice, pairwise(bounds)), strict=True)):
            packed = _packed(matrix, sparse[len(one_hot) :], rows, device)
            shards.append(
                _Unwritten(batch.first + number, table, packed, [own[rows] for own in stored], folds[rows])
            )
        return shards

    def write(self, shards: Sequence[_Unwritten]) -> None:
        """The third step: scales the numbers, and writes the files."""
        for_each(self._write, shards, most=min(len(shards), 8))

    def _write(self, shard: _Unwritten) -> None:
        table, encoder = shard.table, self._encoder
        columns = [*encoder.scaled(table), *shard.statistics, *encoder.vectors(table)]
        arrays = {
            "dense": Inputs.stack(len(table), columns, [], []).dense,
            "labels": label_matrix(table, self._labels),
        }
        if self._weight:
            arrays["weights"] = table[self._weight.key].to_numpy()[:, None]
        if self._looked_up:
            arrays["folds"] = shard.folds
        # The shard is written under another name and then renamed. A worker may die here, or go on writing
        # after Dask has given its task to another worker.
        draft = self._stage / SCRATCH / uuid.uuid4().hex
        write_packed(arrays, shard.packed, len(self._looked_up), draft)
        start_flushing(draft)
        draft.replace(shard_path(self._stage, self._part, shard.number))


def _packed(matrix: Array, bags: Sequence[Values], rows: slice, device: Device) -> PackedIds:
    """Packs some rows of a batch's [one-hot features, rows] `matrix` of ids, and of its bags."""
    size = rows.stop - rows.start
    spans = [(ids, offsets[rows.start : rows.stop + 1]) for ids, offsets in bags if offsets is not None]
    lengths = [device.cast(offsets[1:] - offsets[:-1], "int32") for _, offsets in spans]
    indices = [ids[int(offsets[0]) : int(offsets[-1])] for ids, offsets in spans]
    return {
        "ids": ([len(matrix), size], pack([matrix[:, rows].reshape(-1)], device)),
        "lengths": ([len(bags), size], pack(lengths, device)),
        "indices": ([sum(map(len, indices))], pack(indices, device)),
    }


def _statistic(stage: Path, part: Part, number: int) -> np.ndarray:
    """Returns a statistic's values for a part's rows: [ids], or [folds, ids] if they are out of fold."""
    by_fold = statistic_path(stage / SCRATCH, number)
    path = by_fold if part == "train" and by_fold.exists() else statistic_path(stage / STATE, number)
    return np.asarray(np.load(path, mmap_mode="r"))
