"""Which rows of which files a model has been trained on, so that none is lost and none is learnt twice.

A file is known by its bytes, so renaming it changes nothing. Its trained rows are known by their identities,
so dedup.py also finds them in any other file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.runs import UNKNOWN_LABEL
from ctrflow.data.values.columns import Column
from ctrflow.records import Record, StoredRecord

HASHES, LABELS = "trained-rows.npy", "trained-labels.npy"
RELABELLED = "relabelled.npy"  # in a split: the places in the earlier ledger's LABELS that it corrected
# Of the newest files, at 9 bytes each. Files with rows still to train on always keep theirs.
REMEMBERED_ROWS = 1 << 25


class IngestedFile(Record):
    key: str  # of its bytes
    place: str
    trained: int  # its rows that were learnt from it, or from an earlier file that it continues
    held_out: int  # read, and not trained on yet
    copies: int = 0  # left out, since another file had them too. They may not have been trained on yet
    start: int | None = None  # of its sorted hashes, unless they are forgotten
    times: tuple[float, float] | None = None  # the first and last of the trained rows
    is_gone: bool = False
    # The count of its rows and the sum of their hashes, by which a file that begins with them is known.
    checksum: tuple[int, int] | None = None

    @property
    def is_unfinished(self) -> bool:
        """Whether the next retrain must read its file again."""
        return bool(self.held_out or self.copies)

    def spanning(self, rows: pa.Table, time: Column | None) -> "IngestedFile":
        if time is None:
            return self
        times = np.append(rows[time.key].to_numpy(), self.times or [])
        return self.model_copy(update={"times": (float(times.min()), float(times.max()))})


class IngestLog(StoredRecord):
    FILE: ClassVar[str] = "ledger.json"
    FORMAT: ClassVar[int] = 2  # 1 has no labels, checksums or data.id

    columns: tuple[Column, ...]  # that tell rows apart, with the time
    time: Column | None
    declared: Identity | None = None  # by data.id, which then tells them apart instead
    entries: tuple[IngestedFile, ...]  # oldest first

    @property
    def identity(self) -> Identity:
        return self.declared or Identity(columns=self.columns, time=self.time)


class IngestedRows(StoredRecord):
    """What a split adds to the ledger. It lies in the split's folder."""

    FILE: ClassVar[str] = "reading.json"

    ledger: IngestLog  # with an entry for each file, in order, that counts only this split's rows
    continued: tuple[str | None, ...]  # for each file, the key of the earlier entry that it takes over


@dataclass(frozen=True)
class Past:
    """What a model has learnt from."""

    model: str  # its bundle's digest
    folder: Path  # that holds its ledger
    tuned_until: float | None
    present: Mapping[str, str] = field(default_factory=dict)  # the places of today's files, by key
    unfinished: frozenset[str] = frozenset()  # the places of those that are still being written

    @cached_property
    def ledger(self) -> IngestLog:
        return IngestLog.read(self.folder)

    @cached_property
    def entries(self) -> dict[str, IngestedFile]:
        return {entry.key: entry for entry in self.ledger.entries}

    @cached_property
    def by_place(self) -> dict[str, list[IngestedFile]]:
        """The entries of the files that have had each name, newest first."""
        found: dict[str, list[IngestedFile]] = {}
        for entry in reversed(self.ledger.entries):
            found.setdefault(entry.place, []).append(entry)
        return found

    def hashes(self, entry: IngestedFile) -> np.ndarray:
        return self._stored(HASHES, entry, np.uint64)

    def labels(self, entry: IngestedFile) -> np.ndarray:
        if not (self.folder / LABELS).exists():
            return np.broadcast_to(np.uint8(UNKNOWN_LABEL), len(self.hashes(entry)))
        return self._stored(LABELS, entry, np.uint8)

    def has_trained(self, rows: pa.Table) -> np.ndarray:
        """Whether the model was trained on a row of the same identity, as far as the ledger remembers."""
        hashes, found = self.ledger.identity.of(rows), np.zeros(len(rows), bool)
        for known in filter(len, map(self.hashes, self.ledger.entries)):
            found |= known[np.minimum(np.searchsorted(known, hashes), len(known) - 1)] == hashes
        return found

    def _stored(self, name: str, entry: IngestedFile, kind: type) -> np.ndarray:
        if entry.start is None or not entry.trained:
            return np.empty(0, kind)
        return np.load(self.folder / name, mmap_mode="r")[entry.start : entry.start + entry.trained]


def write_ingest_log(
    folder: Path,
    split: Path,
    train: Iterator[pa.Table],
    label: Column,
    places: Sequence[str],
    past: Past | None,
) -> None:
    """The ledger of `past`, with the `train` rows of `split` added. `places` name the split's files."""
    reading, (earlier, present) = IngestedRows.read(split), (past.entries, past.present) if past else ({}, {})
    read, firsts = reading.ledger, dict[str, int]()  # of files with the same bytes, the first has the rows
    for number, entry in enumerate(read.entries):
        firsts.setdefault(entry.key, number)
    inherited = {key: earlier.get(reading.continued[number] or "") for key, number in firsts.items()}
    entries = {
        key: entry.model_copy(update={"is_gone": key not in present, "place": present.get(key, entry.place)})
        for key, entry in earlier.items()
        if key not in firsts and key not in reading.continued
    }
    for key, number in firsts.items():
        entry, before = read.entries[number], inherited[key]
        totals = {"trained": entry.trained + before.trained, "times": before.times} if before else {}
        entries[key] = entry.model_copy(update={"place": places[number], **totals})
    starts = _starts([entry for key, entry in entries.items() if key in firsts or entry.start is not None])
    size, relabelled = sum(entries[key].trained for key in starts), np.load(split / RELABELLED)
    for name, kind in ((HASHES, np.uint64), (LABELS, np.uint8)):
        np.lib.format.open_memmap(folder / name, "w+", kind, (size,))

    def remembered(entry: IngestedFile) -> tuple[np.ndarray, np.ndarray]:
        assert past
        labels, start = np.array(past.labels(entry)), entry.start or 0
        labels[relabelled[(start <= relabelled) & (relabelled < start + len(labels))] - start] ^= 1
        return past.hashes(entry), labels

    def store(key: str, hashes: np.ndarray, labels: np.ndarray) -> None:
        order = np.argsort(hashes, kind="stable")
        for name, values in ((HASHES, hashes), (LABELS, labels)) if len(order) else ():
            np.load(folder / name, mmap_mode="r+")[starts[key] : starts[key] + len(order)] = values[order]

    for key in starts.keys() - firsts.keys():
        store(key, *remembered(earlier[key]))
    for entry, tables in zip(read.entries, _by_file(train, [e.trained for e in read.entries]), strict=True):
        key, before = entry.key, inherited[entry.key]
        pieces = [remembered(before)] if before else []
        for table in tables:
            entries[key] = entries[key].spanning(table, read.time)
            pieces += [(read.identity.of(table), table[label.key].to_numpy())] if key in starts else []
        if key in starts and pieces and entry is read.entries[firsts[key]]:
            store(key, *map(np.concatenate, zip(*pieces, strict=True)))
    placed = (entry.model_copy(update={"start": starts.get(key)}) for key, entry in entries.items())
    read.model_copy(update={"entries": tuple(placed)}).write(folder)


def _starts(entries: Sequence[IngestedFile]) -> dict[str, int]:
    """Where the hashes of each entry that keeps them go."""
    starts, size = {}, 0
    for entry in reversed(entries):
        if (entry.is_unfinished and not entry.is_gone) or size < REMEMBERED_ROWS:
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
