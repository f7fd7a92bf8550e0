"""What a model's held-out rows looked like to it, in a form that newer rows can be compared with.

A signal puts each row in one of a few cells. The baseline counts those in stretches of neighbouring rows,
since rows of one session or hour are alike, and how much stretches differ says what chance alone can do.
"""

from dataclasses import replace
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
from ctrflow.data.storage.partitions import read_table
from ctrflow.data.tasks import NO_LABEL, stored_labels
from ctrflow.data.types import type_of
from ctrflow.data.types.base import DriftKind
from ctrflow.data.types.vector import coarse
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.operators.coder import FIRST
from ctrflow.records import Record, StoredRecord

STRETCHES, PART_ROWS, PART_PARTITIONS = 32, 25_000, 16
QUANTILES, TOP_VALUES, MIN_SHARE = 10, 20, 0.02

Kind = DriftKind | Literal["unknown ids", "distances", "scores"]


class Scored(NamedTuple):
    """Rows as a bundle sees them."""

    table: pa.Table  # with its side tables' columns
    inputs: Inputs
    scores: np.ndarray  # [rows, tasks]

    @classmethod
    def of(cls, bundle: Bundle, table: pa.Table) -> "Scored":
        table = bundle.with_side_columns(table)
        inputs = bundle.encoder.encode(table)
        return cls(table, inputs, bundle.score(inputs))


class Signal(Record):
    column: str  # or the name of an output
    kind: Kind
    edges: tuple[float, ...] = ()  # between the cells of numbers
    top: tuple[int, ...] = ()  # the hashes of the ids that have a cell each. The rest share the first
    counts: tuple[tuple[int, ...], ...] = ()  # [stretches, cells]

    def count(self, values: np.ndarray, stretches: int = 1) -> np.ndarray:
        """NaN counts nowhere."""
        cells, width = np.searchsorted(self.edges, values, "right"), len(self.edges) + len(self.top) + 1
        for cell, hashed in enumerate(self.top, 1):
            cells[values == np.uint64(hashed)] = cell
        places = np.arange(len(values)) * stretches // max(len(values), 1) * width + cells
        return np.bincount(places[values == values], minlength=stretches * width).reshape(stretches, width)


class Auc(Record):
    value: float
    variance: float
    rows: int
    clicks: int


class Baseline(StoredRecord):
    FILE: ClassVar[str] = "baseline.json"

    signals: tuple[Signal, ...]
    auc: Auc | None  # on the test rows alone, without weights, which requests lack
    other_aucs: dict[str, Auc] = Field(default_factory=dict)  # of the other tasks, by label


def measure_baseline(bundle: Bundle, split: Path) -> Baseline:
    """Not of the training rows, whose ids the model knows better than it will know any others."""
    data, parts = SplitSummary.read(split), [_sample(split, part) for part in ("validation", "test")]
    table = compact(pa.concat_tables(parts))
    is_test = np.arange(len(table)) >= len(parts[0])
    if data.time:
        order = np.argsort(table[data.time.key].to_numpy(), kind="stable")
        table, is_test = table.take(order), is_test[order]
    scored = Scored.of(bundle, bundle.as_requests(table))
    auc, *others = (
        measure_auc(stored_labels(table, task.label)[is_test], scored.scores[is_test, number])
        for number, task in enumerate(data.tasks)
    )
    other_aucs = {task.name: own for task, own in zip(data.other_tasks, others, strict=True) if own}
    return Baseline(signals=fit_signals(read_signals(bundle, scored)), auc=auc, other_aucs=other_aucs)


def read_signals(bundle: Bundle, scored: Scored) -> dict[tuple[str, Kind], np.ndarray]:
    """A value for each row: a number, NaN if the signal does not apply to it, or an id's hash."""
    features, found = bundle.features, dict[tuple[str, Kind], np.ndarray]()
    for column in features.columns:
        signals = type_of(column).drift_signals(whole(scored.table[column.key]))
        found |= {(column.name, kind): values for kind, values in signals.items()}
    for vector, scaled in zip(features.vectors, features.vector_columns(scored.inputs.dense), strict=True):
        # Vectors from another embedding model lie far from the training rows' mean, whatever their norms.
        is_null = found[vector.column.name, "nulls"] > 0
        found[vector.column.name, "distances"] = np.where(
            is_null, np.nan, coarse(np.linalg.norm(scaled, axis=1))
        )
    for number, feature in enumerate(features.sparse):
        if (unknown := features.coders[feature.coder].unknown).stop:
            ids, offsets = scored.inputs.sparse(number)
            before = np.append(0, np.cumsum((unknown.start <= ids) & (ids < unknown.stop)))
            with np.errstate(invalid="ignore"):
                found[feature.name, "unknown ids"] = np.diff(before[offsets]) / np.diff(offsets)
    names = [SCORE, *(output.name for output in bundle.signature.outputs[1:])]
    return found | {
        (name, "scores"): own
        for name, own in zip(names, _timeless(bundle, scored).T.astype(float), strict=True)
    }


def _timeless(bundle: Bundle, scored: Scored) -> np.ndarray:
    """The scores as if all rows were of one hour and weekday, or every night would look like drift."""
    features, ids = bundle.features, scored.inputs.ids.copy()
    clocks = [n for n, feature in enumerate(features.sparse) if feature.columns[0].role == "calendar"]
    ids[:, clocks] = FIRST
    return bundle.score(replace(scored.inputs, ids=ids)) if clocks else scored.scores


def fit_signals(found: dict[tuple[str, Kind], np.ndarray]) -> tuple[Signal, ...]:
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
    """The AUC of the rows whose label is not NO_LABEL, or None if they are all of one class.

    Its variance is DeLong's, from each row's part in the AUC, or if that is larger, from each stretch's.
    """
    labels, scores = labels[labels != NO_LABEL], scores[labels != NO_LABEL]
    classes = [labels == value for value in (0, 1)]
    if not all(own.any() for own in classes):
        return None
    others, clicks = (own / own.sum(dtype=float) for own in classes)
    _, ranks = np.unique(scores, return_inverse=True)
    tied_others, tied_clicks = np.bincount(ranks, others), np.bincount(ranks, clicks)
    below = (np.cumsum(tied_others) - tied_others / 2)[ranks]
    above = (1 - np.cumsum(tied_clicks) + tied_clicks / 2)[ranks]
    auc = float(clicks @ below)
    parts = clicks * (below - auc) + others * (above - auc)
    stretches = np.bincount(np.arange(len(parts)) * STRETCHES // len(parts), parts)
    variance = max(parts @ parts, stretches @ stretches * STRETCHES / (STRETCHES - 1))
    return Auc(value=auc, variance=float(variance), rows=len(labels), clicks=int(np.count_nonzero(clicks)))


def _recurring(hashes: np.ndarray) -> tuple[int, ...]:
    """The commonest ids that are all over the rows. A user with one long session will not be back."""
    ids, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    pairs = np.unique(places * STRETCHES + np.arange(len(places)) * STRETCHES // len(places))
    is_spread = np.bincount(pairs // STRETCHES, minlength=len(ids)) >= STRETCHES // 4
    kept = np.flatnonzero(is_spread & (counts >= MIN_SHARE * len(hashes)))
    return tuple(ids[kept[np.argsort(-counts[kept], kind="stable")[:TOP_VALUES]]].tolist())


def _edges(values: np.ndarray) -> tuple[float, ...]:
    """Deciles. A value that many rows share gets a cell of its own, so that a move from it shows."""
    if not len(values):
        return ()
    edges = np.unique(np.quantile(values, np.arange(1, QUANTILES) / QUANTILES, method="lower"))
    common = [edge for edge in edges if (values == edge).mean() >= 1 / QUANTILES]
    return tuple(np.union1d(edges, np.nextafter(common, np.inf)).tolist())


def _sample(split: Path, part: Part) -> pa.Table:
    """Runs of neighbouring rows, as a window of newer rows is one, from all over the part."""
    paths = partitions(split, part)
    chosen = np.unique(np.linspace(0, len(paths) - 1, PART_PARTITIONS).round().astype(int))
    tables, rows = [read_table(paths[number]) for number in chosen], PART_ROWS // len(chosen)
    return pa.concat_tables([compact(table[-rows:]) for table in tables])
