"""What the monitor flow returns, and the tables of its report."""

from collections.abc import Iterable

from ctrflow.evaluation.drift.detection import Drift
from ctrflow.evaluation.reports.markdown import table
from ctrflow.tasks.results import Result

MAX_FINDINGS = 30  # the most drift findings in a report


class MonitorResult(Result):
    """The result of the monitor flow. Its version is the champion's."""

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
