"""The gate's check that a challenger does not rank the rows of a group worse than the champion does.

Log loss also rewards telling the groups apart, as by a request's length or its hour, which changes no
ranking. So a model can have the better log loss, and still show every user a worse page.
"""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.tasks import Task
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import quote
from ctrflow.evaluation.gate.evidence import CONFIDENCE
from ctrflow.evaluation.gate.verdict import Check
from ctrflow.evaluation.metrics.groups import AUC, MEAN_WEIGHT, GroupBoard
from ctrflow.evaluation.metrics.resampling import Interval, resample_ratio

RANKING = "ranking"
MIN_GROUPS = 20  # with both classes. Fewer are not judged


def counts_by(model: Bundle, group: str) -> bool:
    """Returns whether the model has live features that count by the column `group`, such as the user.

    Such a group's rows come at different times, and each click raises the scores of the rows after it. The
    AUC within the group then falls, even below chance, although every single request is ranked well.
    """
    return bool(model.live and fold(group) in map(fold, model.live.definitions.config.key_names))


def check_ranking(
    rows: Iterable[tuple[pa.Table, np.ndarray]],
    scores: tuple[np.ndarray, np.ndarray],
    task: Task,
    group: Column,
    config: PromotionConfig,
    scratch: Path,
) -> Check:
    """Fails a challenger whose AUC within groups is shown to be lower than the champion's by over the margin.

    `rows` are the judged rows, each table with its positions in `scores`: the challenger's and the champion's
    [test rows] scores in this task. The rows wait in temporary folders under `scratch`.
    """
    if not (found := group_aucs(rows, scores[::-1], task, group, scratch)):
        reason = f"fewer than {MIN_GROUPS} values of {quote(group.name)} have rows of both classes"
        return Check(name=RANKING, status="skipped", reason=reason)
    (champion_auc, _), (auc, gain) = found
    reason = f"AUC within {quote(group.name)} is {auc:.4f} against the champion's {champion_auc:.4f}"
    if is_worse := gain.high < -config.group_margin:
        reason += (
            f": at best it is {-gain.high:.2g} lower (95% bound), and the margin is {config.group_margin:g}"
        )
    figures = {"group_auc": auc, "champion_group_auc": champion_auc, "group_auc_gain_bound": gain.high}
    return Check(name=RANKING, status="failed" if is_worse else "passed", reason=reason, figures=figures)


def group_aucs(
    rows: Iterable[tuple[pa.Table, np.ndarray]],
    scores: Sequence[np.ndarray],
    task: Task,
    group: Column,
    scratch: Path,
) -> list[tuple[float, Interval]]:
    """Returns each model's AUC within groups, and its gain over the first model's.

    The arguments are as in `check_ranking`. The list is empty if there are too few groups to judge.
    """
    with ExitStack() as cleanup:
        folders = (
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".groups-", dir=scratch)) for _ in scores
        )
        boards = [GroupBoard(group, Path(folder), task.rows["test"]) for folder in folders]
        for table, positions in rows:
            if (has_label := task.weights(table) > 0).any():
                table, positions = table.filter(has_label), positions[has_label]
                for board, own in zip(boards, scores, strict=True):
                    board.add(table, task.labels(table), own[positions], task.weights(table))
        sums = [board.block_sums for board in boards]
    weights = sums[0][MEAN_WEIGHT]
    if np.count_nonzero(weights) < MIN_GROUPS:
        return []
    return [
        (float(own[AUC].sum() / weights.sum()), resample_ratio(own[AUC] - sums[0][AUC], weights, CONFIDENCE))
        for own in sums
    ]
