"""The public interface of a bundle, which `ctrflow.load` returns."""

from typing import Any

import numpy as np

from ctrflow.bundle.ranking import best_outputs, check_top_k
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
        """Returns every output by name: `score`, with several labels `score_LABEL` for each, and any `blend`.

        `rows` and each output's array are as in `predict`.
        """
        return self._bundle.signature.by_name(self._bundle.score_rows(rows))

    def top_k(self, rows: Any, k: int) -> dict[str, np.ndarray]:
        """Returns the `k` best rows, best first: their `indices`, and every output as in `predict_all`.

        If `rows` are one row that lacks the key of a bundled side table, every key of that table is a
        candidate. The result then has the best ones' `keys`, as text, in place of `indices`.
        """
        bundle, k = self._bundle, check_top_k(k)
        if catalogue := bundle.catalogues.find(rows):
            rows = catalogue.best(bundle.signature, bundle.score_rows, k)
        keys = rows[catalogue.key] if catalogue else None
        return best_outputs(bundle.signature, bundle.score_rows(rows), k, keys)
