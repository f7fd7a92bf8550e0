"""Permutation importance: how much worse the scores get when a raw column is shuffled among the rows.

Importance is measured on validation rows. So when a user drops a feature on its advice, the gate's test rows
have had no part in that choice.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import MIN_IMPORTANCE_ROWS, EvaluationConfig
from ctrflow.data.auc import auc
from ctrflow.data.splitting.stage import SplitSummary, partitions, read_part
from ctrflow.data.storage.dictionaries import compact, whole
from ctrflow.data.storage.narrowing import widened
from ctrflow.data.storage.partitions import read_narrowed, read_partition
from ctrflow.data.tasks import Task
from ctrflow.data.types import type_of
from ctrflow.evaluation.metrics.scoreboard import row_losses
from ctrflow.progress import progress, reporting_rows
from ctrflow.records import Record
from ctrflow.threads import in_threads

log = logging.getLogger(__name__)

MAX_ROWS = 10_000
# The sample is scored once for each column, so the work is its rows * columns * values in a row.
MAX_VALUES = 10_000_000


class ColumnImportance(Record):
    """How much worse the scores get when one column is shuffled."""

    column: str
    logloss_rise: float
    standard_error: float  # the standard error of `logloss_rise`
    auc_drop: float


class Importance(Record):
    """The importance of every raw column that a model reads."""

    rows: int  # how many validation rows were sampled
    columns: tuple[ColumnImportance, ...]  # the most important first


def measure_importance(
    bundle: Bundle, split: Path, config: EvaluationConfig, task: int = 0
) -> Importance | None:
    """Measures how much each raw column matters to the task with this number.

    It returns None if the config turns importance off, or if the rows are too wide for a quick measurement.
    """
    if not config.importance:
        return None
    measured = SplitSummary.read(split).tasks[task]
    columns = bundle.features.column_groups
    rng = np.random.default_rng(0)
    size = config.importance_rows or _affordable_rows(bundle, split)
    if size < MIN_IMPORTANCE_ROWS:
        message = "Warning: these rows are too wide for a quick importance. Set evaluation.importance_rows."
        log.warning(message)
        return None
    sample, stands_for, donors = _sample(split, measured, size, rng)
    labels, weights = measured.labels(sample), measured.weights(sample) * stands_for
    rows, donors = _with_side_columns(bundle, sample), _with_side_columns(bundle, donors)

    def tables() -> Iterator[pa.Table]:
        """Yields the rows as they are, and then with each column shuffled, along with any details."""
        yield rows
        for group in columns.values():
            order, table = rng.permutation(len(donors)), rows
            for moved in group:
                table = table.drop_columns(moved.key).append_column(moved.key, donors[moved.key].take(order))
            yield table

    def losses_and_auc(scores: np.ndarray) -> tuple[np.ndarray, float]:
        return row_losses(labels, scores), auc(scores, weights * labels, weights * (1 - labels))

    shares, found = weights / weights.sum(), []
    with progress("importance", len(rows) * (1 + len(columns))) as advance:
        encoded = reporting_rows(in_threads(bundle.encoder.encode, tables(), most=2), advance)
        results = (losses_and_auc(bundle.score(inputs)[:, task]) for inputs in encoded)
        losses, first_auc = next(results)
        for name, (new_losses, new_auc) in zip(columns, results, strict=True):
            rise = (shares * (new_losses - losses)).sum()
            error = np.sqrt(((shares * (new_losses - losses - rise)) ** 2).sum())
            found.append(
                ColumnImportance(
                    column=name, logloss_rise=rise, standard_error=error, auc_drop=first_auc - new_auc
                )
            )
    return Importance(rows=len(rows), columns=tuple(sorted(found, key=lambda entry: -entry.logloss_rise)))


def _affordable_rows(bundle: Bundle, split: Path) -> int:
    """Returns how many rows can be scored once for each column within MAX_VALUES."""
    table, columns = next(read_part(split, "validation")), bundle.features.columns
    rows = _with_side_columns(bundle, compact(table[:: len(table) // 1000 + 1]))
    width = sum(type_of(column).mean_width(whole(rows[column.key])) for column in columns)
    return int(min(MAX_ROWS, MAX_VALUES // (len(columns) * width)))


def _with_side_columns(bundle: Bundle, table: pa.Table) -> pa.Table:
    """Joins the side tables before any shuffle, so that a key and its columns are measured separately."""
    return bundle.completed(bundle.as_requests(table))


def _sample(
    split: Path, task: Task, size: int, rng: np.random.Generator
) -> tuple[pa.Table, np.ndarray, pa.Table]:
    """Samples validation rows of a task.

    It returns the rows to score, how many validation rows each of them stands for, and as many donor rows,
    from which the shuffled values come. A uniform sample would hold almost no clicks if clicks are rare, so
    each class gets half of the scored rows if it has that many. The donors are a uniform sample, since
    otherwise the shuffled values would too often be those of clicks.
    """

    def classes(table: pa.Table) -> np.ndarray:
        """Returns each row's label, or 2 for a row that does not count in the task."""
        return np.where(task.weights(table) > 0, task.labels(table), 2)

    keys = [column.key for column in (task.label, task.weight) if column]
    by_partition = [
        np.bincount(classes(table), minlength=3)[:2] for table in read_part(split, "validation", keys=keys)
    ]
    counted, before = np.sum(by_partition, axis=0), np.cumsum(by_partition, axis=0) - by_partition
    size = min(size, counted.sum())
    clicks = np.clip(size // 2, size - counted[0], counted[1])
    sizes = np.array([size - clicks, clicks])
    ranks = [rng.choice(total, some, replace=False) for total, some in zip(counted, sizes, strict=True)]
    plain = rng.choice(counted.sum(), size, replace=False)
    donor_ranks = [plain[plain < counted[0]], plain[plain >= counted[0]] - counted[0]]

    def take(item: tuple[Path, np.ndarray]) -> list[pa.Table]:
        """Returns a partition's sampled rows and its donors. A rank is a row's index within its class."""
        path, firsts = item
        table, row_classes = read_narrowed(path), classes(read_partition(path, keys))
        places, pieces = [np.flatnonzero(row_classes == label) for label in (0, 1)], []
        for wanted in (ranks, donor_ranks):
            own = [some - first for some, first in zip(wanted, firsts, strict=True)]
            chosen = [rows[r[(r >= 0) & (r < len(rows))]] for rows, r in zip(places, own, strict=True)]
            pieces.append(_copied(compact(widened(table.take(np.sort(np.concatenate(chosen)))))))
        return pieces

    found = in_threads(take, zip(partitions(split, "validation"), before, strict=True), most=4)
    sample, donors = (compact(pa.concat_tables(pieces)) for pieces in zip(*found, strict=True))
    return sample, (counted / sizes)[task.labels(sample)], donors


def _copied(table: pa.Table) -> pa.Table:
    """Returns a deep copy. Taken rows can share a dictionary with their partition, and so keep it mapped."""
    batches = [batch.copy_to(pa.default_cpu_memory_manager()) for batch in table.to_batches()]
    return pa.Table.from_batches(batches, table.schema)
