"""The hashes of the rows that files have fed to the store, by which their copies in other files are known.

They are notes in the store, in one group for each day of the rows' times. So they outlast the log's entries,
and a file is compared only with the rows of its own days.
"""

import secrets
from collections.abc import Iterable

import numpy as np

from ctrflow.data.incremental.ingest_log import REMEMBERED_ROWS
from ctrflow.serving.live.store import Notes, Store

# `clicks` has one bit for each label, and the lowest is the main label's.
FED_ROW = np.dtype([("hash", "<u8"), ("clicks", "<u2")])
_DAYS = "fed days"  # the group with the number of remembered rows for each day
_KEPT_DAYS = 2  # this many of the newest days are remembered, however many rows they have


def days_of(seconds: np.ndarray) -> np.ndarray:
    """Returns the day since 1970 of each time."""
    return np.asarray(seconds // 86_400, np.int64)


class FedRows:
    """The remembered rows in one store. Make a new one for each file."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes = {int(day): int(size) for day, size in store.notes(_DAYS).items() if size}

    def read(self, days: Iterable[int]) -> np.ndarray:
        """Returns the FED_ROWs of these days."""
        notes = (self._store.notes(_group(day)) for day in days if day in self._sizes)
        return np.frombuffer(b"".join(note for named in notes for note in named.values()), FED_ROW)

    def as_notes(self, rows: np.ndarray, days: np.ndarray) -> dict[str, Notes]:
        """Returns the notes that remember these FED_ROWs. Store them together with the rows' entry."""
        order, name = np.argsort(days), secrets.token_hex(8)
        distinct, starts = np.unique(days[order], return_index=True)
        notes: dict[str, Notes] = {}
        for day, some in zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=True):
            notes[_group(day)] = {name: some.tobytes()}
            self._sizes[day] = self._sizes.get(day, 0) + len(some)
        return notes | {_DAYS: {str(day): str(self._sizes[day]).encode() for day in distinct.tolist()}}

    def forget_old_days(self) -> None:
        """Deletes the oldest days, until no more rows are remembered than a training remembers."""
        total = sum(self._sizes.values())
        for day in sorted(self._sizes)[:-_KEPT_DAYS]:
            if total > REMEMBERED_ROWS:
                total -= self._sizes.pop(day)
                self._store.write_notes({_DAYS: {str(day): b""}}, clear=_group(day))


def _group(day: int) -> str:
    return f"fed rows {day}"
