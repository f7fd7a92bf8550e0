"""The result of `ctrflow.compare`."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

import pyarrow as pa

from ctrflow.data.frames import as_frame
from ctrflow.errors import quote
from ctrflow.evaluation.metrics.resampling import Interval
from ctrflow.experiments.display import html_table
from ctrflow.records import Record
from ctrflow.wording import aligned


class ComparedModel(Record):
    """One model's metrics on the compared rows, and how they differ from the first model's.

    Each difference is this model's figure minus the first model's. It has an `estimate`, and the bounds `low`
    and `high`, each of which holds with 95% confidence, as the gate's bounds do.

    Attributes:
        auc, logloss, predicted_over_observed: The model's metrics, as in a run's result.
        group_auc: Its AUC within `evaluation.group` or `evaluation.user`, or None if neither is set.
        auc_difference, logloss_difference, group_auc_difference: The differences.
    """

    auc: float
    logloss: float
    predicted_over_observed: float
    group_auc: float | None
    auc_difference: Interval
    logloss_difference: Interval
    group_auc_difference: Interval | None

    @property
    def verdict(self) -> Literal["better", "worse", "same", "too close to tell"]:
        """Whether the log loss is shown to be `better` or `worse` than the first model's.

        Otherwise it is `too close to tell`, or the `same` if the scores are equal.
        """
        found = self.logloss_difference
        if found.low == found.high == 0:
            return "same"
        return "better" if found.high < 0 else "worse" if found.low > 0 else "too close to tell"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Several models on the same test rows. It prints as a table, and `comparison["b"]` is a `ComparedModel`.

    Attributes:
        rows: How many test rows were compared.
        tasks: For each label, each model's `ComparedModel` by its name. The main label comes first.
    """

    rows: int
    tasks: dict[str, dict[str, ComparedModel]]
    group: str | None  # the column within which `group_auc` is measured
    notes: tuple[str, ...]  # sentences about rows that were left out, and the like

    def __getitem__(self, name: str) -> ComparedModel:
        return next(iter(self.tasks.values()))[name]

    def to_frame(self) -> Any:
        """Returns a Polars frame with a row for each label and model, and a column for each figure."""
        records = [
            {"label": label, "model": name, "verdict": one.verdict, **one.model_dump()}
            for label, models in self.tasks.items()
            for name, one in models.items()
        ]
        return as_frame(pa.Table.from_pylist(records).flatten(), as_pandas=False)

    def __repr__(self) -> str:
        return "\n".join([*aligned([self._heads(), *self._lines()]), *self._footnotes()])

    def _repr_html_(self) -> str:
        notes = escape(" ".join(self._footnotes()))
        return (
            f'{html_table(self._heads(), self._lines())}<p class="tex2jax_ignore mathjax_ignore">{notes}</p>'
        )

    @property
    def _is_ranked(self) -> bool:
        return any(one.group_auc is not None for models in self.tasks.values() for one in models.values())

    def _heads(self) -> list[str]:
        return ["", "AUC", *[f"AUC within {self.group}"] * self._is_ranked, "log loss"]

    def _lines(self) -> Iterator[list[str]]:
        """Yields a line of figures for each model, and for all but the first a line of differences."""
        for label, models in self.tasks.items():
            for number, (name, one) in enumerate(models.items()):
                figures = [one.auc, *[one.group_auc] * self._is_ranked, one.logloss]
                title = f"{name} ({label})" if len(self.tasks) > 1 else name
                yield [title, *("" if figure is None else f"{figure:.4f}" for figure in figures)]
                if number:
                    ranking = [one.group_auc_difference] * self._is_ranked
                    yield [
                        f"  {one.verdict}",
                        *map(_bounded, [one.auc_difference, *ranking, one.logloss_difference]),
                    ]

    def _footnotes(self) -> list[str]:
        first = quote(next(iter(next(iter(self.tasks.values())))))
        about = f"Differences are from {first} on {self.rows:,} test rows, with 95% bounds on each side."
        return [f"{about} Log loss gives the verdict.", *self.notes]


def _bounded(found: Interval | None) -> str:
    return f"{found.estimate:+.4f} ({found.low:+.4f} to {found.high:+.4f})" if found else ""
