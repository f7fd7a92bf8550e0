"""The records of what the gate decided, and the rule that turns checks into an outcome."""

from collections.abc import Sequence
from typing import Literal

from ctrflow.errors import quote
from ctrflow.records import Record

Status = Literal["passed", "failed", "inconclusive", "skipped"]
# A `waiting` version has passed, and needs a person's approval. An `unchanged` version is the champion.
Outcome = Literal["promoted", "waiting", "rejected", "inconclusive", "unchanged"]
# These checks doubt the data, and not the model. If either is inconclusive, the version is held.
CLICK_RATE, LEAK = "click rate", "leak"


class SliceCheck(Record):
    """The gate's comparison of the two models in one slice. All its figures but `rows` are log losses."""

    column: str
    label: str  # the slice's name
    status: Status
    rows: int
    champion_logloss: float
    difference: float  # the challenger's log loss minus the champion's
    lower_bound: float | None  # on the difference, or None if the slice has too few rows or users
    margin: float


class Check(Record):
    """The result of one of the gate's checks, with a clause that explains it and the figures behind it."""

    name: str
    status: Status
    reason: str
    figures: dict[str, float] = {}  # noqa: RUF012 (pydantic copies defaults)
    slices: tuple[SliceCheck, ...] = ()
    task: str | None = None  # the label that is checked, or None for the main task and for the whole model

    @property
    def title(self) -> str:
        """The check's name, followed by the task's label if the check has one."""
        return f"{self.name} of {self.task}" if self.task else self.name

    def about(self, label: str) -> "Check":
        """Returns the same check, marked as belonging to this label, which is not the main one."""
        return self.model_copy(update={"task": label, "reason": f"for {quote(label)}, {self.reason}"})


class Verdict(Record):
    """The gate's decision on one version. It has no checks if the version could not be judged at all."""

    outcome: Outcome
    reason: str
    checks: tuple[Check, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether every check let the version through, even if it still waits for approval."""
        return self.outcome in ("promoted", "waiting")

    @property
    def is_held(self) -> bool:
        """Whether the click rate check or the leak check doubts the data."""
        return bool(_doubts_of_data(self.checks))

    @property
    def figures(self) -> dict[str, float]:
        """The figures of the checks on the main task and on the whole model, by their unique names."""
        return {
            name: value for check in self.checks if not check.task for name, value in check.figures.items()
        }

    @property
    def decay(self) -> float:
        """The log loss that promotions have given away in the main task, if this challenger is promoted."""
        return self.figures.get("decay", 0.0)

    @property
    def other_decays(self) -> dict[str, float]:
        """The same as `decay`, for each task after the main one, by label."""
        return {
            check.task: check.figures["decay"]
            for check in self.checks
            if check.task and "decay" in check.figures
        }


def conclude(checks: Sequence[Check], approval: str) -> Verdict:
    """Returns the verdict that follows from the checks. `approval` is `auto` or `manual`.

    One failed check rejects the challenger. Otherwise one inconclusive check is enough to keep the champion.
    """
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
