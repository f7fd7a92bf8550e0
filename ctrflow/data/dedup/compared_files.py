"""The files whose rows are compared with each other, and how those files and rows are numbered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.incremental.ingest_log import IngestedFile, Past


class CurrentFile(NamedTuple):
    """A log file that this run has read."""

    key: str  # see `Source.key`
    place: str  # its path or URL
    rows: int
    times: tuple[float, float] | None  # its earliest and its latest time, in seconds
    in_table: bool = False  # whether it is a `TablePart`
    is_query: bool = False  # whether it is a `QueryResult`


class ComparedFiles:
    """The *ingested* files, whose rows a model was trained on, followed by the *current* files of this run.

    A file's *number* is its index in that order, and a row's *position* counts through all the files. An
    ingested file stands for its trained rows only. The arrays have one entry for each file.
    """

    def __init__(self, current: Sequence[CurrentFile], history: Past | None, identity: Identity) -> None:
        self.ingested = _entries_in_reach(history, current, identity) if history else []
        self.current = current
        self.first_current = len(self.ingested)  # the number of the first current file
        self.places = [entry.place for entry in self.ingested] + [file.place for file in current]

        rows = [entry.trained for entry in self.ingested] + [file.rows for file in current]
        self.ends = np.cumsum(rows)  # the position after each file's last row
        self.starts = self.ends - rows
        self.rows = int(self.ends[-1])
        self.first_current_row = int(self.starts[self.first_current])

        known, present = (history.entries, history.present) if history else ({}, {})
        # Whether it is a current file that the ingest log does not know.
        self.is_new = np.array([False] * len(self.ingested) + [file.key not in known for file in current])
        # Whether it is an ingested file that has been deleted or overwritten.
        self.is_gone = np.array(
            [entry.key not in present for entry in self.ingested] + [False] * len(current)
        )

        # Whether it is a current part of a table, which may have taken over the rows of files that are gone.
        self.in_table = np.array([False] * len(self.ingested) + [file.in_table for file in current])
        self.has_times = identity.time is not None

    def __len__(self) -> int:
        return len(self.places)

    def positions(self, number: int) -> slice:
        """Returns the positions of one file's rows."""
        return slice(self.starts[number], self.ends[number])


def _entries_in_reach(
    history: Past, current: Sequence[CurrentFile], identity: Identity
) -> list[IngestedFile]:
    """Returns the entries that still have their hashes, and whose rows a current file may hold."""
    names = {name for file in current for name in (file.key, file.place)}
    spans = np.array([file.times for file in current if file.times]).reshape(-1, 2)

    def may_share_times(entry: IngestedFile) -> bool:
        if not (identity.time and entry.times):
            return bool(entry.trained)
        return bool(((spans[:, 0] <= entry.times[1]) & (entry.times[0] <= spans[:, 1])).any())

    hashed = (entry for entry in history.ingest_log.entries if entry.start is not None)
    return [entry for entry in hashed if entry.key in names or entry.place in names or may_share_times(entry)]
