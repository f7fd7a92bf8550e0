"""Bucketing: a number's id is the bucket that its raw value falls in."""

from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np

from ctrflow.data.storage.histogram import Histogram
from ctrflow.features.devices.base import Array, Device
from ctrflow.features.devices.cpu import CPU
from ctrflow.features.operators.coder import FIRST, NULL, Coder, Coding
from ctrflow.records import with_defaults

# For `buckets: auto`. The quartiles are always edges, since a column may matter only together with another.
KEPT_QUANTILES, CANDIDATE_QUANTILES = 4, 256
# The log likelihood of the labels that a further edge must gain. An edge gains about 0.5 by chance alone.
EDGE_PRICE = 4.0


class Buckets(Coder):
    """A coder for a dense column, with edges that are given or fitted.

    A value that equals an edge is in the bucket above the edge. Values and edges are compared in float32, so
    that 0.99 is in the same bucket whether it was stored in single precision, in double precision or as text.
    """

    kind: Literal["buckets"] = "buckets"
    edges: tuple[float, ...] = ()
    quantiles: int | Literal["auto"] | None = None  # if the edges are fitted: the most buckets to make
    # The id of a null. If training had no nulls, NULL's embedding would be untrained, so this is the median's
    # id.
    null: int = NULL

    @property
    def rows(self) -> int:
        return FIRST + len(self.edges) + 1

    def design(self) -> Self:
        return with_defaults(self, "edges", "null") if self.quantiles else self

    def load(self, stem: Path, device: Device = CPU) -> Coding:
        edges = np.array(self.edges, np.float32)
        on_device = device.array(edges)

        def many(values: Array) -> Array:
            return FIRST + device.xp.searchsorted(on_device, device.cast(values, "float32"), side="right")

        return Coding(many, self.null, (edges,))

    def fitted(self, histogram: Histogram, rows: int) -> "Buckets":
        """Returns the coder with edges that are fitted to the training rows.

        `rows` is the number of all training rows. The histogram counts the non-clicks and the clicks among
        the rows that have a value.
        """
        assert self.quantiles
        counts = histogram.counts
        cells = _by_click_rate(counts) if self.quantiles == "auto" else _by_quantile(counts, self.quantiles)
        median = FIRST + int((histogram.before[cells] <= rows // 2).sum())
        null = median if counts.sum() == rows else NULL
        return self.model_copy(update={"edges": tuple(histogram.starts[cells].tolist()), "null": null})


def _by_quantile(counts: np.ndarray, buckets: int) -> np.ndarray:
    """Returns the histogram cells at which a new bucket starts. `counts` is [cells, 2].

    Each edge is the cell boundary nearest to a quantile, so tied values never leave a bucket empty.
    """
    if len(counts) <= buckets:
        return np.arange(1, len(counts))
    sizes = _capped(counts.sum(axis=1), buckets)
    before, ranks = np.cumsum(sizes[:-1]), sizes.sum() * np.arange(1, buckets) / buckets
    return np.unique(np.searchsorted((before[1:] + before[:-1]) / 2, ranks)) + 1


def _capped(counts: np.ndarray, buckets: int) -> np.ndarray:
    """Returns the cells' counts, each limited to one bucket's share.

    A column that is mostly 0 thus spends one bucket on 0, and keeps the other buckets for the other values.
    """
    largest = np.sort(counts)[::-1][:buckets]
    # Entry n is the share of each remaining bucket, once the n largest cells have a bucket each.
    shares = (counts.sum() - np.cumsum(largest) + largest) / np.arange(buckets, 0, -1)
    return np.minimum(counts, shares[np.argmax(largest <= shares)])


def _by_click_rate(counts: np.ndarray) -> np.ndarray:
    """Returns the cells that start a bucket: the quartiles, and finer ones where the click rate changes."""
    kept = _by_quantile(counts, KEPT_QUANTILES)
    candidates = np.union1d(kept, _by_quantile(counts, CANDIDATE_QUANTILES))
    if not len(candidates):
        return candidates
    starts = np.append(0, candidates)
    bins = np.add.reduceat(counts, starts)
    bounds = [0, *np.searchsorted(starts, kept), len(starts)]
    chosen = [low + start for low, high in pairwise(bounds) for start in _best_runs(bins[low:high])]
    return starts[chosen[1:]]


def _best_runs(bins: np.ndarray) -> list[int]:
    """Merges neighbouring bins into runs, and returns the first bin of each run. `bins` is [bins, 2] counts.

    Dynamic programming finds the runs with the highest log likelihood of the labels, less EDGE_PRICE for
    each.
    """
    before = np.cumsum(bins, axis=0) - bins
    scores, splits = [0.0], [list[int]()]  # entry n is the best for the first n bins
    for last in range(len(bins)):
        runs = before[last] + bins[last] - before[: last + 1]
        likelihoods = (runs * np.log(np.maximum(runs, 1) / runs.sum(axis=1, keepdims=True))).sum(axis=1)
        totals = likelihoods + scores
        start = int(np.argmax(totals))
        scores.append(totals[start] - EDGE_PRICE)
        splits.append([*splits[start], start])
    return splits[-1]
