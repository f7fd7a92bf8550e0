"""Target encoding: an id's click rate, in which no row's own label has a part."""

from typing import Literal

import numpy as np

from ctrflow.features.operators.scaling import SCALED_LIMIT
from ctrflow.features.operators.tally import Tally
from ctrflow.records import Record


class Target(Record):
    kind: Literal["target"] = "target"
    smoothing: float  # as many more rows, at the overall click rate

    def fit(self, tally: Tally, unknown: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """Each id's value from all training rows; and for the rows of each fold, from the other folds alone.

        A value is the log odds of the id's smoothed rate, less those of the overall rate.
        """
        rows, clicks = tally.rows.sum(axis=0), tally.clicks.sum(axis=0)
        others = ((rows - own, clicks - clicked) for own, clicked in zip(*tally, strict=True))
        return self._lift(rows, clicks), np.stack([self._lift(*counts) for counts in others])

    def _lift(self, rows: np.ndarray, clicks: np.ndarray) -> np.ndarray:
        overall = (clicks.sum() + 0.5) / (rows.sum() + 1)
        odds = (clicks + self.smoothing * overall) / (rows - clicks + self.smoothing * (1 - overall))
        return np.asarray(
            np.log(odds * (1 - overall) / overall).clip(-SCALED_LIMIT, SCALED_LIMIT), np.float32
        )
