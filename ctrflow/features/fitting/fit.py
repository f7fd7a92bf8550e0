"""Fitting features on the training partitions.

The engine finds the vocabularies and the moments of dense columns. Bucket edges, vector scalers and id
statistics are fitted here, in the same way for both engines.
"""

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
from ctrflow.features.fitting.growth import EarlierFeatures, grow, origins
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS, tally_path
from ctrflow.features.operators import Buckets
from ctrflow.features.operators.tally import FOLDS, Tally, folds_of
from ctrflow.features.operators.vectors import VectorFeature, VectorMoments
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature, coder_stem, statistic_path

SCRATCH = "scratch"  # a subfolder of the features stage, which is removed before the stage is finished


def fit(
    features: FittedFeatures,
    label: Column,
    partitions: Sequence[Path],
    engine: Engine,
    executor: Executor,
    stage: Path,
    earlier: EarlierFeatures | None = None,
) -> None:
    """Fits the features on the training `partitions`, and writes the result into the folder `stage`.

    The fitted state and the vocabulary statistics each go to their subfolder, and the training rows'
    out-of-fold statistics go to SCRATCH. `label` is the main label, which automatic buckets and target
    encoding learn from. With `earlier`, that model's features are continued, and not fitted anew.
    """
    folder, stats, scratch = stage / STATE, stage / VOCABULARY_STATS, stage / SCRATCH
    if earlier:
        features = grow(features, earlier, partitions, folder, stats)
    else:
        features = _with_summary(features, engine.summarise(features, partitions, executor, scratch), folder)
        features = _with_edges(features, label, partitions, executor)
        features = _with_vector_scalers(features, partitions, executor)
    tallies = _tally(features, label, partitions, executor, folder) if features.statistics else {}
    for number, statistic in enumerate(features.statistics):
        tally, coder = tallies[statistic.feature], statistic.feature.coder
        if earlier:  # the earlier rows' counts become one more fold, which has none of the new rows
            before, is_new = origins(stats, features, coder)
            past = np.load(tally_path(earlier.vocabulary_stats, number))[:, before] * ~is_new
            tally = Tally(*map(np.vstack, zip(tally, past, strict=True)))
        by_id, by_fold = statistic.operator.fit(tally, features.coders[coder].unknown)
        np.save(statistic_path(folder, number), by_id)
        np.save(tally_path(stats, number), np.sum(tally, axis=1))
        if by_fold is not None:
            np.save(statistic_path(scratch, number), by_fold)
    features.write(folder)


def _with_summary(features: FittedFeatures, summary: Summary, folder: Path) -> FittedFeatures:
    """Writes the vocabularies to `folder`, and returns the features with their sizes and dense scalers."""
    coders = list(features.coders)
    for number, ranked in summary.vocabularies:
        write_keyed_table(coder_stem(folder, number), pa.table({KEY: ranked[KEY], "count": ranked["count"]}))
        coders[number] = coders[number].model_copy(update={"size": len(ranked)})
    dense = tuple(
        feature.fitted(moments) for feature, moments in zip(features.dense, summary.moments, strict=True)
    )
    return features.model_copy(update={"dense": dense, "coders": tuple(coders)})


def _with_vector_scalers(
    features: FittedFeatures, partitions: Sequence[Path], executor: Executor
) -> FittedFeatures:
    """Returns the features with a fitted scaler for each vector column."""
    if not features.vectors:
        return features
    by_feature = zip(*executor.map(partial(_vector_moments, features.vectors), partitions), strict=True)
    return features.model_copy(
        update={"vectors": tuple(map(VectorFeature.fitted, features.vectors, by_feature))}
    )


def _vector_moments(features: Sequence[VectorFeature], path: Path) -> list[VectorMoments]:
    table = read_table(path)
    return [VectorMoments.of(whole(table[feature.column.key])) for feature in features]


def _with_edges(
    features: FittedFeatures, label: Column, partitions: Sequence[Path], executor: Executor
) -> FittedFeatures:
    """Returns the features with fitted edges for each Buckets coder whose edges were not given."""
    coders = list(features.coders)
    quantiled = {
        feature: coder
        for feature in features.sparse
        if isinstance(coder := coders[feature.coder], Buckets) and coder.quantiles
    }
    rows, histograms = 0, [Histogram(classes=2) for _ in quantiled]
    counting = partial(_histograms, list(quantiled), label)
    for size, more in executor.map(counting, partitions if quantiled else []):
        rows += size
        histograms = list(map(Histogram.merge, histograms, more))
    for (feature, buckets), histogram in zip(quantiled.items(), histograms, strict=True):
        coders[feature.coder] = buckets.fitted(histogram, rows)
    return features.model_copy(update={"coders": tuple(coders)})


def _histograms(features: Sequence[SparseFeature], label: Column, path: Path) -> tuple[int, list[Histogram]]:
    """Returns a partition's number of rows, and a histogram for each feature, which leaves out the nulls."""
    table = read_table(path)
    labels = table[label.key].to_numpy().astype(np.int8)
    columns = (table[feature.columns[0].key].to_numpy().astype(np.float32) for feature in features)
    return len(table), [Histogram(classes=2).add(values, labels) for values in columns]


def _tally(
    features: FittedFeatures, label: Column, partitions: Sequence[Path], executor: Executor, folder: Path
) -> dict[SparseFeature, Tally]:
    """Counts the rows and clicks of each id in each fold, for every feature that has a statistic."""
    tallies = {
        statistic.feature: Tally(
            *np.zeros((2, FOLDS, features.coders[statistic.feature.coder].rows), np.int64)
        )
        for statistic in features.statistics
    }
    start = 0
    for clicked, all_ids in executor.map(partial(_ids, features, list(tallies), label, folder), partitions):
        folds = folds_of(start, len(clicked))
        for tally, ids in zip(tallies.values(), all_ids, strict=True):
            np.add.at(tally.rows, (folds, ids), 1)
            np.add.at(tally.clicks, (folds[clicked], ids[clicked]), 1)
        start += len(clicked)
    return tallies


def _ids(
    features: FittedFeatures, tallied: Sequence[SparseFeature], label: Column, folder: Path, path: Path
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns one partition's clicks as [rows] bool, and [rows] ids for each of the `tallied` features."""
    table = read_table(path)
    codings = (features.coders[feature.coder].load(coder_stem(folder, feature.coder)) for feature in tallied)
    ids = [
        code(feature.values(table).cells, coding) for feature, coding in zip(tallied, codings, strict=True)
    ]
    return table[label.key].to_numpy() == 1, ids
