"""The interface of the store: a log of entries, and a few groups of named notes beside it."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from ctrflow.config.schema import STORE_SCHEMES
from ctrflow.environment import home
from ctrflow.errors import InputError, TransientError

STORE = "CTRFLOW_STORE"  # the variable that names the store in place of serving.store, with any password
PAGE_BYTES = 2 << 20  # `Store.read` returns about this much at a time

Notes = Mapping[str, bytes]  # the notes of one group, by their names


class StoreDown(TransientError):
    """The store cannot be reached or written to."""


class Marks(NamedTuple):
    """Where a store's log stands. An entry's *position* is the count of bytes appended up to its end."""

    identity: str  # a random text, which changes only if the store loses its data
    head: int  # the position of the last entry
    urgent: int  # the position of the last entry that a request for the present could see when it came
    trimmed: int  # the entries up to this position have been deleted
    newest: float  # the newest time of any row that was not in the future, in seconds since 1970, or 0


class Entry(NamedTuple):
    """One entry of the log."""

    position: int
    data: bytes


class Store(Protocol):
    """One model's store. Threads may share it. Each method is atomic, and may raise StoreDown."""

    def marks(self) -> Marks:
        """Returns where the log stands. This is quick, and gives up quickly."""

    def append(
        self,
        data: bytes,
        newest: float,
        notes: Mapping[str, Notes] = {},
        is_urgent: bool = True,
        key: str = "",
    ) -> None:
        """Appends an entry whose rows reach the time `newest`, and sets these notes with it.

        When this returns, the entry is on disk. It is not urgent if the lag still hides all its events.
        If the log still has an entry that was appended with the same `key`, no entry is added.
        """

    def read(self, after: int) -> list[Entry]:
        """Returns the next entries after a position: about PAGE_BYTES of them, and none only at the head."""

    def replace(self, entry: Entry) -> None:
        """Overwrites an entry's data, unless the entry has been trimmed. Its position stays."""

    def trim(self, until: int) -> None:
        """Deletes the entries up to a position."""

    def notes(self, group: str) -> dict[str, bytes]:
        """Returns a group's notes by their names."""

    def write_notes(self, notes: Mapping[str, Notes], clear: str | None = None) -> None:
        """Deletes the group `clear`, and then sets these notes."""

    def purge(self) -> None:
        """Removes what was deleted or overwritten from the store's files too."""


def read_entries(store: Store, until: int) -> Iterator[Entry]:
    """Yields the entries that the store keeps, up to a position."""
    position = 0
    while position < until and (entries := store.read(position)):
        yield from (entry for entry in entries if entry.position <= until)
        position = entries[-1].position


def open_store(model: str, url: str | None) -> Store:
    """Returns the store of the model with this name, without connecting. `url` is that of serving.store."""
    if not (url := store_url(url)):
        from ctrflow.serving.live.embedded import EmbeddedStore

        return EmbeddedStore(home() / "live" / f"{model}.sqlite")
    from ctrflow.serving.live.valkey import ValkeyStore

    return ValkeyStore(url, model)


def store_url(configured: str | None) -> str | None:
    """Returns the store's URL, or None for the embedded store. The environment wins over the config."""
    if (url := os.environ.get(STORE, "").strip() or configured) and not url.startswith(STORE_SCHEMES):
        raise InputError(f"{STORE} must be a URL such as redis://host:6379.")
    return url
