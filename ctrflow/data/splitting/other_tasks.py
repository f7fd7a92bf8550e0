"""Counting the labels after the main one in each part of a split."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from ctrflow.config.data import DataConfig
from ctrflow.data.splitting.assignment import ONE_CLASS_ROWS, PARTS
from ctrflow.data.tasks import Part, Task, task_weights
from ctrflow.data.values.columns import Column, weight_column
from ctrflow.errors import InputError, TooFewRows

# If a part should have this many rows of a class, going by the whole split, then having none is not chance.
EXPECTED_CLICKS = 20


def count_task(label: Column, tables: Callable[[Part], Iterable[pa.Table]], config: DataConfig) -> Task:
    """Returns the task of one label, with its counts. `tables` yields the checked rows of a part.

    Every part needs both classes, or the task could not be calibrated and judged. If a part lacks a class,
    this raises TooFewRows where more rows could supply it, and otherwise InputError.
    """
    weight = weight_column(config)
    rows = np.zeros((len(PARTS), 2), np.int64)  # by part and class
    weights = np.zeros((len(PARTS), 2))  # the same rows' weights, summed
    sizes = np.zeros(len(PARTS), int)  # all rows of each part, also those whose label is null
    for number, part in enumerate(PARTS):
        for table in tables(part):
            rows[number] += np.bincount(table[label.key].drop_null().to_numpy(), minlength=2)
            weights[number] += np.bincount(
                table[label.key].fill_null(0).to_numpy(), task_weights(table, label, weight), 2
            )
            sizes[number] += len(table)
    for number, lacking in np.argwhere(weights == 0):
        expected = rows[:, lacking].sum() / sizes.sum() * sizes[number]
        is_chance = sizes[number] < ONE_CLASS_ROWS or 0 < expected < EXPECTED_CLICKS
        counted = " and a weight over 0" if rows[number, lacking] else ""
        nulls = sizes[number] - rows[number].sum()
        about_nulls = f" In {nulls:,} of them the label is null." if nulls else ""
        raise (TooFewRows if is_chance else InputError)(
            f"none of the {sizes[number]:,} {PARTS[number]} rows has the label {lacking}{counted}, "
            f"so AUC is undefined.{about_nulls}",
            "Add data, change data.split, check the label's data.positive, or take it out of data.label.",
            file=config.origin,
            column=label.name,
        )
    return Task(
        label=label,
        weight=weight,
        window=config.click_windows.get(label.name),
        rows=dict(zip(PARTS, rows.sum(axis=1).tolist(), strict=True)),
        clicks=dict(zip(PARTS, rows[:, 1].tolist(), strict=True)),
        click_rates=dict(zip(PARTS, (weights[:, 1] / weights.sum(axis=1)).tolist(), strict=True)),
    )
