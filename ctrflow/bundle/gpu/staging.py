"""Packing a batch into one array of 32-bit words, so that it reaches a GPU in a single copy."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.format.manifest import Manifest
from ctrflow.features.state import FittedFeatures


class StagedSequence(NamedTuple):
    """An unpooled sequence, by the indices of its ids and its details in `RequestBatch.bags`."""

    bag: int
    details: int  # the same as `bag` if it has none
    last: int  # the most items that a row has


class StagingPlan:
    """The layout of a model's batches in the staging array, and the order of its lookups in the kernels.

    The kernels get the one-hot lookups first, since their ids have fixed positions, and then the bags'
    lookups. In that order, `tables` has each lookup's table. `one_hot` has the one-hot lookups' columns in
    `RequestBatch.ids`, and `bags` has the other lookups' indices in `RequestBatch.bags`.
    """

    def __init__(self, manifest: Manifest, features: FittedFeatures) -> None:
        self.dense_width, self.bag_features = features.dense_width, len(features.bag_features)
        self.ids_width = width = len(features.sparse) - self.bag_features
        lookups = manifest.lookups
        order = sorted(range(len(lookups)), key=lambda number: lookups[number][0] >= width)
        self.tables = [lookups[number][1] for number in order]
        self.one_hot = [feature for feature, _ in lookups if feature < width]
        self.bags = [feature - width for feature, _ in lookups if feature >= width]
        self.sequences = [
            StagedSequence(n - width, (features.details_of(n) or n) - width, features.sparse[n].last or 0)
            for n, _ in manifest.sequence_lookups
        ]
        dims = [manifest.tables[table].dim for _, table in lookups]
        first = dict(zip(order, accumulate((dims[number] for number in order), initial=0), strict=False))
        # For each column of the model's pooled input, `columns` has the column of the kernels' output, and
        # `sources` has the index of its bag feature plus 1, or 0 for a one-hot feature.
        self.columns = [first[number] + at for number, dim in enumerate(dims) for at in range(dim)]
        self.sources = [
            max(feature - width + 1, 0)
            for (feature, _), dim in zip(lookups, dims, strict=True)
            for _ in range(dim)
        ]

    @property
    def staged_bags(self) -> list[int]:
        """The bags whose ids are staged, in order: the pooled ones, and each sequence with its details."""
        return [*self.bags, *(bag for sequence in self.sequences for bag in sequence[:2])]

    def count_ids(self, batch: RequestBatch) -> int:
        """Returns how many bag ids the batch needs room for.

        A bag counts once for each table that it reads. An item of a sequence counts twice, for its details.
        """
        return sum(len(batch.bags[bag].indices) for bag in self.staged_bags)

    def parts(self, rows: int, ids: int) -> list[slice]:
        """Returns the five slices of a staging array for `rows` rows and `ids` bag ids.

        They hold the dense values, the one-hot ids, `bag_of_row`, the bags' offsets, and the bags' ids.
        """
        widths = (self.dense_width, self.ids_width, self.bag_features)
        sizes = [*(rows * width for width in widths), rows * len(self.staged_bags) + 1, ids]
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class Staging:
    """An int32 array, `words`, that holds a batch of up to `rows` rows and `capacity` bag ids.

    `parts` has the slices from `StagingPlan.parts`. The caller may supply `words`, for instance in pinned
    memory.
    """

    def __init__(self, plan: StagingPlan, rows: int, capacity: int, words: np.ndarray | None = None) -> None:
        self._plan, self.rows, self.capacity = plan, rows, capacity
        self.parts = plan.parts(rows, capacity)
        self.words = np.zeros(self.parts[-1].stop, np.int32) if words is None else words
        dense, ids, bag_of_row, self._offsets, self._bag_ids = (self.words[part] for part in self.parts)
        self._dense = dense.view(np.float32).reshape(rows, plan.dense_width)
        self._ids = ids.reshape(rows, plan.ids_width)
        self._bag_of_row = bag_of_row.reshape(plan.bag_features, rows)

    def fill(self, batch: RequestBatch) -> int:
        """Copies a batch into `words`, and returns how many words from the start are in use.

        Rows past the end of the batch keep the values of an earlier batch, which are still valid inputs.
        """
        rows, used = len(batch.dense), 0
        self._dense[:rows], self._ids[:rows] = batch.dense, batch.ids
        if self._plan.staged_bags:
            self._bag_of_row[:, :rows] = batch.bag_of_row
        for number, bag in enumerate(self._plan.staged_bags):
            indices, offsets = batch.bags[bag]
            target = self._offsets[number * self.rows : (number + 1) * self.rows + 1]
            target[: len(offsets)] = offsets + used
            target[len(offsets) :] = used + len(indices)  # the remaining bags are empty
            self._bag_ids[used : used + len(indices)] = indices
            used += len(indices)
        return int(self.parts[-1].start + used)
