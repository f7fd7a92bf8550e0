"""What happens to a bad row: it stops the run, or is written down with its reason and counted."""

import json
from collections.abc import Mapping
from typing import TextIO

from ctrflow.errors import InputError

QUARANTINE = "quarantine.jsonl"


class Quarantine:
    def __init__(self, limit: int = 0, out: TextIO | None = None) -> None:
        self.limit, self.rows, self._out = limit, 0, out
        self.first = ""
        self._known: set[tuple[str, int]] = set()  # a side table may be read twice

    def add(
        self, source: str, row: int, column: str | None, cause: str, raw: Mapping[str, object] | str
    ) -> None:
        """`raw` is the row's cells, or its text if it could not be cut into cells."""
        if (source, row) in self._known:
            return
        self._known.add((source, row))
        fault = f"{source}, row {row}{f', column {column}' if column else ''}: {cause}"
        self.rows, self.first = self.rows + 1, self.first or fault
        if not self.limit:
            raise InputError(fault)
        if self.rows > self.limit:
            raise InputError(
                f"More rows are bad than the {self.limit:,} that data.max_bad_rows allows. "
                f"The first is {self.first} The last is {fault}"
            )
        if self._out:
            entry = {"file": source, "row": row, "column": column, "cause": cause, "raw": raw}
            self._out.write(json.dumps(entry, default=_as_text) + "\n")


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
