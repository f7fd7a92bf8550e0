"""Relating the current files to the ingest log's entries, by their bytes, their names and their checksums."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.compared_files import ComparedFiles, CurrentFile
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.incremental.ingest_log import IngestedFile, Past
from ctrflow.data.storage.partitions import read_partition


class Checksums:
    """Sums the hashes of the current files' rows, to recognise a file that has only been appended to.

    A checksum is a count of rows and the sum of their hashes. An `index` counts the current files only.
    """

    def __init__(self, files: Sequence[CurrentFile], history: Past | None) -> None:
        self._rows = [file.rows for file in files]
        self._starts = np.cumsum(self._rows) - self._rows
        self._same_place = [history.by_place.get(file.place, []) if history else [] for file in files]
        # The running sum is noted at each file's two ends, and where each earlier file of its name ended.
        marks = [
            start + length
            for start, rows, entries in zip(self._starts, self._rows, self._same_place, strict=True)
            for length in (0, rows, *(entry.checksum[0] for entry in entries if entry.checksum))
        ]
        self._marks, self._sums_before = np.unique(marks), {0: 0}
        self._position = self._sum = 0

    def add(self, hashes: np.ndarray) -> None:
        """Adds the hashes of the next rows. Call the other methods only once all rows are added."""
        start, running = self._position, np.cumsum(hashes)
        for mark in self._marks[(start < self._marks) & (self._marks <= start + len(hashes))].tolist():
            self._sums_before[mark] = self._sum + int(running[mark - start - 1])
        self._position, self._sum = start + len(hashes), self._sum + int(running[-1])

    def of(self, index: int, rows: int) -> tuple[int, int]:
        """Returns the checksum of a file's first `rows` rows."""
        start = self._starts[index]
        return rows, (self._sums_before[start + rows] - self._sums_before[start]) % 2**64

    def grown_from(self, index: int) -> list[IngestedFile]:
        """Returns the entries that have a file's name, and whose rows the file begins with, newest first."""
        return [entry for entry in self._same_place[index] if self._begins_with(index, entry)]

    def _begins_with(self, index: int, entry: IngestedFile) -> bool:
        if not entry.checksum:  # an ingest log of format 1 has none, so the name must do
            return True
        rows = entry.checksum[0]
        return rows <= self._rows[index] and self.of(index, rows) == entry.checksum


def known_originals(files: ComparedFiles, checksums: Checksums) -> np.ndarray:
    """Returns [files]: the number of an earlier file whose rows each file is known to hold, or -1.

    That is an earlier file with the same bytes, or else the file of the same name that it grew from.
    """
    numbers = {entry.key: number for number, entry in enumerate(files.ingested)}
    originals = [-1] * len(files.ingested)
    for index, file in enumerate(files.current):
        keys = (file.key, *(entry.key for entry in checksums.grown_from(index)))
        originals.append(next((numbers[key] for key in keys if key in numbers), -1))
        numbers.setdefault(file.key, files.first_current + index)
    return np.array(originals)


def mark_trained_without_hashes(
    statuses: np.ndarray, paths: Sequence[Path], files: ComparedFiles, checksums: Checksums, history: Past
) -> None:
    """Marks the trained rows in each file that has the name of an entry too old to have kept its hashes.

    With a time column, those are the rows within the entry's times. Without one, they are the file's first
    rows, if it grew from that entry. `statuses` is by position, and `paths` hold the current rows.

    A compaction moves such rows into a table part of another name. So a part's rows also count as trained
    within the times of any entry that has lost both its hashes and its file. For a new part of a Delta Lake
    or Iceberg table, that holds only within the times of the parts that were replaced since the last
    training, so that a late row elsewhere is still trained on.
    """
    time, entries = history.ingest_log.time, history.ingest_log.entries
    gone = [entry for entry in entries if entry.key not in history.present]
    forgotten = _spans([entry.times for entry in gone if entry.start is None])
    replaced = _spans([entry.span or entry.times for entry in gone if not entry.is_gone])
    times = pa.chunked_array(
        [c for path in paths for c in read_partition(path, [time.key])[time.key].chunks] if time else [],
        pa.float64(),
    )
    for index, file in enumerate(files.current):
        positions = files.positions(files.first_current + index)
        own, own_times = (
            statuses[positions],
            times.slice(positions.start - files.first_current_row, file.rows),
        )
        named = [entry for entry in history.by_place.get(file.place, []) if entry.start is None]
        for entry in named:
            if not (time and entry.times) and entry in checksums.grown_from(index):
                own[: entry.trained] = RowStatus.TRAINED
        if time and named:
            _mark_times(own, own_times, [_spans([entry.times for entry in named])])
        if time and file.in_table and forgotten.size:
            is_new_part = not (file.is_query or file.key in history.entries)
            _mark_times(own, own_times, [forgotten, replaced] if is_new_part else [forgotten])


def continued_entries(
    files: Sequence[CurrentFile], repeated: Sequence[tuple[IngestedFile, int]], history: Past
) -> list[IngestedFile | None]:
    """Returns the entry that each file takes over: its own, or that of a file it has overwritten and repeats.

    `repeated` pairs an entry with the index of a file that holds some of the entry's rows.
    """
    found = [history.entries.get(file.key) for file in files]
    for entry, index in reversed(repeated):
        if not found[index] and entry.place == files[index].place and entry.key not in history.present:
            found[index] = entry
    return found


def relabelled_indices(files: ComparedFiles, statuses: np.ndarray) -> np.ndarray:
    """Returns the indices, in the ingest log's array of labels, of the trained rows that are corrected."""
    indices = [np.empty(0, np.int64)]
    for number, entry in enumerate(files.ingested):
        is_relabelled = statuses[files.positions(number)] == RowStatus.RELABELLED
        indices.append((entry.start or 0) + np.flatnonzero(is_relabelled))
    return np.concatenate(indices)


def _spans(pairs: Sequence[tuple[float, float] | None]) -> np.ndarray:
    """Returns [2, spans]: the first times and the last times, each in their own order."""
    return np.sort(np.reshape([pair for pair in pairs if pair], (-1, 2)), axis=0).T


def _mark_times(statuses: np.ndarray, times: pa.ChunkedArray, limits: Sequence[np.ndarray]) -> None:
    """Marks one file's rows as trained if their times lie within one of the `_spans` of each of `limits`."""
    start = 0
    for some in map(np.asarray, times.chunks):
        within = [firsts.searchsorted(some, "right") > lasts.searchsorted(some) for firsts, lasts in limits]
        statuses[start : start + len(some)][np.all(within, axis=0)] = RowStatus.TRAINED
        start += len(some)
