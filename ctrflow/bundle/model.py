"""The public interface of a bundle, which `ctrflow.load` returns."""

from pathlib import Path
from typing import Any

import numpy as np

from ctrflow.bundle.embeddings import embedding_table
from ctrflow.bundle.explaining import PERMUTATIONS, explain_rows
from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.ranking import best_outputs, check_top_k
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.frames import as_frame
from ctrflow.data.readers.frames import is_pandas


class Model:
    """A model that is ready to score raw rows. Threads may share it."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def __repr__(self) -> str:
        return f"<ctrflow model {self._bundle.manifest.name} in {self._bundle.folder}>"

    @property
    def folder(self) -> Path:
        """The folder of the model's bundle."""
        return self._bundle.folder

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

    def explain(
        self, rows: Any, *, output: str = SCORE, background: Any = None, permutations: int = PERMUTATIONS
    ) -> Any:
        """Returns each column's share of each row's score, as a frame whose rows add up to the scores.

        The shares are Shapley values, in units of probability. The frame has a column for each feature,
        including each live feature. Its column `baseline` is the score from which the shares start.
        It is a pandas frame with the same index if `rows` is one, and otherwise a Polars frame.

        Args:
            rows: Raw rows, as in `predict`.
            output: The name of the score to explain, as in `predict_all`.
            background: Up to 1,000 raw rows to compare with, such as a sample of the log. Each takes at
                least two permutations. The default is one row in which every value is missing.
            permutations: How many random permutations of the columns are averaged. More give steadier shares,
                and each costs as much as scoring the rows once for each column.
        """
        frame = as_frame(explain_rows(self._bundle, rows, output, background, permutations), is_pandas(rows))
        return frame.set_axis(rows.index) if is_pandas(rows) and len(frame) == len(rows) else frame

    def embeddings(self, column: str) -> Any:
        """Returns a Polars frame of a column's known ids, as text, each with its embedding in `vector`.

        The vectors are those that are served, so they are rounded if `serving.tables` is fp16 or int8.
        """
        return as_frame(embedding_table(self._bundle, column), as_pandas=False)
