"""The result of `ctrflow.fit`."""

import copy
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ctrflow.bundle.model import Model
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.frames import as_frame, column_names, is_frame
from ctrflow.data.values.columns import fold
from ctrflow.errors import quote
from ctrflow.evaluation.reports.evaluation import FullMetrics
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.experiments.display import html_plots, html_table
from ctrflow.experiments.recipe import Recipe
from ctrflow.experiments.saving import save_model
from ctrflow.experiments.split_rows import SplitRows
from ctrflow.stages import using_stages
from ctrflow.tasks.training_summary import TrainingSummary
from ctrflow.wording import titled

log = logging.getLogger(__name__)


class Experiment(Model):
    """A model that `fit` has trained, with its config, its rows and its metrics.

    It has all the methods of `Model`. Printing it gives a summary. Jupyter also shows its plots.
    """

    def __init__(self, recipe: Recipe, split: SplitRows, summary: TrainingSummary) -> None:
        super().__init__(Bundle(summary.bundle, is_verified=True))
        self._recipe, self._summary = recipe, summary
        self.split = split  # for `ctrflow.compare`

    @property
    def metrics(self) -> FullMetrics:
        """The main label's metrics on the test rows, such as `metrics.auc` and `metrics.logloss`."""
        return self._summary.metrics

    @property
    def summary(self) -> TrainingSummary:
        """All that `ctrflow fit` prints with `--json`, such as `rows`, `importance`, `slices` and `tasks`."""
        return self._summary

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the whole config, with the roles that were guessed. Edit it, and give it to `fit`."""
        return copy.deepcopy(self._recipe.fields)

    def predict(self, rows: Any) -> np.ndarray:
        """Scores rows as `Model.predict` does, and warns about a frame that lacks the time column.

        A model with live features scores such rows as of now, which is right only for new rows.
        """
        time = self._bundle.signature.time
        if (
            self._bundle.live
            and time
            and is_frame(rows)
            and fold(time.name) not in map(fold, column_names(rows))
        ):
            log.warning(
                "Warning: these rows have no %s, so they are scored as of now. If they come from the log, "
                "their live features then count their own labels.",
                quote(time.name),
            )
        return super().predict(rows)

    def test_rows(self, *, live: bool = False) -> Any:
        """Returns the test rows, in the order in which `compare` takes outside scores.

        The frame has the columns that the config uses, with ids as text and labels as 0 or 1.
        A column with `serve_as` has that value, so that another model knows no more than this one.
        It is a pandas frame if `data` was one, and otherwise a Polars frame.

        Args:
            live: Whether to add the live features, as each row had them at its own time.
        """
        rows = self.split.raw_table("test", live, self._bundle.features.constants)
        return as_frame(rows, self._recipe.is_from_pandas)

    def validation_rows(self, *, live: bool = False) -> Any:
        """Returns the rows on which training chose when to stop, in the form of `train_rows`."""
        return as_frame(self.split.raw_table("validation", live), self._recipe.is_from_pandas)

    def train_rows(self, *, live: bool = False) -> Any:
        """Returns the training rows in the form of `test_rows`, so that another library can train on them.

        A column with `serve_as` has its logged values here, as it had in training.
        """
        return as_frame(self.split.raw_table("train", live), self._recipe.is_from_pandas)

    def test_scores(self) -> np.ndarray:
        """Returns the main label's score for each of `test_rows`. The metrics were computed from these."""
        with using_stages():
            self.split.require_folder()
            scorer = SplitScorer(self._bundle, self.split.folder, self.split.config.train.device)
            return np.array(scorer.test_scores()[:, 0])

    def save(self, folder: str | PathLike[str]) -> Path:
        """Writes the model's bundle and the `config.yaml` that trains it again. Returns the folder.

        `load`, `ctrflow predict` and `ctrflow serve` take that folder. It must be new or empty, unless it
        holds this very model and config.
        """
        with using_stages():
            self.split.require_folder()
            return save_model(self.folder, self._recipe, Path(folder))

    def __repr__(self) -> str:
        return titled(self._lines())

    def _repr_html_(self) -> str:
        return html_table((), self._lines()) + html_plots(self._summary.plots)

    def _lines(self) -> list[tuple[str, str]]:
        model = f"{self._recipe.config.model.type}, trained on {self._summary.trained_on}"
        return [("Model", model), *self._summary.lines()]
