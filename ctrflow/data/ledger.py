"""Which rows of which files a model has been trained on, so that none is lost and none is learnt twice.

A file is known by its bytes, so renaming it changes nothing. Its trained rows are known by their hashes,
so they are also recognised in a file that took its place: see `Sieve`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.identity import mix, row_hashes
from ctrflow.records import Record, StoredRecord

HASHES = "trained-rows.npy"
# Of the newest files, at 8 bytes each. Files with rows still to train on always keep theirs.
REMEMBERED_ROWS = 1 << 25


class Entry(Record):
    key: str  # of its bytes
    place: str
    trained: int  # of its rows, whichever file they were in then
    held_out: int  # read, and not trained on yet
    start: int | None = None  # of its sorted hashes, unless they are forgotten
    times: tuple[float, float] | None = None  # the first and last of the trained rows
    is_gone: bool = False

    def spanning(self, rows: pa.Table, time: Column | None) -> "Entry":
        if time is None:
            return self
        times = np.append(rows[time.key].to_numpy(), self.times or [])
        return self.model_copy(update={"times": (float(times.min()), float(times.max()))})


class Ledger(StoredRecord):
    FILE: ClassVar[str] = "ledger.json"

    columns: tuple[Column, ...]  # that tell rows apart, with the time. The label may yet be corrected
    time: Column | None
    entries: tuple[Entry, ...]  # oldest first

    def identify(self, rows: pa.Table) -> np.ndarray:
        hashes = row_hashes(rows, self.columns)
        return mix(hashes, rows[self.time.key].to_numpy().view(np.uint64)) if self.time else hashes


class Repeats(StoredRecord):
    """The trained rows that a split left out. Each file's hashes lie beside this, as `<key>.npy`."""

    FILE: ClassVar[str] = "repeats.json"

    files: dict[str, Entry] = {}  # noqa: RUF012 (pydantic copies defaults)
    absorbed: tuple[str, ...] = ()  # the keys of files that are gone, and whose trained rows all came again


@dataclass(frozen=True)
class Past:
    """What the model that is being continued has learnt from."""

    model: str  # its bundle's digest
    folder: Path  # that holds its ledger
    tuned_until: float | None
    present: Mapping[str, str] = field(default_factory=dict)  # the places of today's files, by key
    unfinished: frozenset[str] = frozenset()  # the places of those that are still being written

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.read(self.folder)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.ledger.entries}

    @cached_property
    def displaced(self) -> list[Entry]:
        """Of files that are gone, or that are now elsewhere while another has their name."""
        keys = {place: key for key, place in self.present.items()}
        entries = self.ledger.entries
        return [e for e in entries if e.key not in self.present or keys.get(e.place, e.key) != e.key]

    def hashes(self, entry: Entry) -> np.ndarray:
        if entry.start is None or not entry.trained:
            return np.empty(0, np.uint64)
        return np.load(self.folder / HASHES, mmap_mode="r")[entry.start : entry.start + entry.trained]


def write_ledger(
    folder: Path, read: Ledger, train: Iterator[pa.Table], past: Past | None, split: Path
) -> None:
    """`read` has an entry for each file of `split`, whose `train` rows come in the same order."""
    earlier, present = (past.entries, past.present) if past else ({}, {})
    repeats = Repeats.read(split) if past else Repeats()
    # Of copies of one file, the one with the most trained rows stands for all.
    own = {e.key: number for number, e in sorted(enumerate(read.entries), key=lambda pair: pair[1].trained)}
    entries = {
        key: entry.model_copy(update={"is_gone": key not in present, "place": present.get(key, entry.place)})
        for key, entry in earlier.items()
        if key not in own and key not in repeats.absorbed
    }
    for entry in (read.entries[number] for number in sorted(own.values())):
        before = repeats.files.get(entry.key)
        totals = {"trained": entry.trained + before.trained, "times": before.times} if before else {}
        entries[entry.key] = entry.model_copy(update=totals)
    starts = _starts([entry for key, entry in entries.items() if key in own or entry.start is not None])
    with (folder / HASHES).open("wb") as file:
        shape = (sum(entries[key].trained for key in starts),)
        np.lib.format.write_array_header_1_0(file, {"descr": "<u8", "fortran_order": False, "shape": shape})
        header = file.tell()

        def store(key: str, hashes: np.ndarray) -> None:
            file.seek(header + 8 * starts[key])
            file.write(hashes.data)

        for key in starts.keys() - own.keys():
            assert past
            store(key, past.hashes(earlier[key]))
        for number, tables in enumerate(_by_file(train, [entry.trained for entry in read.entries])):
            key = read.entries[number].key
            pieces = [np.load(split / f"{key}.npy") if key in repeats.files else np.empty(0, np.uint64)]
            is_stored = key in starts and own[key] == number
            for table in tables:
                entries[key] = entries[key].spanning(table, read.time)
                pieces += [read.identify(table)] if is_stored else []
            if is_stored:
                store(key, np.sort(np.concatenate(pieces)))
    placed = (entry.model_copy(update={"start": starts.get(key)}) for key, entry in entries.items())
    read.model_copy(update={"entries": tuple(placed)}).write(folder)


def _starts(entries: Sequence[Entry]) -> dict[str, int]:
    """Where the hashes of each entry that keeps them go."""
    starts, size = {}, 0
    for entry in reversed(entries):
        if (entry.held_out and not entry.is_gone) or size < REMEMBERED_ROWS:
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
