"""Counting the training rows and the clicks of each id, once the vocabularies are known."""

from collections.abc import Mapping
from pathlib import Path

from ctrflow.data.values.columns import Column
from ctrflow.features.batches import Batches, Loaded
from ctrflow.features.devices.base import Array, Counter, Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import Coding
from ctrflow.features.operators.tally import FOLDS, Tally, folds_of
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem, column_keys
from ctrflow.threads import MAX_THREADS, for_each, in_threads


def tally_ids(
    features: FittedFeatures, label: Column, train: Batches, folder: Path
) -> dict[SparseFeature, Tally]:
    """Returns the tally of each feature that has a vocabulary or a statistic. `folder` has the vocabularies.

    Only a feature with a statistic is counted by fold and by label. Any other has one fold, and no clicks.
    """
    with_statistic = dict.fromkeys((statistic.feature for statistic in features.statistics), True)
    by_fold, device = dict.fromkeys(features.with_vocabulary, False) | with_statistic, train.device
    if not by_fold:
        return {}
    sizes = {feature: features.coders[feature.coder].rows for feature in by_fold}
    counters = [device.counter(size * (2 * FOLDS if by_fold[one] else 1)) for one, size in sizes.items()]
    loading = train.loading([label.key, *column_keys(by_fold)])
    for places in train.map("counts", loading, _Places(features, by_fold, label, folder, device)):
        threads = MAX_THREADS if device is CPU else 1
        for_each(lambda pair: pair[0].add(pair[1]), zip(counters, places, strict=True), threads)

    def result(item: tuple[SparseFeature, Counter]) -> Tally:
        feature, counts = item[0], item[1].result()
        if not by_fold[feature]:
            return Tally(counts[None], 0 * counts[None])
        rows, clicks = counts.reshape(2, FOLDS, -1)  # the first are the non-clicks so far
        rows += clicks
        return Tally(rows, clicks)

    return dict(zip(by_fold, in_threads(result, zip(by_fold, counters, strict=True)), strict=True))


class _Places:
    """Gives each cell of a batch its place in its feature's counter: by id, or by label, fold and id."""

    def __init__(
        self,
        features: FittedFeatures,
        by_fold: Mapping[SparseFeature, bool],
        label: Column,
        folder: Path,
        device: Device,
    ) -> None:
        self._features, self._by_fold, self._label = features, by_fold, label
        self._folder, self._device = folder, device
        self._codings = self._load()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Has a Dask worker open the vocabularies itself, so that they are not sent with each task."""
        return _Places, (self._features, self._by_fold, self._label, self._folder, self._device)

    def _load(self) -> dict[int, Coding]:
        coders = {feature.coder: self._features.coders[feature.coder] for feature in self._by_fold}
        return {n: coder.load(coder_stem(self._folder, n), self._device) for n, coder in coders.items()}

    def __call__(self, loaded: Loaded) -> list[Array]:
        (batch, _, columns), device = loaded, self._device
        labels = device.cast(columns[self._label.key].cells, "int64")
        cells = FOLDS * labels + device.array(folds_of(batch.bounds[0], batch.rows))
        places = []
        for feature, is_by_fold in self._by_fold.items():
            ids = self._codings[feature.coder].of_cells(feature.of_columns(columns, device).cells, device)
            places.append(cells * self._features.coders[feature.coder].rows + ids if is_by_fold else ids)
        return places
