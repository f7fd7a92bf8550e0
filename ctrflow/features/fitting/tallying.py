"""Counting each id's training rows and clicks, and finding its first row, once the vocabularies are known."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.data.tasks import NO_LABEL, label_matrix
from ctrflow.data.values.columns import Column
from ctrflow.features.batches import Batches, Loaded
from ctrflow.features.devices.base import Array, Counter, Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import Coding
from ctrflow.features.operators.tally import FOLDS, Tally, folds_of
from ctrflow.features.shards.novelty import STEPS, Clock
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem, column_keys
from ctrflow.threads import MAX_THREADS, for_each, in_threads

Counted = tuple[SparseFeature, int]  # a feature, and the number of the task whose clicks are counted


def tally_ids(
    features: FittedFeatures, labels: Sequence[Column], train: Batches, folder: Path, clock: Clock | None
) -> tuple[dict[Counted, Tally], dict[SparseFeature, np.ndarray]]:
    """Returns the tally of each feature that has a vocabulary or a statistic. `folder` has the vocabularies.

    Only a feature with a statistic is counted by fold and by label. Any other has one fold, and no clicks.
    With a `clock`, the second result has each id's first step, for every one-hot feature with a vocabulary.
    """
    # The classes are the non-clicks, the clicks, and for a label after the main one the rows that lack it.
    classes = {(feature, 0): 0 for feature in features.with_vocabulary}
    classes |= {(one.feature, one.task): 3 if one.task else 2 for one in features.statistics}
    if not classes:
        return {}, {}
    device, sizes = train.device, {feature: features.coders[feature.coder].rows for feature, _ in classes}
    counters = [device.counter(sizes[one] * (count * FOLDS or 1)) for (one, _), count in classes.items()]
    firsts = {
        one: device.full(sizes[one], STEPS) for one in features.with_vocabulary if clock and not one.is_bag
    }

    def add(item: tuple[Counted, Counter, _Cells]) -> None:
        (feature, task), counter, cells = item
        counter.add(cells.places)
        if feature in firsts and not task:
            device.lower(firsts[feature], cells.ids, cells.steps)

    loading = train.loading([labels[0].key, *column_keys(sizes), *([clock.key] if clock else [])])
    for found in train.map("counts", loading, _Places(features, classes, labels, folder, device, clock)):
        for_each(add, zip(classes, counters, found, strict=True), MAX_THREADS if device is CPU else 1)

    def result(item: tuple[int, Counter]) -> Tally:
        count, counts = item[0], item[1].result()
        if not count:
            return Tally(counts[None], 0 * counts[None])
        rows, clicks, *_ = counts.reshape(count, FOLDS, -1)  # the first are the non-clicks so far
        rows += clicks
        return Tally(rows, clicks)

    tallies = dict(
        zip(classes, in_threads(result, zip(classes.values(), counters, strict=True)), strict=True)
    )
    return tallies, {feature: device.numpy(steps) for feature, steps in firsts.items()}


class _Cells(NamedTuple):
    """One feature's cells in a batch."""

    places: Array  # in its counter
    ids: Array
    steps: Array  # of the rows, or None without a clock


class _Places:
    """Gives each cell of a batch its place in each of its counters: by id, or by class, fold and id."""

    def __init__(
        self,
        features: FittedFeatures,
        classes: Mapping[Counted, int],
        labels: Sequence[Column],
        folder: Path,
        device: Device,
        clock: Clock | None,
    ) -> None:
        self._features, self._classes, self._labels = features, classes, labels
        self._folder, self._device, self._clock = folder, device, clock
        self._codings = self._load()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Has a Dask worker open the vocabularies itself, so that they are not sent with each task."""
        return _Places, (self._features, self._classes, self._labels, self._folder, self._device, self._clock)

    def _load(self) -> dict[int, Coding]:
        coders = {feature.coder: self._features.coders[feature.coder] for feature, _ in self._classes}
        return {n: coder.load(coder_stem(self._folder, n), self._device) for n, coder in coders.items()}

    def __call__(self, loaded: Loaded) -> list[_Cells]:
        (batch, tables, columns), device = loaded, self._device
        by_task = [columns[self._labels[0].key].cells]
        for label in self._labels[1:]:
            labels = np.concatenate([label_matrix(table, [label])[:, 0] for table in tables])
            by_task.append(device.array(np.where(labels == NO_LABEL, 2, labels)))
        folds = device.array(folds_of(batch.bounds[0], batch.rows))
        cells = [FOLDS * device.cast(labels, "int64") + folds for labels in by_task]
        steps = self._clock.steps(columns[self._clock.key].cells, device) if self._clock else None
        ids = {
            feature: self._codings[feature.coder].of_cells(feature.of_columns(columns, device).cells, device)
            for feature, task in self._classes
            if not task
        }
        found = []
        for (feature, task), count in self._classes.items():
            first = cells[task] * self._features.coders[feature.coder].rows if count else 0
            found.append(_Cells(first + ids[feature], ids[feature], steps))
        return found
