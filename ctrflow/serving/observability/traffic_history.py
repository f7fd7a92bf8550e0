"""A model's traffic over time, in SQLite files that outlast its servers.

Each machine writes a file of its own, so that several can share a folder without waiting for each other's
locks. Counts are added up when they are written, once for each length of interval. So a plot of a month reads
no more rows than a plot of an hour, and the files stop growing.
"""

import socket
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from ctrflow.environment import home
from ctrflow.errors import CtrflowError
from ctrflow.serving.observability.traffic import Answer, Counts, Traffic

MINUTE, HOUR, DAY = 60, 3600, 86_400
# The lengths of the intervals, and for how long the counts of each are kept. Both are in seconds.
KEPT = {MINUTE: 2 * DAY, 15 * MINUTE: 2 * DAY, 2 * HOUR: 8 * DAY, 8 * HOUR: 31 * DAY}
_ANSWERS, _LATENCIES, _SCORES = "answers", "latencies", "scores"
# `number` is a status or a latency's bin. `text` is an answer's detail or a version. Only scores have `sum`.
_CREATE = """CREATE TABLE IF NOT EXISTS counts (
    step INTEGER, start INTEGER, kind TEXT, number INTEGER, text TEXT, count INTEGER, sum REAL,
    PRIMARY KEY (step, start, kind, number, text)
) WITHOUT ROWID"""
_ADD = """INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET count = count + excluded.count, sum = sum + excluded.sum"""
_READ = "SELECT start, kind, number, text, count, sum FROM counts WHERE step = ? AND start >= ?"


class TrafficHistory:
    """The traffic of the model `name`, under `folder` or else under CTRFLOW_HOME/traffic.

    Times are in seconds since 1970. A file that cannot be read or written raises `CtrflowError`.
    """

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.folder = (folder or home() / "traffic") / name

    @property
    def exists(self) -> bool:
        """Whether any server has recorded traffic here."""
        return bool(self._files())

    def add(self, counts: Counts, when: float) -> None:
        """Adds counts to the intervals that hold the time `when`, and deletes those that have expired."""
        rows = [
            *((_ANSWERS, *answer, count, 0) for answer, count in counts.answers.items()),
            *((_LATENCIES, number, "", count, 0) for number, count in counts.latencies.items()),
            *((_SCORES, 0, v, count, counts.score_sums[v]) for v, count in counts.scored_rows.items()),
        ]
        path = self.folder / f"{quote(socket.gethostname(), '')}.sqlite"
        with _naming(path, "written"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path)) as database, database:
                database.execute(_CREATE)
                for step, kept in KEPT.items():
                    database.executemany(_ADD, [(step, int(when // step * step), *row) for row in rows])
                    database.execute("DELETE FROM counts WHERE step = ? AND start < ?", (step, when - kept))

    def forget_old_machines(self) -> None:
        """Deletes the files in which everything has expired. A new container has a new name."""
        for path in self._files():
            with _naming(path, "deleted"):
                if path.stat().st_mtime < time.time() - max(KEPT.values()):
                    path.unlink(missing_ok=True)

    def intervals(self, step: int, since: float) -> dict[int, Counts]:
        """Returns the counts of all machines by their interval's start, from the interval that holds `since`.

        `step` is one of the lengths in `KEPT`. An interval without traffic is left out.
        """
        found: defaultdict[int, Counts] = defaultdict(Counts)
        for path in self._files():
            with _naming(path, "read"), closing(sqlite3.connect(path)) as database:
                if not database.execute("PRAGMA table_info(counts)").fetchall():
                    continue  # its server is only creating it
                rows = database.execute(_READ, (step, since // step * step)).fetchall()
            for start, kind, number, text, count, total in rows:
                if kind == _ANSWERS:
                    found[start].answers[Answer(number, text)] += count
                elif kind == _LATENCIES:
                    found[start].latencies[number] += count
                elif kind == _SCORES:
                    found[start].add_scores(text, count, total)
        return dict(sorted(found.items()))

    def summary(self, since: float) -> Traffic:
        """Sums up the traffic from the start of the minute that holds `since`, at most two days ago."""
        start = datetime.fromtimestamp(since // MINUTE * MINUTE, UTC)
        return Traffic.of(Counts.total(self.intervals(MINUTE, since).values()), start, datetime.now(UTC))

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.sqlite"))


@contextmanager
def _naming(path: Path, done: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        # SQLite raises its base class for a damaged file, and subclasses for a lock or a full disk.
        remedy = " Delete it." * (type(error) is sqlite3.DatabaseError)
        cause = getattr(error, "strerror", None) or error
        raise CtrflowError(f"The traffic history {path} cannot be {done}: {cause}.{remedy}") from error
