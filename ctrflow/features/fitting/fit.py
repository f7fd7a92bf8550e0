"""Fitting features on the training partitions.

The engine finds the vocabularies and the moments of dense columns. Bucket edges, vector scalers and id
statistics are fitted here, in the same way for every engine and device.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.storage.keyed_table import KEY, write_keyed_table
from ctrflow.data.values.columns import Column
from ctrflow.features.batches import Batches, Loaded
from ctrflow.features.devices.base import Device
from ctrflow.features.engines import Engine, Summary
from ctrflow.features.fitting.growth import EarlierFeatures, grow, origins
from ctrflow.features.fitting.tallying import tally_ids
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS, tally_path
from ctrflow.features.operators import Buckets
from ctrflow.features.operators.tally import Tally
from ctrflow.features.operators.vectors import VectorFeature, VectorMoments
from ctrflow.features.operators.vocabulary import LEAD, OTHERS, ranking_counts
from ctrflow.features.shards.novelty import Clock, first_steps_path
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature, coder_stem, statistic_path
from ctrflow.threads import for_each, in_threads

SCRATCH = "scratch"  # a subfolder of the features stage, which is removed before the stage is finished


def fit(
    features: FittedFeatures,
    labels: Sequence[Column],
    train: Batches,
    engine: Engine,
    stage: Path,
    earlier: EarlierFeatures | None = None,
    clock: Clock | None = None,
) -> dict[SparseFeature, np.ndarray]:
    """Fits the features on the training rows, and writes the result into the folder `stage`.

    The fitted state and the vocabulary statistics each go to their subfolder, and the training rows'
    out-of-fold statistics go to SCRATCH. Target encoding learns from each of the `labels`, and automatic
    buckets from the first. With `earlier`, that model's features are continued, and not fitted anew. With a
    `clock`, the step in which each id first occurs goes to SCRATCH too.

    Returns how many training cells have each id, for every feature with a vocabulary or a statistic.
    """
    folder, stats, scratch = stage / STATE, stage / VOCABULARY_STATS, stage / SCRATCH
    if earlier:
        features = grow(features, earlier, train.paths, folder, stats)
    else:
        features = _with_summary(features, engine.summarise(features, train, scratch), folder)
        features = _with_edges(features, labels[0], train)
        features = _with_vector_scalers(features, train)
    tallies, first_steps = tally_ids(features, labels, train, folder, clock)
    numbers = features.coded_numbers
    for feature, steps in first_steps.items():
        # The reserved ids, and those that the earlier model knew, have been there from the start.
        is_new = origins(stats, features, feature.coder)[1] if earlier else True
        is_new &= np.arange(len(steps)) >= features.coders[feature.coder].unknown.stop
        np.save(first_steps_path(scratch, numbers[feature]), steps * is_new)

    def fit_statistic(number: int) -> None:
        statistic = features.statistics[number]
        tally, coder = tallies[statistic.feature, statistic.task], statistic.feature.coder
        if earlier:  # the earlier rows' counts become one more fold, which has none of the new rows
            before, is_new = origins(stats, features, coder)
            past = np.load(tally_path(earlier.vocabulary_stats, number))[:, before] * ~is_new
            tally = Tally(*map(np.vstack, zip(tally, past, strict=True)))
        by_id, by_fold = statistic.operator.fit(tally, features.coders[coder].unknown)
        np.save(statistic_path(folder, number), by_id)
        np.save(tally_path(stats, number), [counts.sum(axis=0) for counts in tally])
        if by_fold is not None:
            np.save(statistic_path(scratch, number), by_fold)

    # The largest come first, so that no thread starts on one when the others are done.
    sizes = [features.coders[statistic.feature.coder].rows for statistic in features.statistics]
    for_each(fit_statistic, np.argsort(sizes)[::-1].tolist())
    features.write(folder)
    return {feature: tally.rows.sum(axis=0) for (feature, task), tally in tallies.items() if not task}


def _with_summary(features: FittedFeatures, summary: Summary, folder: Path) -> FittedFeatures:
    """Writes the vocabularies to `folder`, and returns the features with their sizes and dense scalers."""
    coders = list(features.coders)

    def write(item: tuple[int, pa.Table]) -> None:
        number, ranked = item
        counts = ranking_counts(ranked[LEAD].to_numpy(), ranked[OTHERS].to_numpy())
        write_keyed_table(coder_stem(folder, number), pa.table({KEY: ranked[KEY], "count": counts}))
        coders[number] = coders[number].model_copy(update={"size": len(ranked)})

    for_each(write, summary.vocabularies)
    dense = tuple(
        feature.fitted(moments) for feature, moments in zip(features.dense, summary.moments, strict=True)
    )
    return features.model_copy(update={"dense": dense, "coders": tuple(coders)})


def _with_vector_scalers(features: FittedFeatures, train: Batches) -> FittedFeatures:
    """Returns the features with a fitted scaler for each vector column."""
    if not features.vectors:
        return features
    by_batch = train.map("vectors", train.loading([]), partial(_vector_moments, features.vectors))
    by_feature = zip(*(moments for by_partition in by_batch for moments in by_partition), strict=True)
    return features.model_copy(
        update={"vectors": tuple(map(VectorFeature.fitted, features.vectors, by_feature))}
    )


def _vector_moments(features: Sequence[VectorFeature], loaded: Loaded) -> list[list[VectorMoments]]:
    def of_partition(table: pa.Table) -> list[VectorMoments]:
        return [VectorMoments.of(whole(table[feature.column.key])) for feature in features]

    return list(in_threads(of_partition, loaded.tables))


def _with_edges(features: FittedFeatures, label: Column, train: Batches) -> FittedFeatures:
    """Returns the features with fitted edges for each Buckets coder whose edges were not given."""
    coders = list(features.coders)
    quantiled = {
        feature: coder
        for feature in features.sparse
        if isinstance(coder := coders[feature.coder], Buckets) and coder.quantiles
    }
    if not quantiled:
        return features
    histograms, keys = [Histogram(classes=2) for _ in quantiled], [one.columns[0].key for one in quantiled]
    for counted in train.map(
        "buckets", train.loading([label.key, *keys]), partial(_count_numbers, keys, label, train.device)
    ):
        for_each(lambda pair: pair[0].add(*pair[1]), zip(histograms, counted, strict=True))
    for (feature, buckets), histogram in zip(quantiled.items(), histograms, strict=True):
        coders[feature.coder] = buckets.fitted(histogram, train.rows)
    return features.model_copy(update={"coders": tuple(coders)})


def _count_numbers(
    keys: Sequence[str], label: Column, device: Device, loaded: Loaded
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
    """Returns `Device.count_numbers` of each of these columns of a batch."""
    columns = loaded.columns
    labels = device.cast(columns[label.key].cells, "int8")
    return [device.count_numbers(columns[key].cells, labels) for key in keys]
