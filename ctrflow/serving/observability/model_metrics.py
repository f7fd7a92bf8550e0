"""The metrics of each served version: nulls, unknown ids, table reads that the cache saves, and scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ctrflow.bundle.batch import RequestBatch
from ctrflow.features.encoder.unpacking import Unpacked
from ctrflow.features.state import FittedFeatures
from ctrflow.jit import jit
from ctrflow.serving.observability.counters import Counters, SharedHistogram

SCORES = SharedHistogram([0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, *(n / 10 for n in range(1, 10))])
_SCORE_BOUNDS = np.array(SCORES.bounds)
# The label and the help text of each metric.
_COUNTS = {
    "values": ("column", "Values received. One that all rows share counts once"),
    "nulls": ("column", "Values that were null, and bags that were empty"),
    "ids": ("feature", "Ids looked up in a vocabulary"),
    "unknown_ids": ("feature", "Ids that the vocabulary lacks"),
    "bag_ids": ("bag", "Ids in bags, each a table row to read. A bag that all rows share counts once"),
    "cache_rows_saved": ("bag", "Reads of table rows that partial sums have saved"),
    "cache_workers": ("bag", "Workers that have this feature's cache on"),
}


class ModelMetrics:
    """One worker's share of the metrics of one version.

    The counter files are also named by the bundle's `digest`, since a model that is deleted and made again
    reuses version numbers.
    """

    def __init__(self, features: FittedFeatures, folder: Path, version: str, digest: str, slot: int) -> None:
        self._version, unknown = version, [features.coders[f.coder].unknown for f in features.sparse]
        self._unknown = np.array([(some.start or 0, some.stop) for some in unknown], np.int64).reshape(-1, 2)
        # Each label's values, and their places in the arrays. A column that is read twice is reported once.
        self._places = {
            "column": {column.name: n for n, column in enumerate(features.columns)},
            "feature": {feature.name: n for n, feature in enumerate(features.sparse) if unknown[n].stop},
            "bag": {features.sparse[feature].name: n for n, feature in enumerate(features.bag_features)},
        }
        widths = {
            "column": len(features.columns),
            "feature": len(features.sparse),
            "bag": len(features.bag_features),
        }
        sizes = {name: widths[label] for name, (label, _) in _COUNTS.items()}
        self._counters = Counters(
            folder, f"version-{version}-{digest}", slot, {**sizes, "scores": SCORES.size}
        )
        self._scratch = {name: np.zeros_like(numbers) for name, numbers in self._counters.own.items()}
        self._taken = self._score_totals()  # a worker that died in this slot may have left counts

    def set_caches(self, bags: Sequence[int]) -> None:
        """Record which bags have their cache on in this worker, by their positions among the bags."""
        workers = self._counters.own["cache_workers"]
        workers[:] = np.isin(np.arange(len(workers)), bags)

    def observe(
        self,
        values: Sequence[Unpacked],
        batch: RequestBatch,
        scores: np.ndarray,
        saved: np.ndarray,
        is_counted: bool,
    ) -> None:
        """Count one batch. `scores` is [rows], and `saved` is [bags]: the table reads that caches saved.

        Without `is_counted` the counts go to scratch arrays, so that a warm-up compiles the same code and a
        latency probe times it. The compiled loops keep the GIL, so threads lose no counts.
        """
        own, first = self._counters.own if is_counted else self._scratch, batch.ids.shape[1]
        for some in values:
            _count_values(some.counts, some.nulls, own["values"], own["nulls"])
        _count_ids(batch.ids, 0, self._unknown, own["ids"], own["unknown_ids"])
        for feature, bags in enumerate(batch.bags, first):
            _count_ids(bags.indices.reshape(-1, 1), feature, self._unknown, own["ids"], own["unknown_ids"])
            own["bag_ids"][feature - first] += len(bags.indices)
            own["cache_rows_saved"][feature - first] += saved[feature - first]
        _count_scores(scores, _SCORE_BOUNDS, own["scores"])

    def take_new_scores(self) -> tuple[int, float]:
        """Return the number and the sum of the scores that this worker has counted since the last call."""
        before, self._taken = self._taken, self._score_totals()
        return self._taken[0] - before[0], self._taken[1] - before[1]

    def _score_totals(self) -> tuple[int, float]:
        *buckets, score_sum = self._counters.own["scores"].tolist()  # one call, so no batch comes between
        return int(sum(buckets)), score_sum


def model_families(models: Sequence[ModelMetrics]) -> Iterator[Metric]:
    """Yield the metrics of these versions, summed over all workers."""
    totals = [(model, model._counters.totals()) for model in models]
    for name, (label, text) in _COUNTS.items():
        kind = GaugeMetricFamily if name == "cache_workers" else CounterMetricFamily
        counts = kind(f"ctrflow_{name}", text, labels=["version", label])
        for model, numbers in totals:
            for what, place in model._places[label].items():
                counts.add_metric([model._version, what], numbers[name][place])
        yield counts
    scores = HistogramMetricFamily("ctrflow_score", "Scores, one for each row", labels=["version"])
    for model, numbers in totals:
        scores.add_metric([model._version], *SCORES.read(numbers["scores"]))
    yield scores


@jit
def _count_values(
    counts: np.ndarray, nulls: np.ndarray, all_counts: np.ndarray, all_nulls: np.ndarray
) -> None:
    for column in range(len(counts)):
        all_counts[column] += counts[column]
        all_nulls[column] += nulls[column]


@jit
def _count_ids(
    ids: np.ndarray, first: int, unknown: np.ndarray, seen: np.ndarray, missed: np.ndarray
) -> None:
    """Count `ids` [rows, features], whose first column is the sparse feature `first`.

    `unknown` [sparse features, 2] holds the range of ids that each feature gives to unknown values.
    """
    for column in range(ids.shape[1]):
        low, high, count = unknown[first + column, 0], unknown[first + column, 1], 0
        for row in range(len(ids)):
            count += (low <= ids[row, column]) & (ids[row, column] < high)
        seen[first + column] += len(ids)
        missed[first + column] += count


@jit
def _count_scores(scores: np.ndarray, bounds: np.ndarray, numbers: np.ndarray) -> None:
    for score in scores:
        numbers[np.searchsorted(bounds, score)] += 1
        numbers[-1] += score
