"""Fitting features on the training partitions. The engine counts and sums; the operators do the rest."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.histogram import Histogram
from ctrflow.data.index import KEY, write_index
from ctrflow.data.partitions import read_table
from ctrflow.features.encoder import code
from ctrflow.features.engines import Engine
from ctrflow.features.operators import Buckets
from ctrflow.features.operators.tally import FOLDS, Tally, folds_of
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem, statistic_path
from ctrflow.features.workers import Workers


def fit(
    features: FittedFeatures,
    label: Column,
    partitions: Sequence[Path],
    engine: Engine,
    workers: Workers,
    folder: Path,
    scratch: Path,
) -> None:
    """Write the state into `folder`, and into `scratch` the statistics for each fold of training rows."""
    summary = engine.summarise(features, partitions, workers, scratch)
    coders = list(features.coders)
    for number, ranked in summary.vocabularies:
        write_index(coder_stem(folder, number), pa.table({KEY: ranked[KEY], "count": ranked["count"]}))
        coders[number] = coders[number].model_copy(update={"size": len(ranked)})

    quantiled = {
        feature: coder
        for feature in features.sparse
        if isinstance(coder := coders[feature.coder], Buckets) and coder.quantiles
    }
    rows, histograms = 0, [Histogram(classes=2) for _ in quantiled]
    counting = partial(_histograms, list(quantiled), label)
    for size, more in workers.map(counting, partitions if quantiled else []):
        rows, histograms = rows + size, list(map(Histogram.merge, histograms, more))
    for (feature, buckets), histogram in zip(quantiled.items(), histograms, strict=True):
        coders[feature.coder] = buckets.fitted(histogram, rows)

    dense = tuple(
        feature.fitted(moments) for feature, moments in zip(features.dense, summary.moments, strict=True)
    )
    features = features.model_copy(update={"dense": dense, "coders": tuple(coders)})
    if features.statistics:
        tallies = _tally(features, label, partitions, workers, folder)
        for number, statistic in enumerate(features.statistics):
            unknown = features.coders[statistic.feature.coder].unknown
            by_id, by_fold = statistic.operator.fit(tallies[statistic.feature], unknown)
            np.save(statistic_path(folder, number), by_id)
            if by_fold is not None:
                np.save(statistic_path(scratch, number), by_fold)
    features.write(folder)


def _histograms(features: Sequence[SparseFeature], label: Column, path: Path) -> tuple[int, list[Histogram]]:
    """With the number of rows, since a histogram leaves out the nulls."""
    table = read_table(path)
    labels = table[label.key].to_numpy().astype(np.int8)
    columns = (table[feature.columns[0].key].to_numpy().astype(np.float32) for feature in features)
    return len(table), [Histogram(classes=2).add(values, labels) for values in columns]


def _tally(
    features: FittedFeatures, label: Column, partitions: Sequence[Path], workers: Workers, folder: Path
) -> dict[SparseFeature, Tally]:
    tallies = {
        statistic.feature: Tally(
            *np.zeros((2, FOLDS, features.coders[statistic.feature.coder].rows), np.int64)
        )
        for statistic in features.statistics
    }
    start = 0
    for clicked, all_ids in workers.map(partial(_ids, features, list(tallies), label, folder), partitions):
        folds = folds_of(start, len(clicked))
        for tally, ids in zip(tallies.values(), all_ids, strict=True):
            np.add.at(tally.rows, (folds, ids), 1)
            np.add.at(tally.clicks, (folds[clicked], ids[clicked]), 1)
        start += len(clicked)
    return tallies


def _ids(
    features: FittedFeatures, tallied: Sequence[SparseFeature], label: Column, folder: Path, path: Path
) -> tuple[np.ndarray, list[np.ndarray]]:
    table = read_table(path)
    codings = (features.coders[feature.coder].load(coder_stem(folder, feature.coder)) for feature in tallied)
    ids = [
        code(feature.values(table).cells, coding) for feature, coding in zip(tallied, codings, strict=True)
    ]
    return table[label.key].to_numpy() == 1, ids
