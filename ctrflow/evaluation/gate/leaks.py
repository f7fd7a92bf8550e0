"""The gate's check that a gain is not too good to be true.

A column that gives the label away, such as a counter that includes the row's own click, makes a model that
wins every other check and is useless when it is served. Such a column suddenly predicts the label far better
than it did in earlier data.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.profiling.stage import PartProfile, Profile
from ctrflow.errors import MAX_NAME, quote
from ctrflow.evaluation.drift.baseline import Auc, Baseline
from ctrflow.evaluation.gate.evidence import Evidence
from ctrflow.evaluation.gate.verdict import LEAK, Check

# The least rise in AUC that counts, for a column and for the model. In a real log, a column's AUC swings by
# 0.1 as the users change.
COLUMN_GAIN, MODEL_GAIN = 0.15, 0.01
# The least rise in standard errors, which is higher for columns since many are tested.
COLUMN_DEVIATIONS, MODEL_DEVIATIONS = 4, 2
# Without a champion, a column's test AUC is compared with its train AUC, and must also reach this value.
FIRST_MODEL_AUC = 0.85
# A leak through several columns, a bag's ids or a vector shows only in the model's AUC. To be held, the model
# must reach this AUC, and cut the share of wrongly ordered pairs by this factor.
NEAR_PERFECT_AUC, ERROR_CUT = 0.95, 3

_ADVICE = (
    "so it may give the label away. Repair the column in these files, or remove them. If the gain is real, "
    "promote this version by hand"
)


class _Auc(NamedTuple):
    value: float
    variance: float

    def exceeds(self, other: "_Auc", gain: float, deviations: float) -> bool:
        """Whether this AUC is above `other` by more than `gain`, and by that many standard errors."""
        return self.value - other.value > max(gain, deviations * math.sqrt(self.variance + other.variance))


class TaskRecords(NamedTuple):
    """What a bundle recorded about one of its tasks when it was exported."""

    profile: Profile  # with each column's own AUC in that task
    auc: Auc | None  # the model's AUC on its test rows

    @classmethod
    def read(cls, bundle: Bundle, task: int) -> "TaskRecords":
        """Reads the records of the task with this number from the bundle's profile and baseline."""
        profile, baseline = Profile.read(bundle.folder), Baseline.read(bundle.folder)
        label = bundle.signature.outputs[task].label
        return (
            cls(profile.other_tasks[label], baseline.other_aucs.get(label))
            if task
            else cls(profile, baseline.auc)
        )


def check_for_leaks(
    evidence: Evidence,
    challenger: TaskRecords,
    champion: TaskRecords | None,
    most_important: Callable[[], str],
) -> Check:
    """Checks that no column predicts one task's label far better than it did in earlier data.

    `champion` is None if no champion has this task. `most_important` returns the name of the column that the
    challenger relies on most. It is slow, so it is called only to word a reason.
    """
    board, now = evidence.challenger, challenger.profile
    model = _Auc(evidence.auc, _variance(board.rows, board.clicks))
    model_before = _Auc(champion.auc.value, champion.auc.variance) if champion and champion.auc else None
    before = champion.profile if champion and model_before else now
    figures = {"earlier_auc": model_before.value} if model_before else {}
    if model_before and not model.exceeds(model_before, MODEL_GAIN, MODEL_DEVIATIONS):
        reason = f"AUC {model.value:.4f} is not clearly above the champion's earlier {model_before.value:.4f}"
        return Check(name=LEAK, status="passed", reason=reason, figures=figures)

    earlier = dict(_column_aucs(before.train))
    # A few ids stand out in any short stretch of a log, so ids are compared with the earlier test rows too.
    for key, auc in _column_aucs(before.test) if model_before else ():
        if key[0] == "categorical" and key in earlier:
            earlier[key] = max(earlier[key], auc)
    # A new column is compared with the champion's AUC, which none of the champion's columns beat by itself.
    risen = [
        (auc.value, name, usual.value)
        for (role, name), auc in _column_aucs(now.test)
        if (usual := earlier.get((role, name), model_before))
        # A column that was strong already has less room to rise, so half of the way to 1 is enough.
        and auc.exceeds(usual, min(COLUMN_GAIN, (1 - usual.value) / 2), COLUMN_DEVIATIONS)
        and (model_before or auc.value >= FIRST_MODEL_AUC)
    ]
    if risen:
        value, name, usual_value = max(risen)
        reason = (
            f"column {quote(name, MAX_NAME)} alone has an AUC of {value:.3f} in the newest rows, "
            f"up from at most {usual_value:.3f} in earlier ones, {_ADVICE}"
        )
        return Check(name=LEAK, status="inconclusive", reason=reason, figures=figures)
    if model_before:
        best_before = max([model_before, *earlier.values()]).value
        if model.value >= NEAR_PERFECT_AUC and ERROR_CUT * (1 - model.value) < 1 - best_before:
            reason = (
                f"AUC has jumped from {model_before.value:.3f} to {model.value:.3f}, and the model relies "
                f"most on column {quote(most_important())}, {_ADVICE}"
            )
            return Check(name=LEAK, status="inconclusive", reason=reason, figures=figures)
    reason = "no column predicts the label far better than it did in earlier rows"
    return Check(name=LEAK, status="passed", reason=reason, figures=figures)


def _column_aucs(part: PartProfile) -> Iterator[tuple[tuple[str, str], _Auc]]:
    """Yields each column's role and name, with the AUC of that column alone.

    Live features are left out. They cannot see their row's label, and they gain as their state fills.
    """
    variance = _variance(part.sampled_rows, part.sampled_clicks)
    for entry in part.columns:
        if entry.auc is not None and not entry.column.live:
            yield (entry.column.role, entry.column.name), _Auc(entry.auc, variance)


def _variance(rows: int, clicks: int) -> float:
    """Returns the variance of an AUC near 0.5, which is an upper bound for higher AUCs."""
    return (1 / max(clicks, 1) + 1 / max(rows - clicks, 1)) / 12
