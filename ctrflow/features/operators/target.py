"""Target encoding: an id's click rate. A training row's value never includes that row's own label."""

from typing import Literal

import numpy as np

from ctrflow.features.operators.scaling import SCALED_LIMIT
from ctrflow.features.operators.tally import Tally
from ctrflow.records import Record


class Target(Record):
    """The statistic that gives each id the log odds of its smoothed click rate, less the overall log odds."""

    kind: Literal["target"] = "target"
    smoothing: float  # each id gets this many extra rows, at the overall click rate

    def fit(self, tally: Tally, unknown: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns each id's value as float32, twice: [ids] from all training rows, and [folds, ids].

        The first is for held-out rows and for serving. The second is for the training rows of each fold, and
        is computed from the other folds alone.
        """
        rows, clicks = tally.rows.sum(axis=0), tally.clicks.sum(axis=0)
        others = (
            (rows - fold_rows, clicks - fold_clicks) for fold_rows, fold_clicks in zip(*tally, strict=True)
        )
        return self._lift(rows, clicks), np.stack([self._lift(*counts) for counts in others])

    def _lift(self, rows: np.ndarray, clicks: np.ndarray) -> np.ndarray:
        """Returns [ids] float32 values from each id's rows and clicks."""
        overall = (clicks.sum() + 0.5) / (rows.sum() + 1)
        odds = (clicks + self.smoothing * overall) / (rows - clicks + self.smoothing * (1 - overall))
        return np.asarray(
            np.log(odds * (1 - overall) / overall).clip(-SCALED_LIMIT, SCALED_LIMIT), np.float32
        )
