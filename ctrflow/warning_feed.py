"""How the processes that `ctrflow up` starts hand it their warnings, which it shows on its console.

`ctrflow up` names a file in the environment of each service. ctrflow's processes there, such as flow runs and
a model server's workers, append each warning to that file as one JSON string on a line. This is private.
"""

import json
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

FEED_VARIABLE = "_CTRFLOW_WARNING_FEED"
MAX_FEED_BYTES = 1 << 20


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(record.getMessage())


@cache
def feed_warnings_to_up() -> None:
    """Copy ctrflow's warnings and errors to the feed from now on, if `ctrflow up` started this process."""
    if path := os.environ.get(FEED_VARIABLE):
        handler = logging.FileHandler(path, delay=True)
        handler.setLevel(logging.WARNING)
        handler.setFormatter(_JsonFormatter())
        logging.getLogger("ctrflow").addHandler(handler)


class WarningFeed:
    """Reads the warnings that are appended to the file at `path` after this object is made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> list[str]:
        """Return the warnings since the last call, and empty the file if it has grown large."""
        warnings = []
        with suppress(OSError), self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < self._offset:  # someone has emptied the file
                self._offset = 0
            file.seek(self._offset)
            lines, end, unfinished = file.read().rpartition(b"\n")
            self._offset += len(lines + end)
            for line in lines.splitlines():
                with suppress(ValueError):  # a full disk or a kill has cut the line short
                    warnings.append(json.loads(line))
            if self._offset > MAX_FEED_BYTES and not unfinished:
                self._offset = file.truncate(0)
        return warnings
