"""The counts that count encoding and target encoding are learnt from, and the folds of the training rows."""

from typing import NamedTuple

import numpy as np

from ctrflow.data.storage.hashing import mix
from ctrflow.jit import jit

FOLDS = 5


class Tally(NamedTuple):
    """How many training rows, and how many clicks of the main label, each id has in each fold."""

    rows: np.ndarray  # [folds, ids] int64
    clicks: np.ndarray  # [folds, ids] int64


@jit(nogil=True)
def folds_of(start: int, count: int) -> np.ndarray:
    """Returns [count] int8: the folds of the training rows from position `start` on.

    A row's fold is a hash of its position, so no periodic pattern in the log lines up with the folds.
    """
    folds = np.empty(count, np.int8)
    for row in range(count):
        position = np.uint64(start + row)
        folds[row] = mix(mix(position, np.uint64(0)), position) % np.uint64(FOLDS)
    return folds
