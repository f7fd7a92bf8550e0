"""Looking up unpooled sequences on a CPU, for the dense part of the graph."""

from collections.abc import Iterator

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import sequence_inputs
from ctrflow.bundle.format.tables import StoredTable
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures


class SequenceLookup:
    """Gives the graph's inputs for a model's nth unpooled sequence, which is the sparse feature `feature`.

    `width` is the most values that the sequence adds to a row.
    """

    def __init__(self, number: int, features: FittedFeatures, feature: int, table: StoredTable) -> None:
        self._names, self._table = sequence_inputs(number), table
        first_bag = features.bag_features[0]
        self._bag, self._details = feature - first_bag, (features.details_of(feature) or feature) - first_bag
        self.width = (features.sparse[feature].last or 0) * table.rows.shape[1]

    def feeds(self, batch: RequestBatch, step: int) -> Iterator[dict[str, np.ndarray]]:
        """Yields the inputs for each `step` rows of a batch. A history that rows share is looked up once."""
        (ids, offsets), details = batch.bags[self._bag], batch.bags[self._details].indices
        looked_up = None  # the span of ids that `items` holds
        for start in range(0, len(batch.dense), step):
            bags = batch.bag_of_row[self._bag, start : start + step]
            span = slice(offsets[bags[0]], offsets[bags[-1] + 1])
            if span != looked_up:  # the graph needs an item even where every row is empty, so one is added
                items, looked_up = self._table.values(np.append(ids[span], PADDING)), span
                codes = np.append(details[span], 0)
            lengths = offsets[bags + 1] - offsets[bags]
            numbers = codes, offsets[bags] - span.start, lengths, np.arange(max(lengths.max(), 1))
            yield dict(zip(self._names, [items, *(some.astype(np.int32) for some in numbers)], strict=True))
