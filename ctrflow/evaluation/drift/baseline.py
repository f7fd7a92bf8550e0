"""The baseline: a summary of a model's held-out rows, with which the monitor compares newer rows.

A *signal* is one property of a row, such as a column's value or the model's score. It puts each row into one
of a few *cells*, such as deciles. The baseline counts each signal's cells separately in *stretches*, which
are runs of consecutive rows. Rows of one session or hour are alike, so the differences between stretches show
how much change chance alone can cause.
"""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.dictionaries import compact, whole
from ctrflow.data.storage.narrowing import widened
from ctrflow.data.storage.partitions import read_narrowed
from ctrflow.data.tasks import NO_LABEL, stored_labels
from ctrflow.data.types import type_of
from ctrflow.data.types.base import DriftKind
from ctrflow.data.types.vector import round_coarsely
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import FIRST
from ctrflow.records import Record, StoredRecord

STRETCHES = 32  # the baseline's rows are counted in this many runs of consecutive rows
PART_ROWS, PART_PARTITIONS = 25_000, 16  # the most rows and partitions that are sampled from each part
QUANTILES = 10  # numbers are cut at their deciles
TOP_VALUES, MIN_SHARE = 20, 0.02  # the most ids with a cell each, and the share of rows that each needs

Kind = DriftKind | Literal["unknown ids", "distances", "scores"]


class ScoredTable(NamedTuple):
    """Checked rows, with a bundle's encoding of them and its scores."""

    table: pa.Table  # includes the columns of the bundle's side tables, and its live features
    inputs: Inputs
    scores: np.ndarray  # [rows, tasks]

    @classmethod
    def of(cls, bundle: Bundle, table: pa.Table) -> "ScoredTable":
        """Joins, encodes and scores a checked table that has the columns of a request."""
        table = bundle.completed(table)
        inputs = bundle.encoder.encode(table)
        return cls(table, inputs, bundle.score(inputs))


class Signal(Record):
    """One signal's cells, and how many of the baseline's rows are in each."""

    column: str  # the name of a column, or of one of the model's outputs
    kind: Kind
    edges: tuple[float, ...] = ()  # for numbers: the boundaries between cells
    top: tuple[int, ...] = ()  # for ids: the hashes that have a cell each; all others share cell 0
    counts: tuple[tuple[int, ...], ...] = ()  # [stretches, cells]

    def count(self, values: np.ndarray, stretches: int = 1) -> np.ndarray:
        """Returns [stretches, cells]: how many of the [rows] `values` are in each cell. NaN is in none."""
        cells = np.searchsorted(self.edges, values, "right")
        width = len(self.edges) + len(self.top) + 1
        for cell, hashed in enumerate(self.top, 1):
            cells[values == np.uint64(hashed)] = cell
        places = np.arange(len(values)) * stretches // max(len(values), 1) * width + cells
        return np.bincount(places[values == values], minlength=stretches * width).reshape(stretches, width)


class Auc(Record):
    """An unweighted AUC, with its sampling variance and the rows that it was measured on."""

    value: float
    variance: float
    rows: int
    clicks: int


class Baseline(StoredRecord):
    """What the monitor and the leak check know about a bundle's held-out rows. It lies in the bundle."""

    FILE: ClassVar[str] = "baseline.json"

    signals: tuple[Signal, ...]
    auc: Auc | None  # the main task's, on the test rows, and unweighted since requests have no weights
    other_aucs: dict[str, Auc] = Field(default_factory=dict)  # of the other tasks, by label


def measure_baseline(bundle: Bundle, split: Path) -> Baseline:
    """Measures the baseline on a sample of the validation and test rows.

    Training rows are left out, since the model knows their ids better than it will know those of new rows.
    """
    data, parts = SplitSummary.read(split), [_sample(split, part) for part in ("validation", "test")]
    table = compact(pa.concat_tables(parts))
    is_test = np.arange(len(table)) >= len(parts[0])
    if data.time:
        order = np.argsort(table[data.time.key].to_numpy(), kind="stable")
        table, is_test = table.take(order), is_test[order]
    scored = ScoredTable.of(bundle, bundle.as_requests(table))
    auc, *others = (
        measure_auc(stored_labels(table, task.label)[is_test], scored.scores[is_test, number])
        for number, task in enumerate(data.tasks)
    )
    other_aucs = {task.name: other for task, other in zip(data.other_tasks, others, strict=True) if other}
    return Baseline(signals=fit_signals(read_signals(bundle, scored)), auc=auc, other_aucs=other_aucs)


def read_signals(bundle: Bundle, scored: ScoredTable) -> dict[tuple[str, Kind], np.ndarray]:
    """Returns every signal's [rows] values, by the column's name and the kind of signal.

    A signal holds floats, with NaN where it does not apply to a row, or uint64 hashes of ids. Live
    features have no signals, since counts and ages move on by their nature.
    """
    features, found = bundle.features, dict[tuple[str, Kind], np.ndarray]()
    for column in (column for column in features.variable_columns if not column.live):
        signals = type_of(column).drift_signals(whole(scored.table[column.key]))
        found |= {(column.name, kind): values for kind, values in signals.items()}
    for vector, scaled in zip(features.vectors, features.vector_columns(scored.inputs.dense), strict=True):
        # Vectors from another embedding model lie far from the training rows' mean, whatever their norms.
        is_null = found[vector.column.name, "nulls"] > 0
        found[vector.column.name, "distances"] = np.where(
            is_null, np.nan, round_coarsely(np.linalg.norm(scaled, axis=1))
        )
    for number, feature in enumerate(features.sparse):
        if (unknown := features.coders[feature.coder].unknown).stop and not feature.columns[0].live:
            ids, offsets = scored.inputs.sparse(number)
            before = np.append(0, np.cumsum((unknown.start <= ids) & (ids < unknown.stop)))
            with np.errstate(invalid="ignore"):
                found[feature.name, "unknown ids"] = np.diff(before[offsets]) / np.diff(offsets)
    names = [SCORE, *(output.name for output in bundle.signature.outputs[1:])]
    scores = _scores_at_fixed_time(bundle, scored).T.astype(float)
    return found | {(name, "scores"): values for name, values in zip(names, scores, strict=True)}


def _scores_at_fixed_time(bundle: Bundle, scored: ScoredTable) -> np.ndarray:
    """Returns the scores as if all rows had one hour and weekday, and no live features.

    Otherwise every night would be drift, and so would counts that grow.
    """
    features, inputs = bundle.features, scored.inputs
    is_timed = [one.columns[0].role == "calendar" or bool(one.columns[0].live) for one in features.sparse]
    if not (any(is_timed) or bundle.live):
        return scored.scores
    dense, ids = inputs.dense.copy(), inputs.ids.copy()
    dense[:, [number for number, feature in enumerate(features.dense) if feature.column.live]] = 0
    ids[:, np.flatnonzero(is_timed[: ids.shape[1]])] = FIRST
    empty = Bags.from_lengths(np.empty(0, np.int32), np.zeros(len(inputs), np.int64))
    bags = (empty if timed else own for own, timed in zip(inputs.bags, is_timed[ids.shape[1] :], strict=True))
    return bundle.score(Inputs(dense, ids, tuple(bags)))


def fit_signals(found: dict[tuple[str, Kind], np.ndarray]) -> tuple[Signal, ...]:
    """Chooses the cells of each signal that `read_signals` gave, and counts its rows by stretch and cell."""
    signals = []
    for (column, kind), values in found.items():
        if values.dtype == np.uint64:
            signal = Signal(column=column, kind=kind, top=_recurring(values))
        else:
            signal = Signal(column=column, kind=kind, edges=_edges(values[values == values]))
        counted = signal.count(values, min(STRETCHES, len(values)))
        signals.append(signal.model_copy(update={"counts": tuple(map(tuple, counted.tolist()))}))
    return tuple(signals)


def measure_auc(labels: np.ndarray, scores: np.ndarray) -> Auc | None:
    """Returns the AUC of the rows whose label is not NO_LABEL, or None if those are all of one class.

    Both arrays are [rows], in the order of time. The variance is DeLong's, from each row's contribution to
    the AUC, or from each stretch's contribution if that gives a larger variance.
    """
    labels, scores = labels[labels != NO_LABEL], scores[labels != NO_LABEL]
    classes = [labels == value for value in (0, 1)]
    if not all(in_class.any() for in_class in classes):
        return None
    non_clicks, clicks = (in_class / in_class.sum(dtype=float) for in_class in classes)
    _, ranks = np.unique(scores, return_inverse=True)
    tied_non_clicks, tied_clicks = np.bincount(ranks, non_clicks), np.bincount(ranks, clicks)
    below = (np.cumsum(tied_non_clicks) - tied_non_clicks / 2)[ranks]
    above = (1 - np.cumsum(tied_clicks) + tied_clicks / 2)[ranks]
    auc = float(clicks @ below)
    parts = clicks * (below - auc) + non_clicks * (above - auc)
    stretches = np.bincount(np.arange(len(parts)) * STRETCHES // len(parts), parts)
    variance = max(parts @ parts, stretches @ stretches * STRETCHES / (STRETCHES - 1))
    return Auc(value=auc, variance=float(variance), rows=len(labels), clicks=int(np.count_nonzero(clicks)))


def _recurring(hashes: np.ndarray) -> tuple[int, ...]:
    """Returns the commonest ids that occur in many stretches. A user with one long session may not return."""
    ids, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    pairs = np.unique(places * STRETCHES + np.arange(len(places)) * STRETCHES // len(places))
    is_spread = np.bincount(pairs // STRETCHES, minlength=len(ids)) >= STRETCHES // 4
    kept = np.flatnonzero(is_spread & (counts >= MIN_SHARE * len(hashes)))
    return tuple(ids[kept[np.argsort(-counts[kept], kind="stable")[:TOP_VALUES]]].tolist())


def _edges(values: np.ndarray) -> tuple[float, ...]:
    """Returns the deciles. A value that many rows share gets its own cell, so that a move from it shows."""
    if not len(values):
        return ()
    edges = np.unique(np.quantile(values, np.arange(1, QUANTILES) / QUANTILES, method="lower"))
    common = [edge for edge in edges if (values == edge).mean() >= 1 / QUANTILES]
    return tuple(np.union1d(edges, np.nextafter(common, np.inf)).tolist())


def _sample(split: Path, part: Part) -> pa.Table:
    """Samples a part as runs of consecutive rows from all over it, since a window is such a run too."""
    paths = partitions(split, part)
    chosen = np.unique(np.linspace(0, len(paths) - 1, PART_PARTITIONS).round().astype(int))
    tables, rows = [read_narrowed(paths[number]) for number in chosen], PART_ROWS // len(chosen)
    return pa.concat_tables([compact(widened(table[-rows:])) for table in tables])
