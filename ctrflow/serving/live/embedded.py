"""The embedded store: one SQLite file, which the processes of one machine share."""

import secrets
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from ctrflow.environment import make_private_folder
from ctrflow.errors import refuse_newer_format
from ctrflow.serving.live.store import PAGE_BYTES, Entry, Marks, Notes, StoreDown

FORMAT = 1
WRITE_SECONDS = 10  # how long a writer waits for another. Readers never wait

_TABLES = f"""
    pragma journal_mode = wal;
    begin immediate;
    create table marks (identity text, head integer, urgent integer, trimmed integer, newest real);
    create table log (position integer primary key, key text unique, data blob);
    create table notes (kind text, name text, data blob, primary key (kind, name));
    insert into marks values ('{{identity}}', 0, 0, 0, 0);
    pragma user_version = {FORMAT};
    commit;
"""


class EmbeddedStore:
    """A `Store` in the SQLite file at `path`, which is created at the first use."""

    def __init__(self, path: Path) -> None:
        self._path, self._threads = path, threading.local()

    def __str__(self) -> str:
        return str(self._path)

    @contextmanager
    def _database(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """Yields this thread's connection. With `writes`, the block is one transaction."""
        try:
            if not hasattr(self._threads, "connection"):
                self._threads.connection = self._connect()
            with (connection := self._threads.connection):
                if writes:
                    connection.execute("begin immediate")
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise StoreDown(f"The store {self} cannot be used: {error}.") from error

    def _connect(self) -> sqlite3.Connection:
        make_private_folder(self._path.parent)
        connection = sqlite3.connect(self._path, timeout=WRITE_SECONDS, isolation_level=None)
        with FileLock(self._path.with_suffix(".lock")):
            if not (version := connection.execute("pragma user_version").fetchone()[0]):
                connection.executescript(_TABLES.format(identity=secrets.token_hex(8)))
        refuse_newer_format(self._path, version, FORMAT)
        connection.executescript("pragma synchronous = full; pragma secure_delete = on")
        return connection

    def marks(self) -> Marks:
        with self._database() as database:
            return Marks(*database.execute("select * from marks").fetchall()[0])

    def append(
        self,
        data: bytes,
        newest: float,
        notes: Mapping[str, Notes] = {},
        is_urgent: bool = True,
        key: str = "",
    ) -> None:
        with self._database(writes=True) as database:
            _set_notes(database, notes)
            if database.execute("select 1 from log where key = ?", (key,)).fetchall():
                return
            database.execute("update marks set head = head + ?, newest = max(newest, ?)", (len(data), newest))
            database.execute("update marks set urgent = head where ?", (is_urgent,))
            database.execute("insert into log select head, ?, ? from marks", (key or None, data))

    def read(self, after: int) -> list[Entry]:
        entries, query = list[Entry](), "select position, data from log where position > ? order by position"
        with self._database() as database, closing(database.execute(query, (after,))) as rows:
            for row in rows:
                entries.append(Entry(*row))
                if entries[-1].position >= entries[0].position + PAGE_BYTES:
                    break
        return entries

    def replace(self, entry: Entry) -> None:
        with self._database(writes=True) as database:
            database.execute("update log set data = ? where position = ?", (entry.data, entry.position))

    def trim(self, until: int) -> None:
        with self._database(writes=True) as database:
            database.execute("delete from log where position <= ?", (until,))
            database.execute("update marks set trimmed = max(trimmed, ?)", (until,))

    def notes(self, group: str) -> dict[str, bytes]:
        with self._database() as database:
            return dict(database.execute("select name, data from notes where kind = ?", (group,)))

    def write_notes(self, notes: Mapping[str, Notes], clear: str | None = None) -> None:
        with self._database(writes=True) as database:
            database.execute("delete from notes where kind = ?", (clear,))
            _set_notes(database, notes)

    def purge(self) -> None:
        with self._database() as database:
            database.execute("pragma wal_checkpoint(truncate)").fetchall()


def _set_notes(database: sqlite3.Connection, notes: Mapping[str, Notes]) -> None:
    rows = ((group, name, data) for group, named in notes.items() for name, data in named.items())
    database.executemany("insert or replace into notes values (?, ?, ?)", rows)
