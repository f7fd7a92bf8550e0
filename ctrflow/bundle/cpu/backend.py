"""The CPU back end: compiled pooling in front of ONNX Runtime."""

from pathlib import Path

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.caches import open_for_cpu
from ctrflow.bundle.cpu.onnx_session import dense_part
from ctrflow.bundle.cpu.pooling import Pooling
from ctrflow.bundle.cpu.sequences import SequenceLookup
from ctrflow.bundle.format.manifest import POOLED, Manifest
from ctrflow.bundle.format.tables import read_tables
from ctrflow.config.schema import CacheMode
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures

# One call to the graph takes about this many input values for each thread, so that a layer's input and output
# fit a core's own cache. The rows of a call are a multiple of MIN_CALL_ROWS.
CALL_VALUES, MIN_CALL_ROWS = 100_000, 64


class CpuBackend:
    """The `Backend` for a CPU.

    `caches` has the partial-sum caches in use, by coder. The encoder must rewrite bags with exactly these.
    """

    device = "cpu"

    def __init__(
        self, folder: Path, manifest: Manifest, features: FittedFeatures, threads: int, cache: CacheMode
    ) -> None:
        stored = read_tables(folder, manifest)
        lookups, self.caches = open_for_cpu(folder, manifest, features, stored, cache)
        self.pooling = Pooling(lookups)
        self._sequences = [
            SequenceLookup(number, features, feature, stored[table])
            for number, (feature, table) in enumerate(manifest.sequence_lookups)
        ]
        self._session = dense_part(folder, threads, len(self._sequences))
        self._outputs = [output.name for output in manifest.signature.outputs]
        bags = (features.sparse[feature] for feature in features.bag_features)
        self.cached_bags = [n for n, bag in enumerate(bags) if bag.is_plain_bag and bag.coder in self.caches]
        width = self.pooling.width + features.dense_width + sum(one.width for one in self._sequences)
        fitting_rows = CALL_VALUES // width
        self._call_rows = threads * max(fitting_rows // MIN_CALL_ROWS, 1) * MIN_CALL_ROWS

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        """Implements `Backend.score`. Pooling and the dense part take turns on a few rows at a time."""
        if saved is not None:
            for bag in self.cached_bags:
                saved[bag] += np.count_nonzero(batch.bags[bag].indices == PADDING)
        rows, step = len(batch.dense), self._call_rows
        scores = np.empty((len(self._outputs), rows), np.float32)
        embeddings = np.empty((min(rows, step), self.pooling.width), np.float32)
        pooled = self.pooling.prepare(batch)
        sequences = [lookup.feeds(batch, step) for lookup in self._sequences]
        for start in range(0, rows, step):
            feed = {"dense": batch.dense[start : start + step], POOLED: pooled.fill(embeddings, start)}
            for feeds in sequences:
                feed |= next(feeds)
            nonempty = {name: values for name, values in feed.items() if values.size}
            for task, task_scores in enumerate(self._session.run(self._outputs, nonempty)):
                scores[task, start : start + step] = task_scores
        return scores.T
