"""Encoded requests, joined for one run of a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.features.encoder.inputs import Bags, Inputs


class RequestBatch(NamedTuple):
    dense: np.ndarray  # [rows, dense features] float32
    ids: np.ndarray  # [rows, one-hot features] int32
    bags: tuple[Bags, ...]
    bag_of_row: np.ndarray  # [bag features, rows]. Neighbouring rows may share a bag, which is pooled once

    @classmethod
    def of(cls, pieces: Sequence[Inputs]) -> "RequestBatch":
        """A piece has a bag for each row, or one for all its rows."""
        joined = pieces[0] if len(pieces) == 1 else Inputs.join(pieces)
        bag_of_row = np.empty((len(joined.bags), len(joined)), np.int64)
        for feature, (bags, numbers) in enumerate(zip(joined.bags, bag_of_row, strict=True)):
            rows = np.ones(len(bags.offsets) - 1, np.int64)
            if len(rows) < len(joined):
                counts = [len(piece.bags[feature].offsets) - 1 for piece in pieces]
                rows = np.repeat([len(p) // max(n, 1) for p, n in zip(pieces, counts, strict=True)], counts)
            numbers[:] = np.arange(len(rows)).repeat(rows)
        dense, ids = np.ascontiguousarray(joined.dense), np.ascontiguousarray(joined.ids)
        return cls(dense, ids, joined.bags, bag_of_row)

    def part(self, start: int, stop: int) -> "RequestBatch":
        numbers, bags = self.bag_of_row[:, start:stop], []
        for (indices, offsets), (first, last) in zip(self.bags, numbers[:, [0, -1]], strict=True):
            kept = offsets[first : last + 2]
            bags.append(Bags(indices[kept[0] : kept[-1]], kept - kept[0]))
        return RequestBatch(
            self.dense[start:stop], self.ids[start:stop], tuple(bags), numbers - numbers[:, :1]
        )
