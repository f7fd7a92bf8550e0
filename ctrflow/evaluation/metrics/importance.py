"""Permutation importance: how much worse the scores get when a raw column holds other rows' values.

It uses validation rows, so that a feature which is dropped on its advice is not chosen by the gate's rows.
"""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import MIN_IMPORTANCE_ROWS, EvaluationConfig
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.storage.dictionaries import compact, whole
from ctrflow.data.tasks import Task
from ctrflow.data.types import type_of
from ctrflow.evaluation.metrics.scoreboard import Scoreboard, row_losses
from ctrflow.records import Record

log = logging.getLogger(__name__)

MAX_ROWS = 10_000
# The sample is scored once for each column, so the work is its rows * columns * values in a row.
MAX_VALUES = 10_000_000


class ColumnImportance(Record):
    column: str
    logloss_rise: float
    standard_error: float  # of that
    auc_drop: float


class Importance(Record):
    rows: int
    columns: tuple[ColumnImportance, ...]  # the most important first


def measure_importance(
    bundle: Bundle, split: Path, config: EvaluationConfig, task: int = 0
) -> Importance | None:
    """How much each column matters to one task, or None if the config or the rows' width rules that out."""
    if not config.importance:
        return None
    data, columns, rng = (
        SplitSummary.read(split).tasks[task],
        bundle.features.columns,
        np.random.default_rng(0),
    )
    if (size := config.importance_rows or _affordable_rows(bundle, split)) < MIN_IMPORTANCE_ROWS:
        message = "Warning: these rows are too wide for a quick importance. Set evaluation.importance_rows."
        log.warning(message)
        return None
    sample, stands_for, donors = _sample(split, data, size, rng)
    labels, weights = data.labels(sample), data.weights(sample) * stands_for
    rows, donors = _with_side_columns(bundle, sample), _with_side_columns(bundle, donors)

    def judge(table: pa.Table) -> tuple[np.ndarray, float]:
        scores = bundle.score(bundle.encoder.encode(table))[:, task]
        return row_losses(labels, scores), Scoreboard().add(labels, scores, weights).auc()

    (losses, auc), shares, found = judge(rows), weights / weights.sum(), []
    for column in columns:
        others = donors[column.key].take(rng.permutation(len(donors)))
        new_losses, new_auc = judge(rows.drop_columns(column.key).append_column(column.key, others))
        rise = (shares * (new_losses - losses)).sum()
        error = np.sqrt(((shares * (new_losses - losses - rise)) ** 2).sum())
        found.append(
            ColumnImportance(
                column=column.name, logloss_rise=rise, standard_error=error, auc_drop=auc - new_auc
            )
        )
    return Importance(rows=len(rows), columns=tuple(sorted(found, key=lambda entry: -entry.logloss_rise)))


def _affordable_rows(bundle: Bundle, split: Path) -> int:
    table, columns = next(read_part(split, "validation")), bundle.features.columns
    rows = _with_side_columns(bundle, compact(table[:: len(table) // 1000 + 1]))
    width = sum(type_of(column).mean_width(whole(rows[column.key])) for column in columns)
    return int(min(MAX_ROWS, MAX_VALUES // (len(columns) * width)))


def _with_side_columns(bundle: Bundle, table: pa.Table) -> pa.Table:
    """Joined before the shuffle, so that a key and each column that it brings are measured apart."""
    return bundle.with_side_columns(bundle.as_requests(table))


def _sample(
    split: Path, data: Task, size: int, rng: np.random.Generator
) -> tuple[pa.Table, np.ndarray, pa.Table]:
    """Rows to score, how many rows each stands for, and as many rows to take the shuffled values from.

    Rare clicks would leave a plain sample with next to none, so each class gets half of it if it can. The
    values still come from a plain sample, or they would be those of clicks too often.
    """

    def classes(table: pa.Table) -> np.ndarray:
        return np.where(data.weights(table) > 0, data.labels(table), 2)

    totals = sum(np.bincount(classes(table), minlength=3) for table in read_part(split, "validation"))
    counted = np.asarray(totals)[:2]
    size = min(size, counted.sum())
    clicks = np.clip(size // 2, size - counted[0], counted[1])
    sizes = np.array([size - clicks, clicks])
    ranks = [rng.choice(total, some, replace=False) for total, some in zip(counted, sizes, strict=True)]
    plain = rng.choice(counted.sum(), size, replace=False)
    donor_ranks = [plain[plain < counted[0]], plain[plain >= counted[0]] - counted[0]]

    def take(ranks: list[np.ndarray]) -> pa.Table:
        """A row's rank is its place among the rows of its class."""
        pieces = []
        for table in read_part(split, "validation"):
            places = [np.flatnonzero(classes(table) == label) for label in (0, 1)]
            chosen = [rows[r[r < len(rows)]] for rows, r in zip(places, ranks, strict=True)]
            ranks = [r[r >= len(rows)] - len(rows) for rows, r in zip(places, ranks, strict=True)]
            pieces.append(_copied(compact(table.take(np.sort(np.concatenate(chosen))))))
        return compact(pa.concat_tables(pieces))

    sample = take(ranks)
    return sample, (counted / sizes)[data.labels(sample)], take(donor_ranks)


def _copied(table: pa.Table) -> pa.Table:
    """Taken rows can share a dictionary with their partition, which would keep all of it mapped."""
    batches = [batch.copy_to(pa.default_cpu_memory_manager()) for batch in table.to_batches()]
    return pa.Table.from_batches(batches, table.schema)
