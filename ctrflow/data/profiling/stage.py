"""The profile stage: what each column looks like in the train rows, and in the newer test rows."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from ctrflow.data.auc import auc
from ctrflow.data.sources.locations import natural_sort_key
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.dictionaries import compact, counts, positions, whole
from ctrflow.data.storage.narrowing import widened
from ctrflow.data.storage.partitions import read_narrowed
from ctrflow.data.tasks import Task
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import run_stage
from ctrflow.workers import meanwhile

MIN_MEANWHILE_ROWS = 2_000_000  # with fewer rows, the features stage ends before a worker could start
SAMPLE_ROWS = 50_000
SAMPLE_PARTITIONS = 16
AUC_GROUPS = 32  # how many groups a column's values are put into, to measure its AUC
QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)


class ColumnProfile(Record):
    """What one column looks like in a sample of one part."""

    column: Column
    null_share: float  # for a bag, the share that is empty
    distinct: int  # the number of distinct values in the sample
    quantiles: tuple[float, ...]  # of its type's `numbers`; none for ids, or if all are null
    auc: float | None = None  # of predicting the label from this column alone


class PartProfile(Record):
    """What one part of a split looks like."""

    rows: int
    sampled_rows: int
    sampled_clicks: int = 0
    click_rate: float  # weighted
    columns: tuple[ColumnProfile, ...]


class Profile(StoredRecord):
    """The profiles of a split's train and test rows. A bundle keeps a copy, for the gate's data checks."""

    FILE: ClassVar[str] = "profile.json"
    FORMAT: ClassVar[int] = 2  # 1 has one task, and no AUCs

    train: PartProfile
    test: PartProfile
    other_tasks: dict[str, "Profile"] = Field(default_factory=dict)  # by label, of the rows that have it


def profile_data(split: Path) -> Path:
    """Runs the profile stage on a split, or reuses it. Returns a folder with a Profile and its plots."""

    def build(folder: Path) -> None:
        from ctrflow.data.profiling.plots import draw_profile  # Matplotlib is slow to import

        data, samples = SplitSummary.read(split), {part: sample(split, part) for part in PARTS}
        columns = [column for column in data.columns if column.role not in ("label", "time", "group")]
        columns.sort(key=lambda column: (column.role, natural_sort_key(column.name)))

        def of_part(task: Task, part: Part) -> PartProfile:
            rows = samples[part]
            if rows[task.label.key].null_count:
                rows = compact(rows.filter(rows[task.label.key].is_valid()))
            labels = task.labels(rows)
            return PartProfile(
                rows=task.rows[part],
                sampled_rows=len(rows),
                sampled_clicks=int(labels.sum()),
                click_rate=task.click_rates[part],
                columns=tuple(
                    _describe(column, whole(rows[column.key]), labels) for column in columns if len(rows)
                ),
            )

        main, *others = (
            Profile(train=of_part(task, "train"), test=of_part(task, "test")) for task in data.tasks
        )
        other_tasks = {task.name: own for task, own in zip(data.other_tasks, others, strict=True)}
        main.model_copy(update={"other_tasks": other_tasks}).write(folder)
        draw_profile(data, columns, samples, folder)

    return run_stage("profile", [split], build)


def profiling_meanwhile(split: Path) -> AbstractContextManager[None]:
    """Returns a block during which another process runs `profile_data`, if the split is large.

    The plots take seconds on one core. A call of `profile_data` after the block reuses that process's stage.
    """
    return meanwhile(profile_data, split, sum(SplitSummary.read(split).rows.values()) >= MIN_MEANWHILE_ROWS)


def sample(split: Path, part: Part) -> pa.Table:
    """Returns up to SAMPLE_ROWS seeded random rows, from partitions that are spread over the part."""
    paths, rng = partitions(split, part), np.random.default_rng(0)
    chosen = np.unique(np.linspace(0, len(paths) - 1, SAMPLE_PARTITIONS).round().astype(int))
    pieces = []
    for table in (read_narrowed(paths[number]) for number in chosen):
        rows = rng.choice(len(table), min(len(table), SAMPLE_ROWS // len(chosen)), replace=False)
        pieces.append(compact(widened(table.take(np.sort(rows)))))
    return compact(pa.concat_tables(pieces))


def _describe(column: Column, cells: pa.Array, labels: np.ndarray) -> ColumnProfile:
    kind = type_of(column)
    numbers = kind.numbers(cells)
    known = np.empty(0) if numbers is None else numbers[~np.isnan(numbers)]
    groups = _by_commonest_ids(cells) if numbers is None else _by_quantiles(numbers)
    return ColumnProfile(
        column=column,
        null_share=float(kind.is_missing(cells).mean()),
        distinct=kind.count_distinct(cells),
        quantiles=tuple(np.quantile(known, QUANTILES).tolist() if len(known) else []),
        auc=None if column.role == "weight" else _held_out_auc(groups, labels),
    )


def _by_commonest_ids(cells: pa.Array) -> np.ndarray:
    """Returns each row's group. The commonest ids have one each, and nulls are in the last."""
    groups = np.minimum(np.argsort(np.argsort(-counts(cells), kind="stable")), AUC_GROUPS - 1)
    return np.append(groups, AUC_GROUPS)[positions(cells)]


def _by_quantiles(numbers: np.ndarray) -> np.ndarray:
    """Returns each row's group, which is a range of `numbers`. Nulls are in the last."""
    groups, known = np.full(len(numbers), AUC_GROUPS), ~np.isnan(numbers)
    if known.any():
        edges = np.quantile(numbers[known], np.arange(1, AUC_GROUPS) / AUC_GROUPS, method="lower")
        groups[known] = np.searchsorted(edges, numbers[known])
    return groups


def _held_out_auc(groups: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the AUC of ranking each half of the rows by its groups' click rates in the other half."""
    halves = np.random.default_rng(0).integers(2, size=len(labels))
    places = (halves * (AUC_GROUPS + 1) + groups) * 2 + labels
    tally = np.bincount(places, minlength=4 * (AUC_GROUPS + 1)).reshape(2, -1, 2)  # [half, group, label]
    if not tally.sum(axis=1).all():
        return None
    found = []
    for ranked, other in (tally, tally[::-1]):
        rates = (other[:, 1] + labels.mean()) / (other.sum(axis=1) + 1)
        found.append(auc(rates, clicks=ranked[:, 1], non_clicks=ranked[:, 0]))
    return float(np.mean(found))
