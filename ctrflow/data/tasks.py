"""Tasks: the labels that a model predicts. Every task is binary, and the first is the main one."""

from typing import Literal

import numpy as np
import pyarrow as pa

from ctrflow.data.values.columns import Column, fold
from ctrflow.records import Record

NO_LABEL = -1  # a null label, where labels are stored as plain int8

Part = Literal["train", "validation", "test"]


class Task(Record):
    """One label, with its counts in a split. A row whose label is null has no part in the task."""

    label: Column
    weight: Column | None
    rows: dict[Part, int]  # that have the label
    clicks: dict[Part, int]
    click_rates: dict[Part, float]  # weighted

    @property
    def name(self) -> str:
        """The name of the label's column."""
        return self.label.name

    def has_target_of(self, other: "Task") -> bool:
        """Whether both tasks read the same column, and count the same values in it as clicks."""
        ours, theirs = ((fold(task.name), set(task.label.positive or ())) for task in (self, other))
        return ours == theirs

    def labels(self, table: pa.Table) -> np.ndarray:
        """[rows] int8 of 0 and 1, from checked rows. A null is 0 here, and has weight 0."""
        return np.asarray(table[self.label.key].fill_null(0).to_numpy())

    def weights(self, table: pa.Table) -> np.ndarray:
        """[rows] float32: each row's weight in this task. It is 1 if the data has no weights."""
        return task_weights(table, self.label, self.weight)


def task_weights(table: pa.Table, label: Column, weight: Column | None) -> np.ndarray:
    """As `Task.weights`, before the task has been counted."""
    weights = table[weight.key].to_numpy() if weight else np.ones(len(table), np.float32)
    return weights * table[label.key].is_valid().to_numpy() if table[label.key].null_count else weights


def stored_labels(table: pa.Table, label: Column) -> np.ndarray:
    """[rows] int8 of 0, 1 and NO_LABEL, from checked rows."""
    return np.asarray(table[label.key].fill_null(NO_LABEL).to_numpy())
