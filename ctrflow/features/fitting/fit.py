"""Fitting features on the training partitions. The engine counts and sums; the operators do the rest."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.storage.keyed_table import KEY, write_keyed_table
from ctrflow.data.storage.partitions import read_table
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.encoder import code
from ctrflow.features.engines import Engine, Summary
from ctrflow.features.engines.executors import Executor
from ctrflow.features.fitting.growth import Earlier, grow, origins
from ctrflow.features.fitting.vocabulary_stats import CENSUS, tally_path
from ctrflow.features.operators import Buckets
from ctrflow.features.operators.tally import FOLDS, Tally, folds_of
from ctrflow.features.operators.vectors import VectorFeature, VectorMoments
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature, coder_stem, statistic_path

SCRATCH = "scratch"  # a subfolder of the stage, until it is finished


def fit(
    features: FittedFeatures,
    label: Column,
    partitions: Sequence[Path],
    engine: Engine,
    workers: Executor,
    stage: Path,
    earlier: Earlier | None = None,
) -> None:
    """Writes the state and its census, and as scratch the statistics for each fold of training rows."""
    folder, counted, scratch = stage / STATE, stage / CENSUS, stage / SCRATCH
    if earlier:
        features = grow(features, earlier, partitions, folder, counted)
    else:
        features = _with_summary(features, engine.summarise(features, partitions, workers, scratch), folder)
        features = _with_edges(features, label, partitions, workers)
        features = _with_vector_scalers(features, partitions, workers)
    tallies = _tally(features, label, partitions, workers, folder) if features.statistics else {}
    for number, statistic in enumerate(features.statistics):
        tally, coder = tallies[statistic.feature], statistic.feature.coder
        if earlier:  # as one more fold, which no row of today is in
            before, is_new = origins(counted, features, coder)
            past = np.load(tally_path(earlier.vocabulary_stats, number))[:, before] * ~is_new
            tally = Tally(*map(np.vstack, zip(tally, past, strict=True)))
        by_id, by_fold = statistic.operator.fit(tally, features.coders[coder].unknown)
        np.save(statistic_path(folder, number), by_id)
        np.save(tally_path(counted, number), np.sum(tally, axis=1))
        if by_fold is not None:
            np.save(statistic_path(scratch, number), by_fold)
    features.write(folder)


def _with_summary(features: FittedFeatures, summary: Summary, folder: Path) -> FittedFeatures:
    """Writes the vocabularies."""
    coders = list(features.coders)
    for number, ranked in summary.vocabularies:
        write_keyed_table(coder_stem(folder, number), pa.table({KEY: ranked[KEY], "count": ranked["count"]}))
        coders[number] = coders[number].model_copy(update={"size": len(ranked)})
    dense = tuple(
        feature.fitted(moments) for feature, moments in zip(features.dense, summary.moments, strict=True)
    )
    return features.model_copy(update={"dense": dense, "coders": tuple(coders)})


def _with_vector_scalers(
    features: FittedFeatures, partitions: Sequence[Path], workers: Executor
) -> FittedFeatures:
    if not features.vectors:
        return features
    by_feature = zip(*workers.map(partial(_vector_moments, features.vectors), partitions), strict=True)
    return features.model_copy(
        update={"vectors": tuple(map(VectorFeature.fitted, features.vectors, by_feature))}
    )


def _vector_moments(features: Sequence[VectorFeature], path: Path) -> list[VectorMoments]:
    table = read_table(path)
    return [VectorMoments.of(whole(table[feature.column.key])) for feature in features]


def _with_edges(
    features: FittedFeatures, label: Column, partitions: Sequence[Path], workers: Executor
) -> FittedFeatures:
    coders = list(features.coders)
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
    return features.model_copy(update={"coders": tuple(coders)})


def _histograms(features: Sequence[SparseFeature], label: Column, path: Path) -> tuple[int, list[Histogram]]:
    """With the number of rows, since a histogram leaves out the nulls."""
    table = read_table(path)
    labels = table[label.key].to_numpy().astype(np.int8)
    columns = (table[feature.columns[0].key].to_numpy().astype(np.float32) for feature in features)
    return len(table), [Histogram(classes=2).add(values, labels) for values in columns]


def _tally(
    features: FittedFeatures, label: Column, partitions: Sequence[Path], workers: Executor, folder: Path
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
