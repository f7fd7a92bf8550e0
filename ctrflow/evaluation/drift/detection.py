"""Deciding whether recent rows differ from a baseline by more than chance, and by enough to matter.

`ctrflow.evaluation.drift.baseline` explains signals, cells and stretches.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import stats

from ctrflow.bundle.format.signature import SCORE
from ctrflow.config.operations import MonitorConfig
from ctrflow.errors import quote
from ctrflow.evaluation.drift.baseline import STRETCHES, Auc, Baseline, Kind, Signal
from ctrflow.records import Record

# The chance of a false alarm, shared among all of a window's tests. It is under the promised 1%, since the
# tests' p-values are approximate.
FALSE_ALARMS = 0.002
MIN_ROWS, MIN_CLICKS = 200, 30  # the least rows in a window, and the least rows of each class for an AUC
IN_SESSIONS = 1.5  # independent rows seldom reach this spread factor, so a larger one indicates sessions
NAMED_FINDINGS = 5  # the most findings that a summary names
MIN_EXPECTED = 5  # cells that expect fewer rows are pooled, so that the chi-square test holds


class _Spread(NamedTuple):
    """How much a signal's counts vary between the baseline's stretches (its overdispersion)."""

    factor: float  # a count's variance, divided by the variance that independent rows would give
    freedom: float  # the degrees of freedom of that estimate


class Finding(Record):
    """How far one signal, or one task's AUC, has moved from the baseline. `str` words it for a message."""

    column: str  # for an AUC: the label, or nothing for the main task
    kind: Kind | Literal["AUC"]
    size: float  # the share of rows that would have to change cells, or how far the AUC fell
    p_value: float
    is_drift: bool

    def __str__(self) -> str:
        if self.kind == "AUC":
            return f"AUC{f' of {quote(self.column)}' if self.column else ''} fell by {self.size:.3f}"
        if self.kind == "nulls":
            return f"the share of nulls in {quote(self.column)} moved by {self.size:.0%}"
        what = (
            "scores"
            if (self.column, self.kind) == (SCORE, "scores")
            else f"{self.kind} of {quote(self.column)}"
        )
        return f"the {what} moved by {self.size:.0%}"


class Drift(Record):
    """The comparison of one window with the baseline. It has a finding for each test, with drift or not."""

    rows: int
    findings: tuple[Finding, ...]  # drift first, and then by falling size
    auc: Auc | None  # the main task's in the window, or None without labels of both classes
    baseline_auc: Auc | None
    other_aucs: dict[str, Auc] = Field(default_factory=dict)  # the other tasks' in the window, by label

    @property
    def drifted(self) -> list[Finding]:
        """The findings that are both large and significant."""
        return [finding for finding in self.findings if finding.is_drift]

    def summary(self, config: MonitorConfig) -> str:
        """Returns a clause that names the drift, or else any large change that may be chance."""
        if found := self.drifted:
            # A null is one of a categorical column's values, so both signals show the same change.
            shown = {f.column: f.size + config.distance for f in found if f.kind == "nulls"}
            return _listed([f for f in found if f.kind != "values" or f.size > shown.get(f.column, 0)])
        large = [
            f for f in self.findings if f.size >= (config.auc_drop if f.kind == "AUC" else config.distance)
        ]
        if large:
            return f"{_listed(large)}. That may be chance, so it does not count as drift"
        return "nothing has drifted"


def _listed(findings: Sequence[Finding]) -> str:
    more = len(findings) - NAMED_FINDINGS
    return "; ".join(map(str, findings[:NAMED_FINDINGS])) + f"; and {more} more" * (more > 0)


def find_drift(
    baseline: Baseline,
    found: Mapping[tuple[str, Kind], np.ndarray],
    auc: Auc | None,
    config: MonitorConfig,
    other_aucs: Mapping[str, Auc] = {},
) -> Drift:
    """Compares a window's signals, as `read_signals` gives them, and its AUCs with the baseline.

    `auc` is the main task's AUC in the window, and `other_aucs` has those of the other tasks, by label.
    """
    signals = [signal for signal in baseline.signals if signal.column not in config.ignore]
    level = FALSE_ALARMS / (len(signals) + 1 + len(baseline.other_aucs))
    findings = []
    widest = max(
        filter(None, (_spread(np.array(s.counts)) for s in signals)), default=_Spread(1, STRETCHES - 1)
    )
    for signal in signals:
        size, p = _compare(signal, found[signal.column, signal.kind], widest)
        is_drift = p < level and size >= config.distance
        findings.append(
            Finding(column=signal.column, kind=signal.kind, size=size, p_value=p, is_drift=is_drift)
        )
    pairs = {"": (auc, baseline.auc)} | {
        label: (other_aucs.get(label), before) for label, before in baseline.other_aucs.items()
    }
    for label, (now, before) in pairs.items():
        if now and before and min(now.clicks, now.rows - now.clicks) >= MIN_CLICKS:
            # A window of a few sessions cannot show how much sessions differ, but the baseline can.
            variance = before.variance + max(now.variance, before.variance * before.rows / now.rows)
            size, error = before.value - now.value, math.sqrt(variance)
            p = float(stats.t.sf(size / max(error, 1e-9), min(before.clicks, widest.freedom)))
            is_drift = p < level and size >= config.auc_drop
            findings.append(Finding(column=label, kind="AUC", size=size, p_value=p, is_drift=is_drift))
    findings.sort(key=lambda finding: (not finding.is_drift, -finding.size))
    rows = len(next(iter(found.values())))
    return Drift(
        rows=rows, findings=tuple(findings), auc=auc, baseline_auc=baseline.auc, other_aucs=dict(other_aucs)
    )


def _compare(signal: Signal, values: np.ndarray, widest: _Spread) -> tuple[float, float]:
    """Returns the total variation distance of a window's `values` from the baseline, and its p-value.

    The test is a chi-square with the Rao-Scott correction: the statistic is divided by the signal's spread
    factor. `widest` is the largest spread among all signals.
    """
    stretches, now = np.array(signal.counts), signal.count(values)[0]
    before = stretches.sum(axis=0)
    both = np.stack([before, now])
    if not both.sum(axis=1).all():  # the column is all nulls, which its signal for nulls reports
        return 0.0, 1.0
    size = float(np.abs(before / before.sum() - now / now.sum()).sum() / 2)
    # A signal may be constant in the baseline only because the baseline has few sessions.
    spread = _spread(stretches) or widest
    if spread.factor > IN_SESSIONS:  # no signal can have more sessions than the widest signal shows
        spread = spread._replace(freedom=min(spread.freedom, widest.freedom))
    is_rare = both.sum(axis=0) * both.sum(axis=1).min() / both.sum() < MIN_EXPECTED
    pooled = np.column_stack([both[:, ~is_rare], both[:, is_rare].sum(axis=1)])
    if not (cells := np.count_nonzero(pooled.any(axis=0)) - 1):
        return size, 1.0
    # This is the Freeman-Tukey statistic. In Pearson's, one long session of a rare value would dominate.
    roots = np.sqrt(pooled / pooled.sum(axis=1, keepdims=True))
    chi_square = 4 * ((roots[0] - roots[1]) ** 2).sum() / (1 / both.sum(axis=1)).sum()
    # These are Satterthwaite's degrees of freedom for the worst case, where sessions differ in one direction.
    directions = (cells * spread.factor) ** 2 / ((cells * (spread.factor - 1) + 1) ** 2 + cells - 1)
    return size, float(
        stats.f.sf(chi_square / cells / spread.factor, directions, directions * spread.freedom)
    )


def _spread(stretches: np.ndarray) -> _Spread | None:
    """Estimates the spread of [stretches, cells] counts, or None if only one cell or stretch has rows."""
    residuals = _residuals(stretches)
    if not (freedom := max(len(residuals) - 1, 0) * (residuals.shape[1] - 1)):
        return None
    factor = max(float((residuals**2).sum()) / freedom, 1)
    # Where sessions outlast a stretch, neighbouring stretches are alike too, and so count as fewer.
    along = np.linalg.svd(residuals, full_matrices=False)[0][:, 0]  # the stretches' first component
    autocorrelation = max(float(along[1:] @ along[:-1]), 0) if factor > IN_SESSIONS else 0
    inflation = (1 + autocorrelation) / (1 - autocorrelation)
    return _Spread(factor * inflation, max((len(residuals) - 1) / inflation, 1))


def _residuals(counts: np.ndarray) -> np.ndarray:
    """Returns the Pearson residuals of [stretches, cells] counts, without the empty stretches and cells."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    return np.asarray((counts - expected) / np.sqrt(expected))
