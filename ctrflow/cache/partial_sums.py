"""`PartialSumCache`, the package's public class."""

import math
import operator
from typing import Any, Self

import numpy as np

from ctrflow.cache.annealing import Annealer
from ctrflow.cache.bags import MAX_ROWS, ItemSets, check_bags
from ctrflow.cache.clusters import Clusters, most_sums
from ctrflow.cache.fitting import fit_best_scheme
from ctrflow.cache.overlap import Overlap
from ctrflow.cache.sums import fill_sums


class PartialSumCache:
    """Stores sums of rows that occur together, so that pooling a bag reads fewer rows.

    >>> indices, offsets = np.array([0, 1, 1, 0, 2]), np.array([0, 2, 5])
    >>> cache = PartialSumCache.fit(indices, offsets, rows=3)
    >>> cache.extend(np.array([[1.0], [10.0], [100.0]])).ravel().tolist()
    [1.0, 10.0, 100.0, 11.0]
    >>> [array.tolist() for array in cache.rewrite(indices, offsets)]
    [[3, 3, 2], [0, 1, 3]]

    Each bag's sum is unchanged. For a mean, divide by the length that the bag had before it was rewritten.
    """

    def __init__(self, scheme: Clusters | Overlap) -> None:
        """Private; use `fit`."""
        self._scheme = scheme

    @classmethod
    def fit(
        cls, indices: np.ndarray, offsets: np.ndarray, rows: int, budget: float = 1.0, *, overlap: bool = True
    ) -> Self:
        """Choose at most `budget * rows` sums for a table of `rows` rows, from example bags.

        Bag `b` is `indices[offsets[b] : offsets[b + 1]]`. With `overlap`, sums may share items where that
        reads fewer rows. Such sums are slower to rewrite with.
        """
        if not 0 <= budget < math.inf:
            raise ValueError(f"The budget is a share of the table's rows, from 0 up, not {budget}.")
        if not 0 <= (rows := operator.index(rows)) <= MAX_ROWS:
            raise ValueError(f"A cache is for a table of up to {MAX_ROWS:,} rows, not {rows:,}.")
        sets, sums = ItemSets.of(*check_bags(indices, offsets, rows), rows), most_sums(budget, rows)
        return cls(fit_best_scheme(sets, rows, sums) if overlap else Annealer(sets).clusters(rows, sums))

    @property
    def extra_rows(self) -> int:
        """The number of sums, which `extend` appends to the table."""
        return self._scheme.sums

    def extend(self, weight: Any) -> np.ndarray:
        """Append the sums to a [rows, dim] array or tensor, giving [rows + extra_rows, dim].

        Call this again whenever the weights change. Types narrower than float32 become float32, so that no
        sum is quantised.
        """
        if hasattr(weight, "detach"):  # NumPy has no bfloat16
            weight = weight.detach().cpu().float() if weight.element_size() < 4 else weight.detach().cpu()
        weight, rows = np.asarray(weight), self._scheme.rows
        if weight.ndim != 2 or len(weight) != rows:
            raise ValueError(f"The cache is for a table of {rows} rows, not one of shape {weight.shape}.")
        table = np.empty((rows + self.extra_rows, weight.shape[1]), np.result_type(weight.dtype, np.float32))
        table[:rows] = weight
        fill_sums(self._scheme, table.__getitem__, table[rows:])
        return table

    def rewrite(
        self, indices: np.ndarray, offsets: np.ndarray, per_sample_weights: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rewrite bags to read the extended table. Returns their new int64 indices and offsets.

        Each bag has the same sum as before, and no more ids. Weighted bags come back as they are, since no
        stored sum has their weights.
        """
        indices, offsets = check_bags(indices, offsets, self._scheme.rows)
        if per_sample_weights is None:
            indices, offsets = self._scheme.rewrite(indices, offsets)
        elif len(per_sample_weights) != len(indices):
            raise ValueError(f"There are {len(per_sample_weights)} weights for {len(indices)} indices.")
        return indices.astype(np.int64), offsets.copy()
