"""The record that the evaluate stage writes."""

from typing import ClassVar

from pydantic import Field

from ctrflow.evaluation.metrics.groups import RankingMetrics, UserAuc
from ctrflow.evaluation.metrics.importance import Importance
from ctrflow.evaluation.metrics.scoreboard import Metrics, Scoreboard
from ctrflow.evaluation.metrics.slices import ColumnSlices
from ctrflow.records import StoredRecord

PLOTS = "plots"  # the sub-folder of the stage that holds its plots


class FullMetrics(Metrics):
    """All metrics of one task on the test rows. docs/evaluation.md defines each of them."""

    pr_auc: float
    normalized_entropy: float
    calibration_error: float
    predicted_over_observed: float
    user_auc: float | None  # None without evaluation.user, or if no user has both classes
    # Within the groups of evaluation.group, or else of the users. They are None as `user_auc` is.
    group_auc: float | None = None
    ndcg: float | None = None
    mrr: float | None = None

    @classmethod
    def of(cls, board: Scoreboard, users: UserAuc | None, ranking: RankingMetrics | None) -> "FullMetrics":
        """Reads the metrics from a scoreboard that has both classes."""
        return cls(
            auc=board.auc(),
            logloss=board.log_loss(),
            pr_auc=board.pr_auc(),
            normalized_entropy=board.normalized_entropy(),
            calibration_error=board.calibration_error(),
            predicted_over_observed=board.mean_score() / board.click_rate(),
            user_auc=users.auc if users else None,
            group_auc=ranking.auc if ranking else None,
            ndcg=ranking.ndcg if ranking else None,
            mrr=ranking.mrr if ranking else None,
        )


class Evaluation(StoredRecord):
    """How good a bundle is on its test rows. All but `tasks` is about the main task."""

    FILE: ClassVar[str] = "evaluation.json"

    weight: str | None  # the column that every figure is weighted by
    metrics: FullMetrics  # of the main task
    tasks: dict[str, FullMetrics] = Field(default_factory=dict)  # by label, if there are several
    users: UserAuc | None
    ranking: RankingMetrics | None = None
    slices: tuple[ColumnSlices, ...]
    importance: Importance | None
