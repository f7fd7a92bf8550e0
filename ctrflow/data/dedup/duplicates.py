"""Finding the rows of a run that are copies, either of one another or of rows that a model was trained on.

Every row's identity is written to disk and read back twice. The first pass finds which files overlap, and the
second matches their rows.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.data.dedup.compared_files import ComparedFiles, CurrentFile
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.ingested import (
    Checksums,
    continued_entries,
    known_originals,
    mark_trained_without_hashes,
    relabelled_indices,
)
from ctrflow.data.dedup.matching import Matcher, RowStatus
from ctrflow.data.dedup.overlaps import overlaps_by_evidence, overlaps_by_id
from ctrflow.data.dedup.runs import UNKNOWN_LABEL
from ctrflow.data.dedup.spilled_rows import SpilledRows
from ctrflow.data.incremental.ingest_log import IngestedFile, Past
from ctrflow.data.storage.partitions import PARTITION_ROWS, read_narrowed
from ctrflow.data.values.columns import Column
from ctrflow.memory_maps import new_mapped
from ctrflow.progress import progress
from ctrflow.workers import Workers

HASHED_TOGETHER = 4  # partitions, whose hashes then reach each bucket's file in one write


class Duplicates(NamedTuple):
    """What `find_duplicates` has found out about the current files."""

    statuses: np.ndarray  # a RowStatus for each row, mapped from disk
    checksums: list[tuple[int, int]]  # of each file, for its entry in the ingest log
    continued: list[IngestedFile | None]  # for each file, the entry that it takes over
    found_again: set[str]  # the keys of the entries whose rows a current file holds
    relabelled: np.ndarray  # the indices of the ingest log's labels that are corrected
    has_unknown_labels: bool  # whether a new file repeats rows whose labels the ingest log lacks
    overlaps: list[tuple[str, str]]  # the places of an earlier and a later file, which may be the same one


def find_duplicates(
    paths: Sequence[Path],
    current: Sequence[CurrentFile],
    identity: Identity,
    value_identity: Identity,
    label: Column,
    history: Past | None,
    workers: Workers,
    scratch: Path,
    can_lose_clicks: bool,
) -> Duplicates:
    """Gives each row a status. Raises InputError where copies cannot be told from other rows.

    The partitions in `paths` hold the rows of the `current` files, in order. `value_identity` is the identity
    that the rows would have without `data.id`. `scratch` is an empty folder, which must outlive the result.
    `can_lose_clicks` is as in `Matcher`.
    """
    files = ComparedFiles(current, history, identity)
    spilled, checksums = SpilledRows(files, scratch), Checksums(current, history)
    if history:
        _spill_trained_rows(files.ingested, history, spilled)
    with progress("split: finding copies", sum(file.rows for file in current)) as advance:
        groups = [paths[first : first + HASHED_TOGETHER] for first in range(0, len(paths), HASHED_TOGETHER)]
        for hashes, labels, value_hashes in workers.map(
            partial(_hashed, identity, value_identity, label), groups
        ):
            spilled.add(hashes, labels, value_hashes)
            checksums.add(hashes)
            advance(len(hashes))

    originals, runs = known_originals(files, checksums), (bucket.runs for bucket in spilled.buckets())
    overlaps = (
        overlaps_by_id(runs, files) if identity.is_declared else overlaps_by_evidence(runs, files, originals)
    )
    known_pairs = ((earlier, later) for later, earlier in enumerate(originals.tolist()) if earlier >= 0)
    first = files.first_current
    pairs = sorted((earlier, later) for earlier, later in {*overlaps.pairs, *known_pairs} if later >= first)

    statuses = new_mapped(scratch / "statuses.npy", (files.rows,), np.uint8)
    if pairs or overlaps.copy_factors.max() > 1:
        for bucket in spilled.buckets():
            for positions, status in Matcher(bucket, files, overlaps, originals, can_lose_clicks).statuses():
                # A later status overrules an earlier one, but a row that is left out stays out if relabelled.
                applies = (statuses[positions] == RowStatus.KEPT) | (status != RowStatus.RELABELLED)
                statuses[positions[applies]] = status
    if history:
        mark_trained_without_hashes(statuses, paths, files, checksums, history)

    repeated = [(files.ingested[earlier], later - first) for earlier, later in pairs if earlier < first]
    self_copies = [
        (number, number) for number in range(first, len(files)) if overlaps.copy_factors[number] > 1
    ]
    return Duplicates(
        statuses=statuses[files.first_current_row :],
        checksums=[checksums.of(index, file.rows) for index, file in enumerate(current)],
        continued=continued_entries(current, repeated, history) if history else [None] * len(current),
        found_again={entry.key for entry, _ in repeated},
        relabelled=relabelled_indices(files, statuses),
        has_unknown_labels=history is not None
        and any(
            files.is_new[first + index] and (history.labels(entry) == UNKNOWN_LABEL).any()
            for entry, index in repeated
        ),
        overlaps=[
            (files.places[earlier], files.places[later])
            for earlier, later in (*pairs, *self_copies)
            if earlier >= first
        ],
    )


def _spill_trained_rows(entries: Sequence[IngestedFile], history: Past, spilled: SpilledRows) -> None:
    for entry in entries:
        for start in range(0, entry.trained, PARTITION_ROWS):
            rows = slice(start, start + PARTITION_ROWS)
            spilled.add(np.array(history.hashes(entry)[rows]), history.labels(entry)[rows])


def _hashed(
    identity: Identity, value_identity: Identity, label: Column, paths: Sequence[Path]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns the arguments of `SpilledRows.add` for some partitions."""
    hashes, labels, value_hashes = [], [], []
    for table in map(read_narrowed, paths):
        hashes.append(identity.of(table))
        labels.append(np.array(table[label.key]))
        value_hashes += [value_identity.of(table)] if identity.is_declared else []
    return (
        np.concatenate(hashes),
        np.concatenate(labels),
        np.concatenate(value_hashes) if value_hashes else None,
    )
