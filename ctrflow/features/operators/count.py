"""Count encoding: how often an id occurs in the training rows."""

from typing import Literal

import numpy as np

from ctrflow.features.operators.scaling import SCALED_LIMIT
from ctrflow.features.operators.tally import Tally
from ctrflow.records import Record


class Count(Record):
    kind: Literal["count"] = "count"

    def fit(self, tally: Tally, unknown: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """Each id's value: the logarithm of its count, standardised. An unknown value counts as 0.

        No id falls below the rarest training row's, since a model has learnt nothing of what lies there.
        """
        rows = tally.rows.sum(axis=0)
        values = np.log1p(rows)
        values[unknown] = 0
        values = values.clip(min=values[rows > 0].min())
        values -= np.average(values, weights=rows)
        deviation = np.sqrt(np.average(values**2, weights=rows))
        scaled = values / (deviation if deviation > 1e-9 else 1)
        return scaled.clip(-SCALED_LIMIT, SCALED_LIMIT).astype(np.float32), None
