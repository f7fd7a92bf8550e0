"""Finding the rows of a reading that are copies: of one another, or of rows that a model was trained on.

Every row's identity goes to disk with its position, and comes back a range of hashes at a time, so memory
does not grow with the rows. A first pass finds which files overlap (overlaps.py), and a second matches
their rows (matching.py).
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.matching import Bucket, Fate, Sources
from ctrflow.data.dedup.overlaps import UNKNOWN_LABEL, OverlapCounter, Overlaps
from ctrflow.data.incremental.ingest_log import IngestedFile, Past
from ctrflow.data.storage.partitions import PARTITION_ROWS, read_table
from ctrflow.data.storage.spill import Spill
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError
from ctrflow.threads import in_threads

# Beside its hash, a row has 63 bits in the spill: its position, some bits of its values' hash, and its label.
_VALUE_BITS, _LABEL_BITS = 20, 2


class ReadFile(NamedTuple):
    key: str
    place: str
    rows: int
    times: tuple[float, float] | None  # its earliest and its latest


class Duplicates(NamedTuple):
    fates: np.ndarray  # a Fate for each of today's rows, on disk
    checksums: list[tuple[int, int]]  # of each file, for its entry in the ledger
    continued: list[IngestedFile | None]  # for each file, the entry that it takes over
    found_again: set[str]  # the keys of the entries whose rows are among today's
    relabelled: np.ndarray  # the places in the ledger's labels that are corrected
    has_unknown_labels: bool  # a new file repeats rows whose labels the ledger lacks
    overlaps: list[tuple[str, str]]  # the places of an earlier and a later file, which may be the same one


def find_duplicates(
    paths: Sequence[Path],
    files: Sequence[ReadFile],
    identity: Identity,
    values: Identity,
    label: Column,
    past: Past | None,
    scratch: Path,
) -> Duplicates:
    """`paths` hold the rows of `files`. `values` is the identity that they would have without data.id."""
    entries = _comparable(past, files, identity) if past else []
    ends = np.cumsum([*(entry.trained for entry in entries), *(file.rows for file in files)])
    first = int(sum(entry.trained for entry in entries))  # the position of today's first row
    spill, starts = Spill(scratch, int(ends[-1])), ends[len(entries) :] - [file.rows for file in files]
    for entry, end in zip(entries, ends, strict=False):
        assert past
        _spill_trained(past, entry, int(end) - entry.trained, spill)

    # Running sums of the hashes, at each file's two ends and where each earlier file of its name ended.
    namesakes = [past.by_place.get(file.place, []) if past else [] for file in files]
    lengths = [
        [0, f.rows, *(e.checksum[0] for e in es if e.checksum)]
        for f, es in zip(files, namesakes, strict=True)
    ]
    marks = np.unique(np.concatenate([start + some for start, some in zip(starts, lengths, strict=True)]))
    sums = _spill_todays(paths, identity, values, label, first, marks, spill)

    def checksum(number: int, rows: int) -> tuple[int, int]:
        return rows, (sums[starts[number] + rows] - sums[starts[number]]) % 2**64

    def begins_with(number: int, entry: IngestedFile) -> bool:
        """A ledger of format 1 has no checksums, so there the name must do."""
        rows = entry.checksum[0] if entry.checksum else 0
        return not entry.checksum or (rows <= files[number].rows and checksum(number, rows) == entry.checksum)

    grown_from = [[entry for entry in some if begins_with(n, entry)] for n, some in enumerate(namesakes)]
    sources = _sources(entries, files, ends, grown_from, past)
    places = [entry.place for entry in entries] + [file.place for file in files]
    overlaps = _find_overlaps(spill, sources, identity, places)
    pairs = {divmod(pair, len(ends)) for pair in overlaps.pairs.tolist()}
    pairs |= {(earlier, later) for later, earlier in enumerate(sources.follows.tolist()) if earlier >= 0}
    pairs = {pair for pair in pairs if pair[1] >= len(entries)}

    fates = np.memmap(scratch / "fates", np.uint8, "w+", shape=int(ends[-1]) + 1)[:-1]  # none can be empty
    for bucket, hashed_values in _buckets(spill, sources) if pairs or overlaps.multiples.max() > 1 else ():
        for positions, fate in bucket.fates(overlaps):
            # A row that is left out stays out, even if its label is corrected.
            is_kept = (fates[positions] == Fate.KEPT) | (fate != Fate.RELABELLED)
            fates[positions[is_kept]] = fate
        fates[bucket.differ_from_first(hashed_values)] = Fate.REUSED_ID
    for number, file in enumerate(files) if past else ():
        own = fates[starts[number] :][: file.rows]
        for entry in (entry for entry in namesakes[number] if entry.start is None):
            assert past
            _leave_out_forgotten(entry, entry in grown_from[number], own, paths, starts[number] - first, past)

    repeated = [
        (entries[earlier], later - len(entries)) for earlier, later in sorted(pairs) if earlier < len(entries)
    ]
    return Duplicates(
        fates=fates[first:],
        checksums=[checksum(number, file.rows) for number, file in enumerate(files)],
        continued=_continued(files, repeated, past),
        found_again={entry.key for entry, _ in repeated},
        relabelled=_relabelled(entries, fates),
        has_unknown_labels=any(
            past and files[number].key not in past.entries and (past.labels(entry) == UNKNOWN_LABEL).any()
            for entry, number in repeated
        ),
        overlaps=[(places[a], places[b]) for a, b in sorted(pairs) if a >= len(entries)]
        + [
            (file.place, file.place)
            for file, multiple in zip(files, overlaps.multiples[len(entries) :], strict=True)
            if multiple > 1
        ],
    )


def _comparable(past: Past, files: Sequence[ReadFile], identity: Identity) -> list[IngestedFile]:
    """The entries whose rows could be among today's."""
    names = {name for file in files for name in (file.key, file.place)}
    spans = np.array([file.times for file in files if file.times]).reshape(-1, 2)

    def is_near(entry: IngestedFile) -> bool:
        if not (identity.time and entry.times):
            return bool(entry.trained)
        return bool(((spans[:, 0] <= entry.times[1]) & (entry.times[0] <= spans[:, 1])).any())

    remembered = (entry for entry in past.ledger.entries if entry.start is not None)
    return [entry for entry in remembered if entry.key in names or entry.place in names or is_near(entry)]


def _spill_trained(past: Past, entry: IngestedFile, position: int, spill: Spill) -> None:
    for start in range(0, entry.trained, PARTITION_ROWS):
        hashes, labels = (
            stored[start : start + PARTITION_ROWS] for stored in (past.hashes(entry), past.labels(entry))
        )
        spill.add(np.array(hashes), _pack(position + start, np.zeros(len(hashes), np.uint64), labels))


def _spill_todays(
    paths: Sequence[Path],
    identity: Identity,
    values: Identity,
    label: Column,
    position: int,
    marks: np.ndarray,
    spill: Spill,
) -> dict[int, int]:
    """Returns the sum of the hashes before each of the positions in `marks`."""

    def hashed(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table = read_table(path)
        own = values.of(table) if identity.is_declared else np.zeros(len(table), np.uint64)
        return identity.of(table), own, table[label.key].to_numpy()

    sums, total = {position: 0}, 0
    for hashes, own, labels in in_threads(hashed, paths):
        spill.add(hashes, _pack(position, own, labels))
        running = np.cumsum(hashes)
        for mark in marks[(position < marks) & (marks <= position + len(hashes))].tolist():
            sums[mark] = total + int(running[mark - position - 1])
        position, total = position + len(hashes), total + int(running[-1])
    return sums


def _pack(position: int, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    positions = np.arange(position, position + len(labels))
    return np.asarray(
        (positions << _VALUE_BITS | (values % (1 << _VALUE_BITS)).astype(np.int64)) << _LABEL_BITS | labels
    )


def _buckets(spill: Spill, sources: Sources) -> Iterator[tuple[Bucket, np.ndarray]]:
    """Each with the bits of its rows' values."""
    for hashes, packed in spill.buckets():
        rest, labels = np.divmod(packed, 1 << _LABEL_BITS)
        positions, values = np.divmod(rest, 1 << _VALUE_BITS)
        yield Bucket(hashes, positions, labels, sources), values


def _sources(
    entries: Sequence[IngestedFile],
    files: Sequence[ReadFile],
    ends: np.ndarray,
    grown_from: Sequence[Sequence[IngestedFile]],
    past: Past | None,
) -> Sources:
    """A file follows an earlier source of the same bytes, or else the file of its name that it grew from."""
    numbers, follows = {entry.key: number for number, entry in enumerate(entries)}, [-1] * len(entries)
    for number, (file, earlier) in enumerate(zip(files, grown_from, strict=True), len(entries)):
        keys = (file.key, *(entry.key for entry in earlier))
        follows.append(next((numbers[key] for key in keys if key in numbers), -1))
        numbers.setdefault(file.key, number)
    known, present = (past.entries, past.present) if past else ({}, {})
    return Sources(
        ends,
        trained=len(entries),
        is_new=np.array([False] * len(entries) + [file.key not in known for file in files]),
        is_gone=np.array([entry.key not in present for entry in entries] + [False] * len(files)),
        follows=np.array(follows),
    )


def _find_overlaps(spill: Spill, sources: Sources, identity: Identity, places: Sequence[str]) -> Overlaps:
    """With data.id nothing is equal by chance, unless the id is wrong."""
    counter = OverlapCounter(len(places))
    for bucket, _ in _buckets(spill, sources):
        counter.add(bucket.runs)
    if not identity.is_declared:
        _refuse_unclear(overlaps := counter.by_evidence(), sources, places)
        return overlaps
    for earlier, later in (divmod(pair, len(places)) for pair in counter.unrelated_pairs().tolist()):
        if later >= sources.trained and not sources.is_gone[earlier]:
            raise InputError(
                f"{places[later]} has many of the ids in {places[earlier]}, but with unrelated labels, so "
                "data.id does not make a row unique. Add a column to it, such as the time, or leave it out."
            )
    return counter.every_repeat()


def _refuse_unclear(overlaps: Overlaps, sources: Sources, places: Sequence[str]) -> None:
    """Raises for an overlap in which leaving out the equal rows would change the click rate."""

    def todays(pairs: np.ndarray) -> list[tuple[int, int]]:
        found = (divmod(pair, len(places)) for pair in pairs.tolist())
        return [(a, b) for a, b in found if b >= sources.trained and sources.follows[b] != a]

    for earlier, later in todays(overlaps.doubtful_pairs):
        copied = "some of its own rows" if earlier == later else f"some rows of {places[earlier]}"
        raise InputError(
            f"{places[later]} holds copies of {copied}, but so many rows also repeat by chance that the "
            "copies cannot be told from them. Set data.id or a fine data.time, or export the log without "
            "the overlap."
        )
    # If the earlier file is gone, the later one is its repair, and all of its rows are learnt again.
    for earlier, later in todays(overlaps.lopsided_pairs):
        if not sources.is_gone[earlier]:
            raise InputError(
                f"{places[later]} repeats the rows of {places[earlier]} that have one label, but not the "
                "others, as if a column had changed with the label. Remove one of the files, or set data.id."
            )


def _leave_out_forgotten(
    entry: IngestedFile, has_grown: bool, fates: np.ndarray, paths: Sequence[Path], start: int, past: Past
) -> None:
    """For a file with the name of one whose hashes are no longer kept. `fates` are its own rows'."""
    if not (entry.times and (time := past.ledger.time)):
        fates[: entry.trained if has_grown else 0] = Fate.TRAINED
        return
    position = -start
    for table in map(read_table, paths):
        own: pa.Table = table[max(-position, 0) : max(len(fates) - position, 0)]
        times = own[time.key].to_numpy()
        fates[max(position, 0) :][: len(own)][(entry.times[0] <= times) & (times <= entry.times[1])] = (
            Fate.TRAINED
        )
        position += len(table)


def _continued(
    files: Sequence[ReadFile], repeated: Sequence[tuple[IngestedFile, int]], past: Past | None
) -> list[IngestedFile | None]:
    """A file's own entry, or that of a file which it has overwritten and whose rows it holds."""
    found = [past.entries.get(file.key) if past else None for file in files]
    for entry, number in reversed(repeated):
        if (
            past
            and not found[number]
            and entry.place == files[number].place
            and entry.key not in past.present
        ):
            found[number] = entry
    return found


def _relabelled(entries: Sequence[IngestedFile], fates: np.ndarray) -> np.ndarray:
    places, position = [np.empty(0, np.int64)], 0
    for entry in entries:
        own, position = fates[position : position + entry.trained], position + entry.trained
        places.append((entry.start or 0) + np.flatnonzero(own == Fate.RELABELLED))
    return np.concatenate(places)
