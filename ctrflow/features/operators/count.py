"""Count encoding: how often an id occurs in the training rows."""

from typing import Literal

import numpy as np

from ctrflow.features.operators.scaling import SCALED_LIMIT
from ctrflow.features.operators.tally import Tally
from ctrflow.records import Record


class Count(Record):
    """The statistic that gives each id the standardised logarithm of its count."""

    kind: Literal["count"] = "count"

    def fit(self, tally: Tally, unknown: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns [ids] float32 of each id's value, and None, since counts need no out-of-fold values.

        The ids in `unknown` count as never seen. No value is lower than the lowest among the training rows,
        since the model has learnt nothing about lower ones.
        """
        rows = tally.rows.sum(axis=0)
        values = np.log1p(rows)
        values[unknown] = 0
        values = values.clip(min=values[rows > 0].min())
        values -= np.average(values, weights=rows)
        deviation = np.sqrt(np.average(values**2, weights=rows))
        scaled = values / (deviation if deviation > 1e-9 else 1)
        return scaled.clip(-SCALED_LIMIT, SCALED_LIMIT).astype(np.float32), None
