"""The gate's check that a challenger does not rank the rows of a group worse than the champion does.

Log loss also rewards telling the groups apart, as by a request's length or its hour, which changes no
ranking. So a model can have the better log loss, and still show every user a worse page.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.tasks import Task
from ctrflow.data.values.columns import Column
from ctrflow.errors import quote
from ctrflow.evaluation.gate.evidence import CONFIDENCE
from ctrflow.evaluation.gate.verdict import Check
from ctrflow.evaluation.metrics.groups import AUC, MEAN_WEIGHT, GroupBoard
from ctrflow.evaluation.metrics.resampling import resample_ratio

RANKING = "ranking"
MIN_GROUPS = 20  # with both classes. Fewer are not judged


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
    with (
        tempfile.TemporaryDirectory(prefix=".groups-", dir=scratch) as first,
        tempfile.TemporaryDirectory(prefix=".groups-", dir=scratch) as second,
    ):
        boards = [GroupBoard(group, Path(folder), task.rows["test"]) for folder in (first, second)]
        for table, positions in rows:
            if (has_label := task.weights(table) > 0).any():
                table, positions = table.filter(has_label), positions[has_label]
                for board, own in zip(boards, scores, strict=True):
                    board.add(table, task.labels(table), own[positions], task.weights(table))
        ours, theirs = (board.block_sums for board in boards)
    weights = ours[MEAN_WEIGHT]
    if np.count_nonzero(weights) < MIN_GROUPS:
        reason = f"fewer than {MIN_GROUPS} values of {quote(group.name)} have rows of both classes"
        return Check(name=RANKING, status="skipped", reason=reason)
    auc, champion_auc = (float(sums[AUC].sum() / weights.sum()) for sums in (ours, theirs))
    gain = resample_ratio(ours[AUC] - theirs[AUC], weights, CONFIDENCE)
    reason = f"AUC within {quote(group.name)} is {auc:.4f} against the champion's {champion_auc:.4f}"
    if is_worse := gain.high < -config.group_margin:
        reason += (
            f": at best it is {-gain.high:.2g} lower (95% bound), and the margin is {config.group_margin:g}"
        )
    figures = {"group_auc": auc, "champion_group_auc": champion_auc, "group_auc_gain_bound": gain.high}
    return Check(name=RANKING, status="failed" if is_worse else "passed", reason=reason, figures=figures)
