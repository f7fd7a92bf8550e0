"""Bootstrap confidence bounds, from sums over a fixed number of blocks of rows.

Memory therefore does not grow with the rows. Callers put all rows of a user into one block, so that blocks
are independent even though one user's rows are not.
"""

from functools import cache

import numpy as np

from ctrflow.records import Record

BLOCKS, RESAMPLES = 1024, 2000


class Interval(Record):
    """An estimate with two one-sided bounds, each of which holds with the confidence that was asked for."""

    estimate: float
    low: float
    high: float


def resample_ratio(above: np.ndarray, below: np.ndarray, confidence: float) -> Interval:
    """Returns `above.sum() / below.sum()` with its bounds. Both arrays are [BLOCKS].

    The bounds come from the studentised bootstrap. Plain percentiles are too narrow on one side when a few
    clicks or a few heavy users carry most of the sum.
    """
    above, below = above / below.sum(), below / below.sum()
    estimate = above.sum()
    residual = above - estimate * below
    if not (error := np.sqrt(residual @ residual)):
        return Interval(estimate=estimate, low=estimate, high=estimate)
    terms = np.stack([below, residual, residual**2, residual * below, below**2], axis=1)
    drawn = _draws() @ terms
    total, residuals, squares, products, sizes = drawn[drawn[:, 0] > 0].T
    shift = residuals / total
    errors = np.sqrt(np.maximum(squares - 2 * shift * products + shift**2 * sizes, 0)) / total
    # A resample of equal blocks has no spread. The floor keeps its bound wide, but finite.
    low, high = np.quantile(shift / np.maximum(errors, error / 100), [1 - confidence, confidence])
    return Interval(
        estimate=estimate, low=estimate - max(high, 0) * error, high=estimate - min(low, 0) * error
    )


@cache
def _draws() -> np.ndarray:
    """Returns [RESAMPLES, BLOCKS]: how often each resample takes each block.

    The counts are seeded, so that a verdict repeats. They are independent Poisson counts, which stay valid
    however many blocks are empty.
    """
    return np.random.RandomState(0).poisson(1, (RESAMPLES, BLOCKS)).astype(np.float64)
