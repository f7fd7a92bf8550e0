"""The CPU back end: compiled pooling in front of ONNX Runtime."""

from pathlib import Path

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.caches import open_for_cpu
from ctrflow.bundle.cpu.onnx_session import dense_part
from ctrflow.bundle.cpu.pooling import Pooling
from ctrflow.bundle.format.manifest import POOLED, Manifest
from ctrflow.config.schema import CacheMode
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures

# For each thread of one call to the graph, so that a layer's input and output fit a core's own cache.
CALL_VALUES, MIN_CALL_ROWS = 100_000, 64


class CpuBackend:
    device = "cpu"

    def __init__(
        self, folder: Path, manifest: Manifest, features: FittedFeatures, threads: int, cache: CacheMode
    ) -> None:
        """The encoder rewrites with its `caches`."""
        lookups, self.caches = open_for_cpu(folder, manifest, features, cache)
        self._pooling, self._session = Pooling(lookups), dense_part(folder, threads)
        self._outputs = [output.name for output in manifest.signature.outputs]
        coders = (features.sparse[feature].coder for feature in features.bag_features)
        self.cached_bags = [number for number, coder in enumerate(coders) if coder in self.caches]
        fitting = CALL_VALUES // (self._pooling.width + features.dense_width)
        self._call_rows = threads * max(fitting // MIN_CALL_ROWS, 1) * MIN_CALL_ROWS

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        if saved is not None:
            for bag in self.cached_bags:
                saved[bag] += np.count_nonzero(batch.bags[bag].indices == PADDING)
        rows, step = len(batch.dense), self._call_rows
        scores = np.empty((len(self._outputs), rows), np.float32)
        vectors = np.empty((min(rows, step), self._pooling.width), np.float32)
        pooled = self._pooling.prepare(batch)
        for start in range(0, rows, step):
            feed = {"dense": batch.dense[start : start + step], POOLED: pooled.fill(vectors, start)}
            wide = {name: values for name, values in feed.items() if values.size}
            for task, own in enumerate(self._session.run(self._outputs, wide)):
                scores[task, start : start + step] = own
        return scores.T
