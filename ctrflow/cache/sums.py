"""Computing a cache's sums. They are added in float64, whatever the rows' type."""

from collections.abc import Callable

import numpy as np

from ctrflow.cache.clusters import Clusters
from ctrflow.cache.overlap import Overlap

_PIECE = 1 << 18  # values that are added at once


def fill_sums(
    scheme: Clusters | Overlap, rows_of: Callable[[np.ndarray], np.ndarray], out: np.ndarray
) -> None:
    """Write the scheme's sums to `out` [sums, dim]. `rows_of` maps [n] ids to their [n, dim] rows."""
    step = max(_PIECE // max(out.shape[1], 1), 1)
    for numbers, terms in scheme.terms():
        for start in range(0, len(numbers), step):
            first, *others = terms[start : start + step].T
            total = rows_of(first).astype(np.float64)
            for ids in others:
                total += rows_of(ids)
            out[numbers[start : start + step]] = total
