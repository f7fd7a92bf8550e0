"""Tasks: the labels that a model predicts. Every task is binary, and the first is the main one."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from ctrflow.config.values import Duration
from ctrflow.data.notices import tell_once
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import quote
from ctrflow.records import Record

NO_LABEL = -1  # a null label, where labels are stored as plain int8

Part = Literal["train", "validation", "test"]


class Task(Record):
    """One label, with its counts in each part of a split.

    A row whose label is null is left out of the task.
    """

    label: Column
    weight: Column | None  # the column of data.weight, which all tasks share
    rows: dict[Part, int]  # how many rows have this label
    clicks: dict[Part, int]  # how many rows have a 1
    click_rates: dict[Part, float]  # the share of 1s, with each row counted by its weight
    window: Duration | None = None  # for a label under data.events: how long after its row a click counts

    @property
    def name(self) -> str:
        """The name of the label's column."""
        return self.label.name

    @property
    def target(self) -> str:
        """What the task predicts, in words for a message."""
        values = f" in {', '.join(map(quote, self.label.positive))}" if self.label.positive else ""
        return quote(self.name) + values + (f" within {self.window}" if self.window else "")

    def has_target_of(self, other: "Task") -> bool:
        """Returns whether both tasks read the same column, and count the same values in it as clicks.

        Two windows must be equal, since a longer one has more clicks. A label from the logs has an unknown
        window, which fits any, so that a pipeline can move its clicks to files of their own.
        """
        ours, theirs = ((fold(task.name), set(task.label.positive or ())) for task in (self, other))
        return ours == theirs and (self.window == other.window or not (self.window and other.window))

    def labels(self, table: pa.Table) -> np.ndarray:
        """Returns [rows] int8 of 0 and 1 for checked rows.

        A null label reads as 0. Its row does not count, because `weights` gives that row a weight of 0.
        """
        return np.asarray(table[self.label.key].fill_null(0).to_numpy())

    def weights(self, table: pa.Table) -> np.ndarray:
        """Returns [rows] float32: each row's sample weight, or 1 without weights, or 0 for a null label."""
        return task_weights(table, self.label, self.weight)


def task_weights(table: pa.Table, label: Column, weight: Column | None) -> np.ndarray:
    """Returns what `Task.weights` does, for callers that have no Task yet."""
    weights = table[weight.key].to_numpy() if weight else np.ones(len(table), np.float32)
    labels = table[label.key]
    return weights * labels.is_valid().to_numpy() if labels.null_count else weights


def stored_labels(table: pa.Table, label: Column) -> np.ndarray:
    """Returns [rows] int8 of 0, 1 and NO_LABEL for checked rows. Shards store labels in this form."""
    return np.asarray(table[label.key].fill_null(NO_LABEL).to_numpy())


def label_matrix(table: pa.Table, labels: Sequence[Column]) -> np.ndarray:
    """Returns [rows, labels] int8: the `stored_labels` of each of these columns."""
    return (
        np.array([stored_labels(table, label) for label in labels], np.int8)
        .reshape(len(labels), len(table))
        .T
    )


def with_labels(table: pa.Table, labels: Sequence[Column], matrix: np.ndarray) -> pa.Table:
    """Returns the checked rows with these label columns set from a `label_matrix`."""
    for label, values in zip(labels, matrix.T, strict=True):
        cells = pa.array(np.ascontiguousarray(values), mask=values == NO_LABEL)
        table = table.set_column(table.column_names.index(label.key), label.key, cells)
    return table


def with_implied_labels(table: pa.Table, labels: Sequence[Column], given: Mapping[str, str]) -> pa.Table:
    """Returns checked rows in which a conditional label is 0, and not null, wherever its condition is 0.

    `given` is `data.given`, which maps a label's name to that of its condition.
    """
    by_name = {label.name: label for label in labels}
    for label in (label for label in labels if label.name in given):
        own, is_unmet = stored_labels(table, label), stored_labels(table, by_name[given[label.name]]) == 0
        if (own[is_unmet] == 1).any():
            tell_once(
                f"some rows have {quote(label.name)} without {quote(given[label.name])}, "
                "which data.given says cannot happen; they keep both labels"
            )
        table = with_labels(table, [label], np.where(is_unmet, np.maximum(own, 0), own)[:, None])
    return table
