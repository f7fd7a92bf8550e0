"""The evaluate stage: the bundle scores the test rows, as it will score requests."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import EvaluationConfig
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.importance import measure_importance
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.evaluation.metrics.slices import SliceBoards
from ctrflow.evaluation.metrics.users import UserAuc, UserBoard
from ctrflow.evaluation.reports.evaluation import Evaluation, FullMetrics
from ctrflow.evaluation.reports.plots import LearningCurves, draw_plots
from ctrflow.stages import run_stage

__all__ = ["PLOTS", "Evaluation", "columns_by_name", "counted_rows", "evaluate_bundle"]

PLOTS = "plots"


def evaluate_bundle(
    bundle: Path,
    split: Path,
    config: EvaluationConfig = EvaluationConfig(),  # noqa: B008 (records are immutable)
    curves: LearningCurves | None = None,
) -> Path:
    """A folder with an Evaluation and its plots. `split` holds the columns that `config` names.

    Every task gets its metrics. The slices, the importance and the plots are the main task's.
    """

    def build(folder: Path) -> None:
        model, data = Bundle(bundle), SplitSummary.read(split)
        named, tasks = columns_by_name(data), data.tasks
        boards = [Scoreboard() for _ in tasks]
        sliced = [SliceBoards(named[name], counted_rows(split)) for name in config.slices]
        with ExitStack() as scratch:
            users = [
                UserBoard(
                    named[config.user],
                    Path(scratch.enter_context(TemporaryDirectory(dir=folder))),
                    task.rows["test"],
                )
                for task in tasks
                if config.user
            ]
            for rows in counted_rows(split):
                scores = model.score_table(model.as_requests(rows))
                for number, task in enumerate(tasks):
                    known = task.weights(rows) > 0
                    own = rows if known.all() else rows.filter(known)
                    scored = task.labels(own), scores[known, number], task.weights(own)
                    boards[number].add(*scored)
                    if users and len(own):
                        users[number].add(own, *scored)
                    for column in sliced if number == 0 else ():
                        column.add(own, *scored)
            by_user: list[UserAuc | None] = [board.result() for board in users] or [None] * len(tasks)
        metrics = [
            FullMetrics.of(board, its.auc if its else None)
            for board, its in zip(boards, by_user, strict=True)
        ]
        evaluation = Evaluation(
            weight=data.weight.name if data.weight else None,
            metrics=metrics[0],
            tasks={task.name: own for task, own in zip(tasks, metrics, strict=True)}
            if data.other_tasks
            else {},
            users=by_user[0],
            slices=tuple(column.result() for column in sliced),
            importance=measure_importance(model, split, config),
        )
        evaluation.write(folder)
        (folder / PLOTS).mkdir()
        draw_plots(boards[0], evaluation, curves, folder / PLOTS)

    return run_stage("evaluate", [bundle_digest(bundle), split, config, curves], build)


def columns_by_name(data: SplitSummary) -> dict[str, Column]:
    return {column.name: column for column in reversed(data.columns)}  # a join's key gives way


def counted_rows(split: Path, masks: Iterable[np.ndarray] | None = None) -> Iterator[pa.Table]:
    """The test rows, without those of weight 0, which say nothing about a model and so count nowhere.

    `masks` choose rows of each partition.
    """
    data = SplitSummary.read(split)
    for table, mask in zip(read_part(split, "test"), repeat(None) if masks is None else masks, strict=False):
        if (kept := (data.main_task.weights(table) > 0) & (True if mask is None else mask)).any():
            yield table if kept.all() else table.filter(kept)
