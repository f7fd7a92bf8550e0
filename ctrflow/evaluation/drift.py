"""Whether newer rows differ from a model's baseline: by more than chance, and by enough to matter."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
from scipy import stats

from ctrflow.config.operations import MonitorConfig
from ctrflow.errors import quote
from ctrflow.evaluation.baseline import Auc, Baseline, Kind, Signal
from ctrflow.records import Record

# Shared among all of a window's tests. It is under the 1% that is promised, since their tails are estimates.
FALSE_ALARMS = 0.002
MIN_ROWS, MIN_CLICKS = 200, 30
MIN_EXPECTED = 5  # rows in a cell, for a chi-square to be trusted


class Finding(Record):
    column: str
    kind: Kind | Literal["AUC"]
    size: float  # the share of rows that would have to change cells, or how far the AUC fell
    p_value: float
    is_drift: bool

    def __str__(self) -> str:
        if self.kind == "AUC":
            return f"AUC fell by {self.size:.3f}"
        what = "scores" if self.kind == "scores" else f"{self.kind} of {quote(self.column)}"
        return f"the {what} moved by {self.size:.0%}"


class Drift(Record):
    rows: int
    findings: tuple[Finding, ...]  # drift first, and then by falling size
    auc: Auc | None
    baseline_auc: Auc | None

    @property
    def drifted(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_drift]


def find_drift(
    baseline: Baseline, found: Mapping[tuple[str, Kind], np.ndarray], auc: Auc | None, config: MonitorConfig
) -> Drift:
    signals = [signal for signal in baseline.signals if signal.column not in config.ignore]
    level, findings = FALSE_ALARMS / (len(signals) + 1), []
    for signal in signals:
        size, p = _compare(signal, found[signal.column, signal.kind])
        is_drift = p < level and size >= config.distance
        findings.append(
            Finding(column=signal.column, kind=signal.kind, size=size, p_value=p, is_drift=is_drift)
        )
    if auc and (before := baseline.auc) and min(auc.clicks, auc.rows - auc.clicks) >= MIN_CLICKS:
        size, error = before.value - auc.value, math.sqrt(before.variance + auc.variance)
        p = float(stats.t.sf(size / max(error, 1e-9), min(before.clicks, MIN_CLICKS)))
        is_drift = p < level and size >= config.auc_drop
        findings.append(Finding(column="", kind="AUC", size=size, p_value=p, is_drift=is_drift))
    findings.sort(key=lambda finding: (not finding.is_drift, -finding.size))
    rows = len(next(iter(found.values())))
    return Drift(rows=rows, findings=tuple(findings), auc=auc, baseline_auc=baseline.auc)


def _compare(signal: Signal, values: np.ndarray) -> tuple[float, float]:
    """The total variation distance, and the p-value of a chi-square that is scaled down, as Rao and Scott
    do, by how much more the baseline's own stretches differ than independent rows would.
    """
    stretches, now = np.array(signal.counts), signal.count(values)[0]
    both = np.stack([before := stretches.sum(axis=0), now])
    if not both.sum(axis=1).all():  # a column of nulls, which has a signal of its own
        return 0.0, 1.0
    size = float(np.abs(before / before.sum() - now / now.sum()).sum() / 2)
    is_rare = both.sum(axis=0) * both.sum(axis=1).min() / both.sum() < MIN_EXPECTED

    def pooled(counts: np.ndarray) -> np.ndarray:
        return np.column_stack([counts[:, ~is_rare], counts[:, is_rare].sum(axis=1)])

    (between, cells), (within, freedom) = _chi_square(pooled(both)), _chi_square(pooled(stretches))
    if not cells:
        return size, 1.0
    spread = max(within / freedom, 1) if freedom else 1
    # Stretches tend to differ along one or two directions, which leaves fewer degrees of freedom.
    directions = max(cells / spread, 1)
    return size, float(stats.f.sf(between / cells / spread, directions, directions * (len(stretches) - 1)))


def _chi_square(counts: np.ndarray) -> tuple[float, int]:
    """Of whether the lines are drawn alike, with its degrees of freedom."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return float(((counts - expected) ** 2 / expected).sum()), (len(counts) - 1) * (counts.shape[1] - 1)
