"""The public interface of a bundle, which `ctrflow.load` returns."""

from typing import Any

import numpy as np

from ctrflow.bundle.scoring import Bundle


class Model:
    """A model that is ready to score raw rows. Threads may share it."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def predict(self, rows: Any) -> np.ndarray:
        """Returns the probabilities of the main label as float32, one for each row, in order.

        `rows` is a list of records, a dict of columns, or a pandas, Polars or Arrow frame, of raw values. In
        a dict, a column of one value is shared by all rows, as a user is by the candidates of a ranking.
        """
        return np.ascontiguousarray(self._bundle.score_rows(rows)[:, 0])

    def predict_all(self, rows: Any) -> dict[str, np.ndarray]:
        """Returns every output by name: `score`, and with several labels also `score_LABEL` for each.

        `rows` and each output's array are as in `predict`.
        """
        return self._bundle.signature.by_name(self._bundle.score_rows(rows))
