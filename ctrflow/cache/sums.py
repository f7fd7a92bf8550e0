"""Computing a cache's sums. They are added in threads and in float64, whatever the rows' type."""

from collections.abc import Callable

import numpy as np

from ctrflow.cache.clusters import Clusters
from ctrflow.cache.overlap import Overlap
from ctrflow.threads import for_each

_PIECE = 1 << 18  # values that are added at once


def fill_sums(
    scheme: Clusters | Overlap, rows_of: Callable[[np.ndarray], np.ndarray], out: np.ndarray
) -> None:
    """Write the scheme's sums to `out` [sums, dim]. `rows_of` maps [n] ids to their [n, dim] rows."""
    step = max(_PIECE // max(out.shape[1], 1), 1)
    pieces = (
        (numbers[start : start + step], terms[start : start + step])
        for numbers, terms in scheme.terms()
        for start in range(0, len(numbers), step)
    )

    def fill(piece: tuple[np.ndarray, np.ndarray]) -> None:
        numbers, terms = piece
        total = rows_of(terms[:, 0]).astype(np.float64)
        for ids in terms.T[1:]:
            total += rows_of(ids)
        out[numbers] = total

    for_each(fill, pieces)
