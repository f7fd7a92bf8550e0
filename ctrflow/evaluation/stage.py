"""The evaluate stage, in which a bundle scores the test rows in the same way as it will score requests."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import EvaluationConfig
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.groups import GroupBoard, RankingMetrics, UserAuc
from ctrflow.evaluation.metrics.importance import measure_importance
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.evaluation.metrics.slices import ColumnSlices, SliceBoards
from ctrflow.evaluation.reports.evaluation import PLOTS, Evaluation, FullMetrics
from ctrflow.evaluation.reports.plots import LearningCurves, draw_plots
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.features.devices.choosing import DeviceChoice
from ctrflow.stages import run_stage

__all__ = ["Evaluation", "columns_by_name", "counted_rows", "evaluate_bundle"]


class _TestScores(NamedTuple):
    """What one pass over the test rows measures."""

    boards: list[Scoreboard]  # one for each task
    users: list[UserAuc | None]  # one for each task; all are None without evaluation.user
    rankings: list[RankingMetrics | None]  # the same, for evaluation.group
    slices: tuple[ColumnSlices, ...]  # of the main task, for each column in evaluation.slices


def evaluate_bundle(
    bundle: Path,
    split: Path,
    config: EvaluationConfig = EvaluationConfig(),  # noqa: B008 (records are immutable)
    curves: LearningCurves | None = None,
    device: DeviceChoice = "auto",
) -> Path:
    """Runs the evaluate stage, or reuses it. Returns a folder with an Evaluation and its plots.

    `split` must hold the columns that `config` names. Every task gets its metrics, while the slices, the
    importance and the plots are those of the main task. `device` is `train.device`.
    """

    def build(folder: Path) -> None:
        scorer, data = SplitScorer(Bundle(bundle), split, device), SplitSummary.read(split)
        boards, users, rankings, slices = _measure(scorer.test_scores(), split, config, folder)
        metrics = {
            task.name: FullMetrics.of(board, user, ranking)
            for task, board, user, ranking in zip(data.tasks, boards, users, rankings, strict=True)
        }
        evaluation = Evaluation(
            weight=data.weight.name if data.weight else None,
            metrics=metrics[data.main_task.name],
            tasks=metrics if data.other_tasks else {},
            users=users[0],
            ranking=rankings[0],
            slices=slices,
            importance=measure_importance(scorer.bundle, split, config),
        )
        evaluation.write(folder)
        (folder / PLOTS).mkdir()
        draw_plots(boards[0], evaluation, curves, folder / PLOTS)

    return run_stage("evaluate", [bundle_digest(bundle), split, config, curves], build)


def _measure(test_scores: np.ndarray, split: Path, config: EvaluationConfig, scratch: Path) -> _TestScores:
    """Adds each test row's scores to every task for which the row has a label.

    The rows for the metrics within groups wait in temporary folders under `scratch`.
    """
    data = SplitSummary.read(split)
    columns, tasks = columns_by_name(data), data.tasks
    boards = [Scoreboard() for _ in tasks]
    grouping = [columns[name] for name in config.names]
    slice_boards = [
        SliceBoards(columns[name], (table for table, _ in counted_rows(split, [columns[name]])))
        for name in config.slices
    ]
    group_boards: list[dict[str, GroupBoard]] = [{} for _ in tasks]  # by the name of the user or the group
    with ExitStack() as cleanup:
        for name in set(filter(None, [config.user, config.group])):
            for task, own in zip(tasks, group_boards, strict=True):
                folder = Path(cleanup.enter_context(TemporaryDirectory(dir=scratch)))
                own[name] = GroupBoard(columns[name], folder, task.rows["test"])
        for table, positions in counted_rows(split, grouping):
            all_scores = test_scores[positions]
            for number, task in enumerate(tasks):
                has_label = task.weights(table) > 0
                rows = table if has_label.all() else table.filter(has_label)
                labels, scores, weights = task.labels(rows), all_scores[has_label, number], task.weights(rows)
                boards[number].add(labels, scores, weights)
                for board in group_boards[number].values() if len(rows) else ():
                    board.add(rows, labels, scores, weights)
                if number == 0:
                    for column in slice_boards:
                        column.add(rows, labels, scores, weights)
        users = [own[config.user].user_auc() if config.user else None for own in group_boards]
        rankings = [own[config.ranked_by].ranking() if config.ranked_by else None for own in group_boards]
    return _TestScores(boards, users, rankings, tuple(column.result() for column in slice_boards))


def columns_by_name(data: SplitSummary) -> dict[str, Column]:
    """Returns a split's columns by their names.

    Where a name has two roles, the first counts, so a feature comes before the key of a join.
    """
    return {column.name: column for column in reversed(data.columns)}


def counted_rows(
    split: Path, columns: Sequence[Column] | None = None, masks: Iterable[np.ndarray] | None = None
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields the test rows a partition at a time, with their positions among all test rows.

    Rows of weight 0 are left out, since they count in no metric. With `columns`, the tables have only those,
    the labels and the weight. `masks`, if given, has [rows] bool for each partition: which rows to keep.
    """
    data, start = SplitSummary.read(split), 0
    needed = [*(columns or ()), *(task.label for task in data.tasks), *filter(None, [data.weight])]
    tables = read_part(split, "test", keys=None if columns is None else {column.key for column in needed})
    for table, mask in zip(tables, repeat(None) if masks is None else masks, strict=False):
        kept = (data.main_task.weights(table) > 0) & (True if mask is None else mask)
        if kept.any():
            yield table if kept.all() else table.filter(kept), start + np.flatnonzero(kept)
        start += len(table)
