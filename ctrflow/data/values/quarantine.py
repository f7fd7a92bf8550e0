"""What happens to a bad row: it stops the run, or it is counted and written down with its reason."""

import json
from collections.abc import Mapping
from typing import TextIO

from ctrflow.errors import InputError

QUARANTINE = "quarantine.jsonl"

BadRow = tuple[InputError, Mapping[str, object] | str]


class Quarantine:
    """Sets up to `limit` bad rows aside, and writes each to `out` as a line of JSON."""

    def __init__(self, limit: int = 0, out: TextIO | None = None) -> None:
        self.limit, self._out = limit, out
        self.rows = 0  # how many bad rows were added
        self.first: InputError | None = None  # the first bad row's error
        self._known: set[tuple[str | None, int | None]] = set()  # a side table may be read twice

    def add(self, error: InputError, raw: Mapping[str, object] | str) -> None:
        """Records the bad row that `error` locates, and raises InputError if that is one too many.

        `raw` is the row's cells, or its text if it could not be cut into cells.
        """
        if (error.file, error.row) in self._known:
            return
        self._known.add((error.file, error.row))
        self.rows, self.first = self.rows + 1, self.first or error
        if not self.limit:
            raise error
        if self.rows > self.limit:
            raise InputError(
                f"More rows are bad than the {self.limit:,} that data.max_bad_rows allows. "
                f"The first is {self.first} The last is {error}"
            )
        if self._out:
            location = {"file": error.file, "row": error.row, "column": error.column}
            entry = location | {"cause": error.explanation(), "raw": raw}
            self._out.write(json.dumps(entry, default=_as_text) + "\n")


class HeldRows(Quarantine):
    """Holds the bad rows that a thread finds, so that the real quarantine gets all rows in their order."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._held: list[BadRow] = []

    def add(self, error: InputError, raw: Mapping[str, object] | str) -> None:
        self._held.append((error, raw))
        super().add(error, raw)

    def take(self) -> list[BadRow]:
        """Returns the arguments of each `add` since the last call."""
        held, self._held = self._held, []
        return held


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
