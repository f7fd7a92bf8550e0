"""Ids of a dense column by the bucket that each raw value falls in."""

from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np

from ctrflow.data.storage.histogram import Histogram
from ctrflow.features.operators.coder import FIRST, NULL, Coder, Coding
from ctrflow.records import with_defaults

# Under `auto`. The quartiles always stay, since a column may matter only together with another.
KEPT_QUANTILES, CANDIDATE_QUANTILES = 4, 256
EDGE_PRICE = 4.0  # in log likelihood of the labels. Chance alone earns an edge about 0.5


class Buckets(Coder):
    """A value equal to an edge is in the bucket above it. They are compared in float32, so that 0.99 is in
    one bucket whether it was stored in single precision, in double, or as text.
    """

    kind: Literal["buckets"] = "buckets"
    edges: tuple[float, ...] = ()
    quantiles: int | Literal["auto"] | None = None  # if the edges are fitted: the most buckets to make
    null: int = NULL  # if training had none, whose vector would be unlearnt: the median's id

    @property
    def rows(self) -> int:
        return FIRST + len(self.edges) + 1

    def design(self) -> Self:
        return with_defaults(self, "edges", "null") if self.quantiles else self

    def load(self, stem: Path) -> Coding:
        edges = np.array(self.edges, np.float32)
        return Coding(
            lambda values: FIRST + np.searchsorted(edges, values.to_numpy().astype(np.float32), "right"),
            self.null,
            (edges,),
        )

    def fitted(self, histogram: Histogram, rows: int) -> "Buckets":
        """The histogram counts the non-clicks and clicks among those of the `rows` that have a value."""
        assert self.quantiles
        counts = histogram.counts
        cells = _by_click_rate(counts) if self.quantiles == "auto" else _by_quantile(counts, self.quantiles)
        median = FIRST + int((histogram.before[cells] <= rows // 2).sum())
        null = median if counts.sum() == rows else NULL
        return self.model_copy(update={"edges": tuple(histogram.starts[cells].tolist()), "null": null})


def _by_quantile(counts: np.ndarray, buckets: int) -> np.ndarray:
    """The cells that start a bucket: the nearest to each quantile, so ties never leave a bucket empty."""
    if len(counts) <= buckets:
        return np.arange(1, len(counts))
    sizes = _capped(counts.sum(axis=1), buckets)
    before, ranks = np.cumsum(sizes[:-1]), sizes.sum() * np.arange(1, buckets) / buckets
    return np.unique(np.searchsorted((before[1:] + before[:-1]) / 2, ranks)) + 1


def _capped(counts: np.ndarray, buckets: int) -> np.ndarray:
    """No value counts for more than a bucket, so a column that is mostly 0 keeps the others for the rest."""
    largest = np.sort(counts)[::-1][:buckets]
    # A bucket's share, once the n largest have one each.
    shares = (counts.sum() - np.cumsum(largest) + largest) / np.arange(buckets, 0, -1)
    return np.minimum(counts, shares[np.argmax(largest <= shares)])


def _by_click_rate(counts: np.ndarray) -> np.ndarray:
    """The quartiles, and between them the fine quantiles at which the click rate changes."""
    kept = _by_quantile(counts, KEPT_QUANTILES)
    candidates = np.union1d(kept, _by_quantile(counts, CANDIDATE_QUANTILES))
    if not len(candidates):
        return candidates
    starts = np.append(0, candidates)
    bins, bounds = np.add.reduceat(counts, starts), [0, *np.searchsorted(starts, kept), len(starts)]
    chosen = [low + start for low, high in pairwise(bounds) for start in _best_runs(bins[low:high])]
    return starts[chosen[1:]]


def _best_runs(bins: np.ndarray) -> list[int]:
    """Where each run of bins starts, in the split whose likelihood less its edges' price is the highest."""
    before = np.cumsum(bins, axis=0) - bins
    scores, splits = [0.0], [list[int]()]  # the best for the first n bins
    for last in range(len(bins)):
        runs = before[last] + bins[last] - before[: last + 1]
        likelihoods = (runs * np.log(np.maximum(runs, 1) / runs.sum(axis=1, keepdims=True))).sum(axis=1)
        start = int(np.argmax(totals := likelihoods + scores))
        scores.append(totals[start] - EDGE_PRICE)
        splits.append([*splits[start], start])
    return splits[-1]
