"""Finding the rows of a log file that the store has already, as after a merge or a second export."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.overlaps import MAX_AMBIGUOUS_SHARE, certain_overlaps
from ctrflow.data.dedup.runs import find_runs
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.tables.part import TablePart
from ctrflow.data.sources.tables.query import QueryResult
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.tasks import label_matrix, with_labels
from ctrflow.data.values.columns import Column
from ctrflow.errors import TransientError
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import Events
from ctrflow.features.live.state.hash_index import HashIndex, with_room
from ctrflow.serving.live.entries import Kind
from ctrflow.serving.live.fed_rows import FED_ROW, FedRows, days_of
from ctrflow.serving.live.store import Notes


class Unfed(NamedTuple):
    """Checked rows that the store lacks."""

    kind: Kind
    table: pa.Table
    notes: dict[str, Notes]  # to be stored with them


class CopyFilter(Protocol):
    """Leaves the copies out of one file."""

    def unfed(self, table: pa.Table, start: int) -> list[Unfed]:
        """Returns what is new in the checked rows from the file's row `start` on. Rows must come in order."""


def row_identities(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Returns a uint64 for each checked row: the hash of those of the columns that the table has."""
    present = [column for column in columns if column.key in table.column_names]
    return Identity.of_ids(present, next((c for c in present if c.role == "time"), None)).of(table)


class AllClicks:
    """The `CopyFilter` for a click file, which leaves nothing out, since a row counts only one click."""

    def unfed(self, table: pa.Table, start: int) -> list[Unfed]:
        return [Unfed("clicks", table, {})]


class CopiesById:
    """The `CopyFilter` for a log with `data.id`. Of a row that was fed before, only a new click is fed."""

    def __init__(self, fed: FedRows, definitions: Definitions) -> None:
        self._fed, self._definitions, self._days = fed, definitions, set[int]()
        self._ids, self._clicks = HashIndex(), np.zeros(0, np.uint16)  # of the rows that have been fed

    def unfed(self, table: pa.Table, start: int) -> list[Unfed]:
        definitions = self._definitions
        days = days_of(table[definitions.time.key].to_numpy())
        unread = set(np.unique(days).tolist()) - self._days
        self._days |= unread
        self._note(self._fed.read(unread))

        rows = _as_fed_rows(Events.of_rows(compact(table), definitions).ids, table, definitions)
        is_new, new_clicks = self._note(rows)
        bits, labels = _present_labels(table, definitions)
        table = with_labels(table, labels, (new_clicks[:, None] >> bits & 1).astype(np.int8))
        chosen: dict[Kind, np.ndarray] = {"rows": is_new, "corrections": ~is_new & (new_clicks > 0)}
        return [
            Unfed(kind, table.filter(is_chosen), self._fed.as_notes(rows[is_chosen], days[is_chosen]))
            for kind, is_chosen in chosen.items()
            if is_chosen.any()
        ]

    def _note(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Notes FED_ROWs. Returns whether each id is new, and the bits of the clicks that are new.

        Copies among these very rows count as new. They share an entry, so every server recognises them.
        """
        known, numbers = len(self._ids), self._ids.add(rows["hash"])
        self._clicks = with_room(self._clicks, len(self._ids))
        new_clicks = rows["clicks"] & ~self._clicks[numbers]
        clicked = np.flatnonzero(new_clicks)
        np.bitwise_or.at(self._clicks, numbers[clicked], new_clicks[clicked])
        return numbers >= known, new_clicks


class CopiesByEvidence:
    """The `CopyFilter` for a log without `data.id`, in which equal rows may be different rows.

    They are taken for copies only on the evidence that training asks for: many more of them than chance
    explains, with labels that agree. A query's result needs no such evidence, since it repeats every row that
    it gave before. Nor does a table's data file, if the stored rows seldom repeat or include all of its rows.

    `tables` are all the checked rows of `file`, and `columns` are those by which rows are compared.
    """

    def __init__(
        self,
        fed: FedRows,
        definitions: Definitions,
        columns: Sequence[Column],
        tables: Iterable[pa.Table],
        file: DataFile,
    ) -> None:
        self._fed, self._definitions = fed, definitions
        self._values = [column for column in columns if column.role != "label"]
        pieces, days = [np.zeros(0, FED_ROW)], set[int]()
        for table in filter(len, tables):
            pieces.append(_as_fed_rows(row_identities(table, self._values), table, definitions))
            days.update(np.unique(days_of(table[definitions.time.key].to_numpy())).tolist())
        self._rows = np.concatenate(pieces)
        self._is_copy = _find_copies(fed.read(days), self._rows, file)

    def unfed(self, table: pa.Table, start: int) -> list[Unfed]:
        rows, is_new = self._rows[start : start + len(table)], ~self._is_copy[start : start + len(table)]
        if not np.array_equal(rows["hash"], row_identities(table, self._values)):
            raise TransientError("A log file changed while it was being fed. Run `ctrflow ingest` again.")
        if not is_new.any():
            return []
        days = days_of(table[self._definitions.time.key].to_numpy())
        return [Unfed("rows", table.filter(is_new), self._fed.as_notes(rows[is_new], days[is_new]))]


def _present_labels(table: pa.Table, definitions: Definitions) -> tuple[np.ndarray, list[Column]]:
    """Returns the bit in a FED_ROW's `clicks`, and the column, of each label that the table has."""
    bits = [bit for bit, label in enumerate(definitions.labels) if label.key in table.column_names]
    return np.array(bits, np.int64), [definitions.labels[bit] for bit in bits]


def _as_fed_rows(hashes: np.ndarray, table: pa.Table, definitions: Definitions) -> np.ndarray:
    bits, labels = _present_labels(table, definitions)
    rows = np.zeros(len(table), FED_ROW)
    rows["hash"], rows["clicks"] = hashes, (label_matrix(table, labels) == 1) @ (1 << bits)
    return rows


def _find_copies(stored: np.ndarray, new: np.ndarray, file: DataFile) -> np.ndarray:
    """Returns whether each of the `new` FED_ROWs of `file` is a copy of one of the `stored` ones."""
    is_copy = np.zeros(len(new), bool)
    if not (len(stored) and len(new)):
        return is_copy
    rows = np.concatenate([stored, new])
    order = np.argsort(rows["hash"], kind="stable")
    hashes, labels, is_new = rows["hash"][order], rows["clicks"][order] & 1, order >= len(stored)
    # Among equal rows the stored ones come first, and each of them stands for one of the new ones.
    old, fresh = hashes[~is_new], hashes[is_new]
    repeats = np.arange(len(fresh)) - fresh.searchsorted(fresh)
    stored_equals = old.searchsorted(fresh, "right") - old.searchsorted(fresh)
    is_copy[order[is_new] - len(stored)] = repeats < stored_equals
    are_unique = np.count_nonzero(old[1:] == old[:-1]) <= MAX_AMBIGUOUS_SHARE * len(old)
    if isinstance(file, QueryResult) or (isinstance(file, TablePart) and (are_unique or is_copy.all())):
        return is_copy
    return is_copy & bool(list(certain_overlaps(find_runs(hashes, is_new.astype(int), labels)[0], 2)))
