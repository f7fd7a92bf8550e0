"""What the monitor flow returns, and the tables of its report."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from pydantic import Field

from ctrflow.errors import quote
from ctrflow.evaluation.ab_test.result import METRIC_NAMES, AbTest
from ctrflow.evaluation.drift.detection import Drift
from ctrflow.markdown import as_text, table
from ctrflow.serving.observability.traffic import Traffic
from ctrflow.tasks.results import Result
from ctrflow.wording import sentence

MAX_FINDINGS = 30  # the most drift findings in a report


class MonitorResult(Result):
    """The result of the monitor flow. Its version is that of the champion which it checked."""

    drifted: bool = False
    drift: Drift | None = None  # None if there was nothing to compare
    window_start: datetime | None = None  # the dates of the compared rows, if they have dates
    window_end: datetime | None = None
    has_errors: bool = False  # whether more requests failed than monitor.error_rate allows
    traffic: Traffic | None = None  # None if no server has recorded any
    ab_test: AbTest | None = None  # None unless a canary's requests have labels
    promoted: bool = False  # whether this run promoted the A/B test's winner
    # The parts of `reason`, which the terminal shows apart. `--json` leaves them out.
    drift_reason: str | None = Field(default=None, exclude=True)
    traffic_reason: str | None = Field(default=None, exclude=True)
    ab_test_reason: str | None = Field(default=None, exclude=True)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yields the findings as lines of a title and a text. An empty title continues the one above."""
        if self.drift_reason:
            yield "Drift", sentence(self.drift_reason)
        if (drift := self.drift) and (auc := drift.auc):
            test = drift.baseline_auc
            before = f", and was {test.value:.4f} on the champion's test rows" if test else ""
            yield "AUC", f"It is {auc.value:.4f} on {auc.rows:,} labelled rows{before}."
            for label, other in drift.other_aucs.items():
                yield "", f"For {quote(label)}, it is {other.value:.4f} on {other.rows:,} rows."
        if self.traffic_reason:
            yield "Traffic", sentence(self.traffic_reason)
        if self.ab_test and self.ab_test_reason:
            yield "A/B test", f"{self.ab_test.outcome}: {self.ab_test_reason}."

    @property
    def verdict(self) -> str:
        findings = ["errors"] * self.has_errors + ["drift"] * self.drifted
        if self.ab_test and self.ab_test.is_decided:
            findings.append("challenger promoted" if self.promoted else self.ab_test.outcome)
        return " and ".join(findings) or ("no drift" if self.drift else "nothing to do")

    @property
    def headline(self) -> str:
        if self.promoted:
            return f"{self.verdict} (the champion was version {self.version})"
        return f"{self.verdict} ({self._arms})" if self._arms else super().headline

    @property
    def caption(self) -> str:
        return f"{self.label}, {self._arms}" if self._arms else super().caption

    @property
    def _arms(self) -> str:
        """Both versions of a decided A/B test. One version alone would be taken for the winner's."""
        if not ((test := self.ab_test) and test.is_decided):
            return ""
        return f"champion {test.champion.version}, challenger {test.challenger.version}"

    @property
    def needs_attention(self) -> bool:
        awaits_decision = bool(self.ab_test and self.ab_test.is_decided and not self.promoted)
        return self.has_errors or self.drifted or awaits_decision

    def figures(self) -> dict[str, float]:
        figures = {**self._drift_figures(), **self._ab_test_figures()}
        if self.traffic:
            names = {"requests", "errors", "error_rate", "median_ms", "p99_ms"}
            figures |= {f"traffic/{name}": value for name, value in self.traffic if name in names}
        return {name: value for name, value in figures.items() if value is not None}

    def details(self) -> Iterable[str]:
        if self.traffic and self.traffic.causes:
            causes = [(cause.cause, cause.requests) for cause in self.traffic.causes]
            yield from table("Errors", ["Cause", "Requests"], causes)
        if self.ab_test:
            yield from table(f"A/B test: {self.ab_test.outcome}", self.ab_test.heads, self.ab_test.lines)
            yield from ("", as_text(sentence(self.ab_test.setting)))
        if self.drift and (findings := self.drift.findings[:MAX_FINDINGS]):
            lines = [(f.column, f.kind, "drift" * f.is_drift, f.size, f.p_value) for f in findings]
            yield from table("Largest changes", ["Column", "Signal", "Result", "Size", "p"], lines)

    def _drift_figures(self) -> dict[str, float]:
        if not (drift := self.drift):
            return {}
        kinds = sorted({finding.kind for finding in drift.findings} - {"AUC"})
        largest = {f"distance/{k}": max(f.size for f in drift.findings if f.kind == k) for k in kinds}
        aucs = {
            key: auc.value for key, auc in (("auc", drift.auc), ("baseline_auc", drift.baseline_auc)) if auc
        }
        return {"rows": drift.rows, "drifted": len(drift.drifted), **aucs, **largest}

    def _ab_test_figures(self) -> dict[str, float]:
        differences = {metric: getattr(self.ab_test, metric) for metric in METRIC_NAMES if self.ab_test}
        return {f"ab_test/{metric}_difference": found.value for metric, found in differences.items() if found}
