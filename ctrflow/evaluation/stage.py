"""The evaluate stage: the bundle scores the test rows, as it will score requests."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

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
from ctrflow.evaluation.metrics.users import UserBoard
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
    """A folder with an Evaluation and its plots. `split` holds the columns that `config` names."""

    def build(folder: Path) -> None:
        model, data, board = Bundle(bundle), SplitSummary.read(split), Scoreboard()
        named = columns_by_name(data)
        sliced = [SliceBoards(named[name], counted_rows(split)) for name in config.slices]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            users = UserBoard(named[config.user], Path(scratch), data.rows["test"]) if config.user else None
            for rows in counted_rows(split):
                scored = data.labels(rows), model._score_table(model._as_requests(rows)), data.weights(rows)
                board.add(*scored)
                for boards in sliced:
                    boards.add(rows, *scored)
                if users:
                    users.add(rows, *scored)
            by_user = users.result() if users else None
        evaluation = Evaluation(
            weight=data.weight.name if data.weight else None,
            metrics=FullMetrics.of(board, by_user.auc if by_user else None),
            users=by_user,
            slices=tuple(boards.result() for boards in sliced),
            importance=measure_importance(model, split, config),
        )
        evaluation.write(folder)
        (folder / PLOTS).mkdir()
        draw_plots(board, evaluation, curves, folder / PLOTS)

    return run_stage("evaluate", [bundle_digest(bundle), split, config, curves], build)


def columns_by_name(data: SplitSummary) -> dict[str, Column]:
    return {column.name: column for column in reversed(data.columns)}  # a join's key gives way


def counted_rows(split: Path, masks: Iterable[np.ndarray] | None = None) -> Iterator[pa.Table]:
    """The test rows, without those of weight 0, which say nothing about a model and so count nowhere.

    `masks` choose rows of each partition.
    """
    data = SplitSummary.read(split)
    for table, mask in zip(read_part(split, "test"), repeat(None) if masks is None else masks, strict=False):
        if (kept := (data.weights(table) > 0) & (True if mask is None else mask)).any():
            yield table if kept.all() else table.filter(kept)
