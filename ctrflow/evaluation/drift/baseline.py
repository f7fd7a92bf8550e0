"""What a model's held-out rows looked like to it, in a form that newer rows can be compared with.

A signal puts each row in one of a few cells. The baseline counts those in stretches of neighbouring rows,
since rows of one session or hour are alike, and how much stretches differ says what chance alone can do.
"""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.dictionaries import compact, whole
from ctrflow.data.storage.partitions import read_table
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.operators.coder import FIRST
from ctrflow.records import Record, StoredRecord

STRETCHES, PART_ROWS, PART_PARTITIONS = 32, 25_000, 16
QUANTILES, TOP_VALUES, MIN_SHARE = 10, 20, 0.02
SCORE = "score"

Kind = Literal["values", "nulls", "unknown ids", "lengths", "scores"]


class Scored(NamedTuple):
    """Rows as a bundle sees them."""

    table: pa.Table  # with its side tables' columns
    inputs: Inputs
    scores: np.ndarray

    @classmethod
    def of(cls, bundle: Bundle, table: pa.Table) -> "Scored":
        table = bundle._with_side_columns(table)
        inputs = bundle._encoder.encode(table)
        return cls(table, inputs, bundle._score(inputs))


class Signal(Record):
    column: str  # or SCORE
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


def measure_baseline(bundle: Bundle, split: Path) -> Baseline:
    """Not of the training rows, whose ids the model knows better than it will know any others."""
    data, parts = SplitSummary.read(split), [_sample(split, part) for part in ("validation", "test")]
    table = compact(pa.concat_tables(parts))
    is_test = np.arange(len(table)) >= len(parts[0])
    if data.time:
        order = np.argsort(table[data.time.key].to_numpy(), kind="stable")
        table, is_test = table.take(order), is_test[order]
    scored = Scored.of(bundle, bundle._as_requests(table))
    auc = measure_auc(data.labels(table)[is_test], scored.scores[is_test])
    return Baseline(signals=fit_signals(read_signals(bundle, scored)), auc=auc)


def read_signals(bundle: Bundle, scored: Scored) -> dict[tuple[str, Kind], np.ndarray]:
    """A value for each row: a number, NaN if the signal does not apply to it, or an id's hash."""
    features, found = bundle._features, dict[tuple[str, Kind], np.ndarray]()
    for column in features.columns:
        cells = whole(scored.table[column.key])
        if column.role == "multi_hot":
            found[column.name, "lengths"] = np.diff(cells.offsets.to_numpy()).astype(float)
            continue
        found[column.name, "nulls"] = cells.is_null().to_numpy(zero_copy_only=False).astype(float)
        if column.role == "dense":
            found[column.name, "values"] = np.asarray(cells.cast(pa.float32()).fill_null(np.nan), float)
        elif column.role == "categorical":  # the hour or the weekday of a time is bound to change
            found[column.name, "values"] = row_hashes(scored.table, [column])
    for number, feature in enumerate(features.sparse):
        if (unknown := features.coders[feature.coder].unknown).stop:
            ids, offsets = scored.inputs.sparse(number)
            before = np.append(0, np.cumsum((unknown.start <= ids) & (ids < unknown.stop)))
            with np.errstate(invalid="ignore"):
                found[feature.name, "unknown ids"] = np.diff(before[offsets]) / np.diff(offsets)
    return found | {(SCORE, "scores"): _timeless(bundle, scored).astype(float)}


def _timeless(bundle: Bundle, scored: Scored) -> np.ndarray:
    """The scores as if all rows were of one hour and weekday, or every night would look like drift."""
    features, ids = bundle._features, scored.inputs.ids.copy()
    clocks = [n for n, feature in enumerate(features.sparse) if feature.columns[0].role == "calendar"]
    ids[:, clocks] = FIRST
    return bundle._score(replace(scored.inputs, ids=ids)) if clocks else scored.scores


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
    """Its variance is DeLong's, from each row's part in the AUC, or if that is larger, each stretch's."""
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
