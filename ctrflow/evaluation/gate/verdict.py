"""What the gate decided, and on which figures."""

from collections.abc import Sequence
from typing import Literal

from ctrflow.errors import quote
from ctrflow.records import Record

Status = Literal["passed", "failed", "inconclusive", "skipped"]
# Waiting: it passed, and a person must approve it. Unchanged: it was the champion already.
Outcome = Literal["promoted", "waiting", "rejected", "inconclusive", "unchanged"]
# The checks that doubt the data, and not the model. If one is inconclusive, the version is held.
CLICK_RATE, LEAK = "click rate", "leak"


class SliceCheck(Record):
    column: str
    label: str
    status: Status
    rows: int
    champion_logloss: float
    difference: float
    lower_bound: float | None  # None if it has too few rows or users to be judged
    margin: float


class Check(Record):
    name: str
    status: Status
    reason: str
    figures: dict[str, float] = {}  # noqa: RUF012 (pydantic copies defaults)
    slices: tuple[SliceCheck, ...] = ()
    task: str | None = None  # the label that it is about, unless that is the main one or the whole model

    @property
    def title(self) -> str:
        """The name, with the task's label if it has one."""
        return f"{self.name} of {self.task}" if self.task else self.name

    def about(self, label: str) -> "Check":
        """The same check, marked as that of another task than the main one."""
        return self.model_copy(update={"task": label, "reason": f"for {quote(label)}, {self.reason}"})


class Verdict(Record):
    outcome: Outcome
    reason: str
    checks: tuple[Check, ...] = ()

    @property
    def passed(self) -> bool:
        return self.outcome in ("promoted", "waiting")

    @property
    def is_held(self) -> bool:
        return bool(_doubts_of_data(self.checks))

    @property
    def figures(self) -> dict[str, float]:
        """The figures of the main task's checks, and of those on the whole model. No two use one name."""
        return {
            name: value for check in self.checks if not check.task for name, value in check.figures.items()
        }

    @property
    def decay(self) -> float:
        """The log loss that promotions have given away in the main task, if this challenger is promoted."""
        return self.figures.get("decay", 0.0)

    @property
    def other_decays(self) -> dict[str, float]:
        """As `decay`, for the other tasks, by label."""
        return {
            check.task: check.figures["decay"]
            for check in self.checks
            if check.task and "decay" in check.figures
        }


def conclude(checks: Sequence[Check], approval: str) -> Verdict:
    """One failure rejects. Otherwise one doubt is enough to keep the champion."""
    outcomes: dict[Status, Outcome] = {"failed": "rejected", "inconclusive": "inconclusive"}
    for status, outcome in outcomes.items():
        if reasons := [check.reason for check in checks if check.status == status]:
            reason = "; ".join(dict.fromkeys([*_doubts_of_data(checks), *reasons]))
            return Verdict(outcome=outcome, reason=reason, checks=tuple(checks))
    passed = {check.name: check.reason for check in checks if check.status == "passed" and not check.task}
    return Verdict(
        outcome="waiting" if approval == "manual" else "promoted",
        reason=passed.get("log loss") or passed["signal"],
        checks=tuple(checks),
    )


def _doubts_of_data(checks: Sequence[Check]) -> list[str]:
    return [
        check.reason
        for check in checks
        if check.name in (CLICK_RATE, LEAK) and check.status == "inconclusive"
    ]
