"""The ingest log, which records the rows that a model was trained on, so that none is lost or learnt twice.

A file is known by its bytes, so renaming it changes nothing. Trained rows are known by their identities, so
`ctrflow.data.dedup` also finds them in any other file.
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
from ctrflow.data.tasks import label_matrix
from ctrflow.data.values.columns import Column
from ctrflow.memory_maps import new_mapped
from ctrflow.records import Record, StoredRecord
from ctrflow.threads import in_threads

HASHES, LABELS = "trained-rows.npy", "trained-labels.npy"  # a uint64 and a uint8 for each trained row
# With several labels: a `label_matrix` of those after the main one. A retrain's split has it too, corrected.
OTHER_LABELS = "trained-other-labels.npy"
RELABELLED = "relabelled.npy"  # in a split's folder: the indices in the earlier LABELS that it corrected
# About this many rows of the newest files keep their hashes, at 8 bytes each and 1 for each label. So do
# all the files that still have rows to train on.
REMEMBERED_ROWS = 1 << 25
_SORTED_AT_ONCE = 1 << 14  # the hashes in one call to NumPy's sort, unless a file has millions


class IngestedFile(Record):
    """The ingest log's entry for one log file."""

    key: str  # see `Source.key`
    place: str  # its path or URL
    trained: int  # rows that were learnt from this file, or from an earlier file that it continues
    held_out: int  # rows that were read, but not trained on yet
    copies: int = 0  # rows left out since another file had them too, which may not be trained on yet
    start: int | None = None  # where its sorted hashes begin in HASHES, or None if they were dropped
    times: tuple[float, float] | None = None  # the earliest and the latest time of the trained rows
    is_gone: bool = False  # whether the file has been deleted or overwritten
    # The count of its rows and the sum of their hashes, by which a file that begins with them is known.
    checksum: tuple[int, int] | None = None
    in_table: bool = False  # whether it is a `TablePart`
    span: tuple[float, float] | None = None  # like `times`, but of all its rows

    @property
    def is_unfinished(self) -> bool:
        """Whether the next retrain must read the file again."""
        return bool(self.held_out or self.copies)

    def with_times_of(self, rows: pa.Table, time: Column | None) -> "IngestedFile":
        """Returns this entry, with its `times` widened to cover those of `rows`."""
        if time is None:
            return self
        times = np.append(rows[time.key].to_numpy(), self.times or [])
        return self.model_copy(update={"times": (float(times.min()), float(times.max()))})


class IngestLog(StoredRecord):
    """An entry for each file that a model or its ancestors have read. HASHES and LABELS lie beside it."""

    FILE: ClassVar[str] = "ledger.json"
    FORMAT: ClassVar[int] = 2  # 1 has no labels, checksums or data.id

    columns: tuple[Column, ...]  # the columns that, with the time, tell rows apart
    time: Column | None
    declared: Identity | None = None  # the identity from data.id, which is used instead if it is set
    entries: tuple[IngestedFile, ...]  # oldest first

    @property
    def identity(self) -> Identity:
        """What makes two rows the same row. The stored hashes were made with this identity."""
        return self.declared or Identity(columns=self.columns, time=self.time)


class IngestedRows(StoredRecord):
    """What one split adds to the ingest log. The record lies in the split's folder."""

    FILE: ClassVar[str] = "reading.json"

    ledger: IngestLog  # an entry for each file, in order, which counts only this split's rows
    continued: tuple[str | None, ...]  # for each file, the key of the earlier entry that it takes over


@dataclass(frozen=True)
class Past:
    """The training history of the model that a retrain continues, and which of its files exist now."""

    model: str  # its bundle's digest
    folder: Path  # the folder that holds its ingest log
    tuned_until: float | None  # the latest time among its train and validation rows
    present: Mapping[str, str] = field(default_factory=dict)  # the path or URL of each current file, by key
    unfinished: frozenset[str] = frozenset()  # the paths or URLs of files that are still being written

    @cached_property
    def ingest_log(self) -> IngestLog:
        """The model's ingest log."""
        return IngestLog.read(self.folder)

    @cached_property
    def entries(self) -> dict[str, IngestedFile]:
        """The ingest log's entries by their keys, oldest first."""
        return {entry.key: entry for entry in self.ingest_log.entries}

    @cached_property
    def by_place(self) -> dict[str, list[IngestedFile]]:
        """The entries of the files that have had each path or URL, newest first."""
        found: dict[str, list[IngestedFile]] = {}
        for entry in reversed(self.ingest_log.entries):
            found.setdefault(entry.place, []).append(entry)
        return found

    @property
    def trained_until(self) -> float | None:
        """The latest time among the rows that the last training learnt, after which it held all rows out."""
        ends = [entry.times[1] for entry in self.ingest_log.entries if entry.times and not entry.is_gone]
        return max(ends, default=None)

    def hashes(self, entry: IngestedFile) -> np.ndarray:
        """Returns the sorted uint64 identities of an entry's trained rows, or none if they were dropped."""
        return self._stored(HASHES, entry, np.uint64)

    def labels(self, entry: IngestedFile) -> np.ndarray:
        """Returns the uint8 label for each of `hashes(entry)`. In format 1, all are UNKNOWN_LABEL."""
        if not (self.folder / LABELS).exists():
            return np.broadcast_to(np.uint8(UNKNOWN_LABEL), len(self.hashes(entry)))
        return self._stored(LABELS, entry, np.uint8)

    def has_trained(self, rows: pa.Table) -> np.ndarray:
        """Returns, for each checked row, whether the ingest log has a trained row of the same identity."""
        hashes, found = self.ingest_log.identity.of(rows), np.zeros(len(rows), bool)
        for known in filter(len, map(self.hashes, self.ingest_log.entries)):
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
    labels: Sequence[Column],
    places: Sequence[str],
    history: Past | None,
) -> None:
    """Writes to `folder` the ingest log of `history`, with the train rows of `split` added.

    `train` yields those rows in order, and may leave them narrowed. `labels` has the main one first, and
    `places` are the paths or URLs of the split's log files.
    """
    added = IngestedRows.read(split)
    current, earlier = added.ledger, history.entries if history else {}
    firsts: dict[str, int] = {}  # of files with the same bytes, the first has the rows
    for number, entry in enumerate(current.entries):
        firsts.setdefault(entry.key, number)
    inherited = {key: earlier.get(added.continued[number] or "") for key, number in firsts.items()}

    entries = _untouched_entries(history, {*firsts, *added.continued}) if history else {}
    for key, number in firsts.items():
        entry, before = current.entries[number], inherited[key]
        totals = {"trained": entry.trained + before.trained, "times": before.times} if before else {}
        entries[key] = entry.model_copy(update={"place": places[number], **totals})

    starts = _starts([entry for key, entry in entries.items() if key in firsts or entry.start is not None])
    size, relabelled = sum(entries[key].trained for key in starts), np.load(split / RELABELLED)
    main, *others = labels
    arrays = [new_mapped(folder / HASHES, (size,), np.uint64), new_mapped(folder / LABELS, (size,), np.uint8)]
    arrays += [new_mapped(folder / OTHER_LABELS, (size, len(others)), np.int8)] if others else []

    def earlier_rows(entry: IngestedFile) -> list[np.ndarray]:
        """Returns an earlier entry's part of each of the arrays, with this split's corrections."""
        assert history
        clicks, start = np.array(history.labels(entry)), entry.start or 0
        clicks[relabelled[(start <= relabelled) & (relabelled < start + len(clicks))] - start] ^= 1
        other_labels = (
            [np.load(split / OTHER_LABELS, mmap_mode="r")[start : start + len(clicks)]] if others else []
        )
        return [history.hashes(entry), clicks, *other_labels]

    for key in starts.keys() - firsts.keys():
        _store_rows(arrays, starts[key], earlier_rows(earlier[key]))

    def new_rows(piece: tuple[int, pa.Table]) -> tuple[pa.Table, list[np.ndarray]]:
        """Returns a piece of a file's rows, with its part of each of the arrays if the file keeps hashes."""
        number, table = piece
        if current.entries[number].key not in starts:
            return table, []
        other_labels = [label_matrix(table, others)] if others else []
        return table, [current.identity.of(table), table[main.key].to_numpy(), *other_labels]

    hashed = in_threads(new_rows, _by_file(train, [entry.trained for entry in current.entries]))
    for number, entry in enumerate(current.entries):
        key, before, left = entry.key, inherited[entry.key], entry.trained
        pieces = [earlier_rows(before)] if before else []
        while left:
            table, rows = next(hashed)
            entries[key], left = entries[key].with_times_of(table, current.time), left - len(table)
            pieces.append(rows)
        if key in starts and pieces and number == firsts[key]:
            _store_rows(arrays, starts[key], list(map(np.concatenate, zip(*pieces, strict=True))))
    placed = (entry.model_copy(update={"start": starts.get(key)}) for key, entry in entries.items())
    current.model_copy(update={"entries": tuple(placed)}).write(folder)


def _untouched_entries(history: Past, replaced: set[str | None]) -> dict[str, IngestedFile]:
    """Returns the earlier entries whose keys are not `replaced`, updated with where their files are now."""
    present = history.present
    return {
        key: entry.model_copy(update={"is_gone": key not in present, "place": present.get(key, entry.place)})
        for key, entry in history.entries.items()
        if key not in replaced
    }


def _store_rows(arrays: Sequence[np.ndarray], start: int, rows: Sequence[np.ndarray]) -> None:
    """Writes one entry's hashes and labels into the ingest log's arrays, sorted by hash."""
    order = _sorting_order(rows[0])
    for array, values in zip(arrays, rows, strict=True):
        array[start : start + len(order)] = values[order]


def _sorting_order(hashes: np.ndarray) -> np.ndarray:
    """Returns the indices of a stable sort. Threads sort groups of hashes with the same top bits."""
    if not (bits := min((len(hashes) // _SORTED_AT_ONCE).bit_length(), 8)):
        return np.argsort(hashes, kind="stable")
    tops = (hashes >> np.uint64(64 - bits)).astype(np.uint8)
    groups = np.split(np.argsort(tops, kind="stable"), np.bincount(tops).cumsum()[:-1])
    return np.concatenate(
        list(in_threads(lambda rows: rows[np.argsort(hashes[rows], kind="stable")], groups))
    )


def _starts(entries: Sequence[IngestedFile]) -> dict[str, int]:
    """Returns where each entry's hashes begin in HASHES. Entries that drop their hashes are left out."""
    starts, size = {}, 0
    for entry in reversed(entries):
        if (entry.is_unfinished and not entry.is_gone) or size < REMEMBERED_ROWS:
            starts[entry.key], size = size, size + entry.trained
    return starts


def _by_file(tables: Iterator[pa.Table], sizes: Sequence[int]) -> Iterator[tuple[int, pa.Table]]:
    """Cuts a stream of tables into files of `sizes` rows. Yields each piece with its file's number."""
    rest = pa.table({})
    for number, size in enumerate(sizes):
        while size:
            rest = rest if len(rest) else next(tables)
            piece, rest = rest[:size], rest[size:]
            size -= len(piece)
            yield number, piece
