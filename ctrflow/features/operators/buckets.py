"""Ids of a dense column by the bucket that each raw value falls in."""

from bisect import bisect_right
from pathlib import Path
from typing import Literal

import numpy as np

from ctrflow.data.histogram import Histogram
from ctrflow.features.operators.coder import FIRST, Coder, Coding


class Buckets(Coder):
    """A value equal to an edge is in the bucket above it. They are compared in float32, so that 0.99 is in
    one bucket whether it was stored in single precision, in double, or as text.
    """

    kind: Literal["buckets"] = "buckets"
    edges: tuple[float, ...] = ()
    quantiles: int | None = None  # if the edges are fitted: the most buckets to make

    @property
    def rows(self) -> int:
        return FIRST + len(self.edges) + 1

    def load(self, stem: Path) -> Coding:
        edges = np.array(self.edges, np.float32)
        listed = edges.tolist()
        return Coding(
            lambda values: FIRST + np.searchsorted(edges, values.to_numpy().astype(np.float32), "right"),
            lambda value: FIRST + bisect_right(listed, float(np.float32(value))),
        )

    def fitted(self, histogram: Histogram) -> "Buckets":
        """Each edge is the change of value nearest its quantile, so ties never leave a bucket empty."""
        assert self.quantiles
        edges = histogram.starts[1:]
        if len(edges) >= self.quantiles:
            sizes = _capped(histogram.counts.sum(axis=1), self.quantiles)
            before, ranks = np.cumsum(sizes[:-1]), sizes.sum() * np.arange(1, self.quantiles) / self.quantiles
            edges = np.unique(edges[np.searchsorted((before[1:] + before[:-1]) / 2, ranks)])
        return self.model_copy(update={"edges": tuple(edges.tolist())})


def _capped(counts: np.ndarray, buckets: int) -> np.ndarray:
    """No value counts for more than a bucket, so a column that is mostly 0 keeps the others for the rest."""
    largest = np.sort(counts)[::-1][:buckets]
    # A bucket's share, once the n largest have one each.
    shares = (counts.sum() - np.cumsum(largest) + largest) / np.arange(buckets, 0, -1)
    return np.minimum(counts, shares[np.argmax(largest <= shares)])
