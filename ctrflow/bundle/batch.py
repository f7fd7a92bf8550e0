"""Encoded requests, joined for one run of a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.features.encoder.inputs import Bags, Inputs


class RequestBatch(NamedTuple):
    """The input of a back end: the encoded rows of one or more requests.

    Unlike in `Inputs`, neighbouring rows may share a bag, as the candidates of a ranking share the user's
    history. A shared bag is pooled only once.
    """

    dense: np.ndarray  # [rows, FittedFeatures.dense_width] float32
    ids: np.ndarray  # [rows, one-hot features] int32
    bags: tuple[Bags, ...]  # for each bag feature, its distinct bags in the order of the rows
    bag_of_row: np.ndarray  # [bag features, rows] int64: the index of each row's bag

    @classmethod
    def of(cls, pieces: Sequence[Inputs]) -> "RequestBatch":
        """Joins encoded requests.

        For each bag feature, a request has a bag in each row, or one for all rows.
        """
        joined = pieces[0] if len(pieces) == 1 else Inputs.join(pieces)
        bag_of_row = np.empty((len(joined.bags), len(joined)), np.int64)
        for feature, (bags, numbers) in enumerate(zip(joined.bags, bag_of_row, strict=True)):
            rows_of_bag = np.ones(len(bags.offsets) - 1, np.int64)
            if len(rows_of_bag) < len(joined):
                counts = [len(piece.bags[feature].offsets) - 1 for piece in pieces]
                rows_of_bag = np.repeat(
                    [len(p) // max(n, 1) for p, n in zip(pieces, counts, strict=True)], counts
                )
            numbers[:] = np.arange(len(rows_of_bag)).repeat(rows_of_bag)
        dense, ids = np.ascontiguousarray(joined.dense), np.ascontiguousarray(joined.ids)
        return cls(dense, ids, joined.bags, bag_of_row)

    def part(self, start: int, stop: int) -> "RequestBatch":
        """Returns the rows from `start` to `stop`, with only their bags. The range must not be empty."""
        numbers, bags = self.bag_of_row[:, start:stop], []
        for (indices, offsets), (first, last) in zip(self.bags, numbers[:, [0, -1]], strict=True):
            kept = offsets[first : last + 2]
            bags.append(Bags(indices[kept[0] : kept[-1]], kept - kept[0]))
        return RequestBatch(
            self.dense[start:stop], self.ids[start:stop], tuple(bags), numbers - numbers[:, :1]
        )
