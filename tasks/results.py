"""What each flow returns. `--json` prints the same fields."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ctrflow.config.tuning import Choices
from ctrflow.evaluation.drift.detection import Drift
from ctrflow.evaluation.gate.verdict import Check, Outcome
from ctrflow.evaluation.metrics.importance import Importance
from ctrflow.evaluation.metrics.slices import ColumnSlices
from ctrflow.evaluation.metrics.users import UserAuc
from ctrflow.evaluation.reports.evaluation import FullMetrics
from ctrflow.evaluation.reports.markdown import table
from ctrflow.export.cache_report import CacheSummary
from ctrflow.records import Record
from ctrflow.training.report import ComputePath

MAX_FINDINGS = 30  # in a report


class Result(Record):
    name: str
    version: int | None = None
    reason: str

    @property
    def verdict(self) -> str:
        return "done"

    @property
    def headline(self) -> str:
        """The verdict, and the version unless the sentence starts with it."""
        is_named = not self.version or self.reason.startswith(f"version {self.version} ")
        return self.verdict if is_named else f"{self.verdict} (version {self.version})"

    @property
    def sentence(self) -> str:
        return f"{self.reason[:1].upper()}{self.reason[1:]}."

    @property
    def has_own_run(self) -> bool:
        """Whether its version's MLflow run is this flow's. Other flows get one among the operations."""
        return False

    def figures(self) -> dict[str, float]:
        return {}

    def details(self) -> Iterable[str]:
        """Lines of Markdown."""
        return ()


class Rows(Record):
    train: int
    validation: int
    test: int


class RunResult(Result):
    version: int
    promoted: bool  # whether this run moved the champion alias
    outcome: Outcome
    checks: tuple[Check, ...]  # of the gate
    judged_before: bool  # the version is an earlier run's, and had a verdict already
    champion: int | None
    challenger: int | None
    continues: int | None  # the version that a retrain went on from
    tuned: Choices
    bundle: Path
    profile: Path  # the folder of the data's profile and its plots
    plots: Path  # the folder of the evaluation's plots
    rows: Rows
    bad_rows: int
    quarantine: Path | None  # the file that lists them
    withheld_rows: int  # by data.label_delay
    weight: str | None  # the column that the figures below are weighted by
    metrics: FullMetrics  # of the main task, on the test rows
    tasks: dict[str, FullMetrics]  # the same for each label, if there are several
    users: UserAuc | None
    slices: tuple[ColumnSlices, ...]
    importance: Importance | None
    trained_on: ComputePath
    cache: tuple[CacheSummary, ...]

    @property
    def verdict(self) -> str:
        return self.outcome

    @property
    def is_judged_again(self) -> bool:
        """The gate does not judge the champion."""
        return self.judged_before and self.outcome != "unchanged"

    @property
    def headline(self) -> str:
        if self.is_judged_again:
            return f"{self.outcome} (version {self.version}, which is not new and was judged before)"
        return super().headline

    @property
    def has_own_run(self) -> bool:
        return True

    def figures(self) -> dict[str, float]:
        tested = {f"test/{name}": value for name, value in self.metrics if value is not None}
        return tested | {f"rows/{part}": rows for part, rows in self.rows}

    def details(self) -> Iterable[str]:
        if self.checks:
            yield from table(
                "Gate", ["Check", "Result"], [(check.title, check.status) for check in self.checks]
            )
        if self.tasks:
            lines = [
                (label, own.auc, own.logloss, own.predicted_over_observed)
                for label, own in self.tasks.items()
            ]
            yield from table("Tasks", ["Label", "AUC", "Log loss", "Predicted over observed"], lines)
        if self.tuned:
            yield from table(
                "Tuned", ["Key", "Value"], [(key, str(value)) for key, value in self.tuned.items()]
            )


class IdleResult(Result):
    """Of a retrain that had nothing to do. The version, the bundle and the metrics are the champion's."""

    promoted: Literal[False] = False
    outcome: Literal["unchanged"] = "unchanged"
    champion: int | None = None
    challenger: int | None = None
    bundle: Path | None = None
    new_files: int = 0  # that the champion does not know, and that held too little to train on
    rows: Rows = Rows(train=0, validation=0, test=0)
    metrics: dict[str, float | None] = {"auc": None, "logloss": None}  # noqa: RUF012 (pydantic copies defaults)

    @property
    def verdict(self) -> str:
        return "nothing to do"

    @property
    def headline(self) -> str:
        return self.verdict + f" (the champion is version {self.version})" * bool(self.version)


class MonitorResult(Result):
    drifted: bool = False
    drift: Drift | None = None  # None if there was nothing to compare

    @property
    def verdict(self) -> str:
        return "drift" if self.drifted else "no drift" if self.drift else "nothing to do"

    def figures(self) -> dict[str, float]:
        if not (drift := self.drift):
            return {}
        kinds = sorted({finding.kind for finding in drift.findings} - {"AUC"})
        largest = {f"distance/{k}": max(f.size for f in drift.findings if f.kind == k) for k in kinds}
        aucs = {
            key: auc.value for key, auc in (("auc", drift.auc), ("baseline_auc", drift.baseline_auc)) if auc
        }
        return {"rows": drift.rows, "drifted": len(drift.drifted), **aucs, **largest}

    def details(self) -> Iterable[str]:
        findings = self.drift.findings[:MAX_FINDINGS] if self.drift else ()
        lines = [(f.column, f.kind, "drift" * f.is_drift, f.size, f.p_value) for f in findings]
        return table("Largest changes", ["Column", "Signal", "Result", "Size", "p"], lines) if lines else ()


class ScoreResult(Result):
    rows: int
    output: str
    mean_score: float

    def figures(self) -> dict[str, float]:
        return {"rows": self.rows, "mean_score": self.mean_score}


class RefreshResult(Result):
    promoted: bool = False
    reads_before: int = 0
    reads_after: int = 0

    @property
    def verdict(self) -> str:
        return "promoted" if self.promoted else "unchanged"

    @property
    def has_own_run(self) -> bool:
        return self.promoted

    def figures(self) -> dict[str, float]:
        return (
            {"reads_before": self.reads_before, "reads_after": self.reads_after} if self.reads_before else {}
        )


class CleanResult(Result):
    dry_run: bool
    versions: tuple[int, ...]
    freed_bytes: int

    def figures(self) -> dict[str, float]:
        return {"versions": len(self.versions), "freed_bytes": self.freed_bytes}
