"""What count and target encoding are learnt from: training rows and clicks by fold and id."""

from typing import NamedTuple

import numpy as np

from ctrflow.data.storage.hashing import mix

FOLDS = 5


class Tally(NamedTuple):
    rows: np.ndarray  # [folds, ids]
    clicks: np.ndarray


def folds_of(start: int, count: int) -> np.ndarray:
    """By a hash of each row's position in the train part, so no pattern in the log lines up with them."""
    positions = np.arange(start, start + count, dtype=np.uint64)
    return (mix(mix(positions, np.zeros_like(positions)), positions) % np.uint64(FOLDS)).astype(np.int8)
