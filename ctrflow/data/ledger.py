"""Which rows of which files a model has been trained on, so that none is lost and none is learnt twice.

A file is known by its bytes, so renaming it changes nothing. Its trained rows are known by their hashes,
so they are also recognised in a file that took its place: one that was appended to, or written again.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.identity import mix, row_hashes
from ctrflow.data.locations import tell_once
from ctrflow.records import Record, StoredRecord

HASHES = "trained-rows.npy"
# Of the newest files, at 8 bytes each. Files with rows still to train on always keep theirs.
REMEMBERED_ROWS = 1 << 25


class Entry(Record):
    key: str  # of its bytes
    place: str
    trained: int  # while they were in this version of the file
    held_out: int  # read, and not trained on yet
    start: int | None = None  # of its sorted hashes, unless they are forgotten
    times: tuple[float, float] | None = None  # the first and last of the trained rows
    is_gone: bool = False


class Ledger(StoredRecord):
    FILE: ClassVar[str] = "ledger.json"

    columns: tuple[Column, ...]  # that tell rows apart, with the time. The label may yet be corrected
    time: Column | None
    entries: tuple[Entry, ...]  # oldest first

    def identify(self, rows: pa.Table) -> np.ndarray:
        hashes = row_hashes(rows, self.columns)
        return mix(hashes, rows[self.time.key].to_numpy().view(np.uint64)) if self.time else hashes


@dataclass(frozen=True)
class Past:
    """What the model that is being continued has learnt from."""

    model: str  # its bundle's digest
    folder: Path  # that holds its ledger
    tuned_until: float | None
    present: Mapping[str, str] = field(default_factory=dict)  # the places of today's files, by key

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.read(self.folder)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.ledger.entries}

    @cached_property
    def gone(self) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.key not in self.present]

    def hashes(self, entry: Entry) -> np.ndarray:
        if entry.start is None or not entry.trained:
            return np.empty(0, np.uint64)
        return np.load(self.folder / HASHES, mmap_mode="r")[entry.start : entry.start + entry.trained]


class Sieve:
    """Takes the trained rows out of one reading of the files. Equal rows cannot be told apart, so they are
    counted: if n copies were trained on, the first n that come are those.
    """

    def __init__(self, past: Past) -> None:
        self._past = past
        self._met: dict[str, np.ndarray] = {}  # for each entry: at the first of equal hashes, how many came
        self.rows = 0  # that it took out

    def untrained(self, key: str, place: str, rows: pa.Table) -> np.ndarray:
        """A mask of the next rows of this file."""
        kept, hashes, ledger = np.ones(len(rows), bool), None, self._past.ledger
        for entry in self._candidates(key, place, rows):
            if entry.start is not None:
                hashes = ledger.identify(rows) if hashes is None else hashes
                left = np.flatnonzero(kept)
                kept[left[self._claim(entry, hashes[left])]] = False
            elif entry.place == place:
                times = rows[ledger.time.key].to_numpy() if ledger.time else 0
                first, last = entry.times or (0, 0)
                kept &= (times < first) | (times > last)
                tell_once(
                    f"{place} has changed, and is too old for its rows to be told apart. Those "
                    f"{'in its earlier span of time ' * bool(entry.times)}are taken to be trained on"
                )
        self.rows += int((~kept).sum())
        return kept

    def carried(self, keys: Collection[str]) -> int:
        """About how many of the rows that passed were held out last time, and so are no news."""
        replaced = (e for e in self._past.gone if not e.is_gone and self._met.get(e.key, np.zeros(0)).any())
        again = (self._past.entries[key] for key in keys if key in self._past.entries)
        return sum(entry.held_out for entry in (*again, *replaced))

    def _candidates(self, key: str, place: str, rows: pa.Table) -> Iterator[Entry]:
        """The file's own entry, and those that it may have replaced. Without a time, equal rows are common
        in any log, so only a file of the same name counts.
        """
        past, time = self._past, self._past.ledger.time
        times = rows[time.key].to_numpy() if time else np.zeros(1)
        first, last = times.min(), times.max()
        for entry in (*filter(None, [past.entries.get(key)]), *past.gone):
            is_near = (
                entry.times[0] <= last and first <= entry.times[1] if entry.times else entry.place == place
            )
            if entry.trained and (is_near or entry.key == key):
                yield entry

    def _claim(self, entry: Entry, hashes: np.ndarray) -> np.ndarray:
        """The positions of those that the entry was trained on."""
        known, order = self._past.hashes(entry), np.argsort(hashes, kind="stable")
        met, hashes = self._met.setdefault(entry.key, np.zeros(len(known) + 1, np.uint32)), hashes[order]
        first = np.searchsorted(known, hashes)
        earlier = np.arange(len(hashes)) - np.searchsorted(hashes, hashes) + met[first]
        is_trained = earlier < np.searchsorted(known, hashes, "right") - first
        np.add.at(met, first[is_trained], 1)
        return order[is_trained]


def write_ledger(folder: Path, read: Ledger, train: Iterator[pa.Table], past: Past | None) -> None:
    """`read` has an entry for each file of a split, whose `train` rows come in the same order."""
    earlier, present = (past.entries, past.present) if past else ({}, {})
    entries = {
        key: entry.model_copy(update={"is_gone": key not in present, "place": present.get(key, entry.place)})
        for key, entry in earlier.items()
    }
    # Of copies of one file, the one with the most trained rows stands for all.
    own = {e.key: number for number, e in sorted(enumerate(read.entries), key=lambda pair: pair[1].trained)}
    for entry in (read.entries[number] for number in sorted(own.values())):
        before = entries.pop(entry.key, None)
        totals = {"trained": entry.trained + before.trained, "times": before.times} if before else {}
        entries[entry.key] = entry.model_copy(update=totals)
    starts = _starts(
        [e for e in entries.values() if e.key not in earlier or earlier[e.key].start is not None]
    )
    with (folder / HASHES).open("wb") as file:
        shape = (sum(entries[key].trained for key in starts),)
        np.lib.format.write_array_header_1_0(file, {"descr": "<u8", "fortran_order": False, "shape": shape})
        header = file.tell()

        def store(key: str, pieces: list[np.ndarray]) -> None:
            hashes = past.hashes(earlier[key]) if past and key in earlier else np.empty(0, np.uint64)
            file.seek(header + 8 * starts[key])
            file.write((np.sort(np.concatenate([hashes, *pieces])) if pieces else hashes).data)

        for key in starts.keys() - own.keys():
            store(key, [])
        for number, tables in enumerate(_by_file(train, [entry.trained for entry in read.entries])):
            key, pieces = read.entries[number].key, []
            is_stored = key in starts and own[key] == number
            for table in tables:
                entries[key] = _spanning(entries[key], table, read.time)
                pieces += [read.identify(table)] if is_stored else []
            if is_stored:
                store(key, pieces)
    placed = (entry.model_copy(update={"start": starts.get(key)}) for key, entry in entries.items())
    read.model_copy(update={"entries": tuple(placed)}).write(folder)


def _starts(entries: Sequence[Entry]) -> dict[str, int]:
    """Where the hashes of each entry that keeps them go."""
    unfinished = {entry.place for entry in entries if entry.held_out and not entry.is_gone}
    starts, size = {}, 0
    for entry in reversed(entries):
        if entry.place in unfinished or size < REMEMBERED_ROWS:
            starts[entry.key], size = size, size + entry.trained
    return starts


def _by_file(tables: Iterator[pa.Table], sizes: Sequence[int]) -> Iterator[Iterator[pa.Table]]:
    """Each must be used up before the next."""
    rest = pa.table({})

    def take(size: int) -> Iterator[pa.Table]:
        nonlocal rest
        while size:
            rest = rest if len(rest) else next(tables)
            piece, rest = rest[:size], rest[size:]
            size -= len(piece)
            yield piece

    return map(take, sizes)


def _spanning(entry: Entry, rows: pa.Table, time: Column | None) -> Entry:
    if time is None:
        return entry
    times = np.append(rows[time.key].to_numpy(), entry.times or [])
    return entry.model_copy(update={"times": (float(times.min()), float(times.max()))})
