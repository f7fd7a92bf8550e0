"""Metrics for each value of a column, since a model can be good on the whole and poor for one country."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.splitting.assignment import show_time
from ctrflow.data.storage.dictionaries import counts, positions, whole
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import quote
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.records import Record

MAX_VALUES = 30  # the most values of a column that get a slice each; the rarer ones share one slice
RANGES = 10  # a column of numbers with more values than that is cut into this many ranges
MAX_COUNTED = 100_000  # how many ids keep their counts while the commonest are being found
MAX_SCORES = 1 << 14  # each slice's AUC is exact up to this many distinct scores

Kind = Literal["value", "other", "null"]


class Slice(Record):
    """The metrics of the rows that have one value in a column, any of its rarer values, or a null."""

    kind: Kind
    value: str | None  # the value or the range of numbers, or None for the kinds `other` and `null`
    rows: int
    clicks: int
    click_rate: float
    mean_score: float
    logloss: float
    auc: float | None
    note: str | None  # why there is no AUC

    @property
    def label(self) -> str:
        """The slice's name in reports and plots."""
        return _label(self.kind, self.value)


class ColumnSlices(Record):
    """The slices of one column that have any rows."""

    column: str
    slices: tuple[Slice, ...]


class Slicer:
    """Decides the slices of one column, and puts rows into them.

    `names` has each slice's kind and value. A row with a bag is in the slice of every id in that bag.
    """

    def __init__(self, column: Column, tables: Iterable[pa.Table]) -> None:
        """Chooses the slices from `tables`, which are the checked rows that will be sliced."""
        cells = (whole(table[column.key]) for table in tables)
        self.column = column
        self._cut = _Ids(cells) if type_of(column).holds_ids else _Numbers(cells, column)
        self.names: list[tuple[Kind, str | None]] = [("value", name) for name in self._cut.names]
        self.names += [("other", None), ("null", None)]

    @property
    def labels(self) -> list[str]:
        """Each slice's name in reports."""
        return [_label(*name) for name in self.names]

    def members(self, table: pa.Table) -> np.ndarray:
        """Returns [slices, rows] bool: whether each row is in each slice."""
        member = np.zeros((len(self.names), len(table)), bool)
        member[self._cut.place(whole(table[self.column.key]))] = True
        member[-1] = ~member.any(axis=0)
        return member


class SliceBoards:
    """A scoreboard for each slice of one column."""

    def __init__(self, column: Column, tables: Iterable[pa.Table]) -> None:
        """Chooses the slices from `tables`, which are the checked rows that will be added."""
        self._slicer = Slicer(column, tables)
        self._boards = [Scoreboard(MAX_SCORES) for _ in self._slicer.names]

    def add(self, table: pa.Table, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        """Adds a batch of checked rows to their slices. The arrays are [rows]."""
        for board, rows in zip(self._boards, self._slicer.members(table), strict=True):
            if rows.any():
                board.add(labels[rows], scores[rows], weights[rows])

    def result(self) -> ColumnSlices:
        """Returns the metrics of each slice that has any rows."""
        named = zip(self._slicer.names, self._boards, strict=True)
        slices = tuple(_describe(kind, value, board) for (kind, value), board in named if board.rows)
        return ColumnSlices(column=self._slicer.column.name, slices=slices)


class _Ids:
    """Slices a column of ids. The commonest ids have a slice each, and all others share the next slice."""

    def __init__(self, pieces: Iterable[pa.Array]) -> None:
        seen = pa.table([pa.array([], pa.string()), pa.array([], pa.int64())], ["id", "rows"])
        for ids in map(_flat, pieces):
            both = pa.concat_tables([seen, pa.table([ids.dictionary, counts(ids)], seen.column_names)])
            seen = both.group_by("id").aggregate([("rows", "sum")]).select(["id", "rows_sum"])
            seen = seen.rename_columns(both.column_names)
            seen = seen.sort_by([("rows", "descending"), ("id", "ascending")])[:MAX_COUNTED]
        self.names: list[str] = seen["id"][:MAX_VALUES].to_pylist()

    def place(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs of a slice and a row in it, as two arrays. Nulls and empty bags are left out."""
        ids, rows = _flat(cells), np.arange(len(cells))
        if pa.types.is_list(cells.type):
            rows = rows.repeat(pc.list_value_length(cells).to_numpy())
        of_id = pc.index_in(ids.dictionary, pa.array(self.names, pa.string())).fill_null(len(self.names))
        known = np.asarray(ids.is_valid())
        return of_id.to_numpy()[positions(ids)[known]], rows[known]


class _Numbers:
    """Slices a column of numbers: by value if there are few, and otherwise into ranges of equal rows."""

    def __init__(self, pieces: Iterable[pa.Array], column: Column) -> None:
        histogram = Histogram()
        for cells in pieces:
            histogram.add(cells.drop_null().to_numpy())
        starts = histogram.starts
        is_few = histogram.is_exact and len(starts) <= MAX_VALUES
        if not is_few:
            ranks = histogram.before * RANGES // histogram.counts.sum()
            starts = starts[np.unique(ranks, return_index=True)[1]]
        self._starts = starts
        shown = _show(starts, column, 15 if is_few else 6)
        ends = [*(f"to under {text}" for text in shown[1:]), "or more"]
        self.names = shown if is_few else [f"{text} {end}" for text, end in zip(shown, ends, strict=True)]

    def place(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs of a slice and a row in it, as two arrays. Nulls are left out."""
        slices = np.searchsorted(self._starts, cells.drop_null().to_numpy(), "right") - 1
        return slices, np.flatnonzero(np.asarray(cells.is_valid()))


def _label(kind: Kind, value: str | None) -> str:
    """Returns a slice's name. Values are in quotes, so that the text "null" differs from a null."""
    return {"other": "all others", "null": "null"}.get(kind) or quote(value, 48)


def _flat(cells: pa.Array) -> pa.DictionaryArray:
    return cells.flatten() if pa.types.is_list(cells.type) else cells


def _show(numbers: np.ndarray, column: Column, digits: int) -> list[str]:
    """Formats numbers or times, with more than `digits` digits if that is needed to tell them apart."""
    forms = [[f"{number:.{count}g}" for number in numbers] for count in (digits, 15, 17)]
    if column.role in ("time", "calendar"):
        forms.insert(0, [show_time(number) for number in numbers])
    return next(texts for texts in forms if len(set(texts)) == len(texts))


def _describe(kind: Kind, value: str | None, board: Scoreboard) -> Slice:
    return Slice(
        kind=kind,
        value=value,
        rows=board.rows,
        clicks=board.clicks,
        click_rate=board.click_rate(),
        mean_score=board.mean_score(),
        logloss=board.log_loss(),
        auc=board.auc() if board.has_both_classes else None,
        note=None if board.has_both_classes else f"no AUC: {'only' if board.clicks else 'no'} clicks",
    )
