"""The CPU back end: compiled pooling in front of ONNX Runtime."""

from pathlib import Path

import numpy as np

from ctrflow.bundle.batch import Batch
from ctrflow.bundle.graph import dense_part
from ctrflow.bundle.manifest import POOLED, Manifest, cache_file
from ctrflow.bundle.pooling import Pooling
from ctrflow.bundle.tables import read_tables
from ctrflow.cache import PartialSumCache
from ctrflow.features.state import FittedFeatures

# For each thread of one call to the graph, so that a layer's input and output fit a core's own cache.
CALL_VALUES, MIN_CALL_ROWS = 100_000, 64


class CpuBackend:
    device = "cpu"

    def __init__(self, folder: Path, manifest: Manifest, features: FittedFeatures, threads: int) -> None:
        self._pooling = Pooling(manifest, features, read_tables(folder, manifest))
        self._session = dense_part(folder, threads)
        caches = {n: PartialSumCache._load(folder / cache_file(n)) for n in manifest.cached_coders}
        coders = (features.sparse[feature].coder for feature in features.bag_features)
        self.caches = {number: caches[coder] for number, coder in enumerate(coders) if coder in caches}
        fitting = CALL_VALUES // (self._pooling.width + features.dense_width)
        self._call_rows = threads * max(fitting // MIN_CALL_ROWS, 1) * MIN_CALL_ROWS

    def score(self, batch: Batch) -> np.ndarray:
        rows, step = len(batch.dense), self._call_rows
        scores, vectors = np.empty(rows, np.float32), np.empty((min(rows, step), self._pooling.width), "f4")
        pooled = self._pooling.prepare(batch, self.caches)
        for start in range(0, rows, step):
            feed = {"dense": batch.dense[start : start + step], POOLED: pooled.fill(vectors, start)}
            wide = {name: values for name, values in feed.items() if values.size}
            scores[start : start + step] = self._session.run(["score"], wide)[0]
        return scores
