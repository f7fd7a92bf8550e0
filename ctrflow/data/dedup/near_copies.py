"""Refusing a file that repeats another with rounded numbers or times, as a CSV export of Parquet may.

Such rows have new identities, so `find_duplicates` keeps them. Here the kept rows are compared by their ids
and their minute alone. A sample of those identities is enough, and bounds the memory.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ctrflow.data.dedup.compared_files import CurrentFile
from ctrflow.data.dedup.identity import Identity, row_hashes
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.dedup.overlaps import certain_overlaps
from ctrflow.data.dedup.runs import find_runs
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.hashing import mix
from ctrflow.data.storage.partitions import read_partition
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError
from ctrflow.workers import Workers

SAMPLE_ROWS = 1 << 18
MAX_COLUMNS = 6  # the id columns with the most values tell rows apart nearly as well as all of them
MINUTE = 60


def refuse_near_copies(
    paths: Sequence[Path],
    files: Sequence[CurrentFile],
    statuses: np.ndarray,
    identity: Identity,
    label: Column,
    workers: Workers,
) -> None:
    """Raises InputError if one file repeats many of another's ids and labels, but not its exact rows.

    The partitions in `paths` hold the rows of `files`, and `statuses` has a RowStatus for each of those rows.
    """
    ids = [column for column in identity.columns if type_of(column).holds_ids]
    if len(files) < 2 or not paths or not ids or len(ids) == len(identity.needed):
        return
    first = read_partition(paths[0])
    ids = sorted(ids, key=lambda column: -type_of(column).count_distinct(whole(first[column.key])))[
        :MAX_COLUMNS
    ]
    highest = np.uint64((2**64 - 1) // (len(statuses) // SAMPLE_ROWS + 1))  # of the hashes in the sample

    ends, start, pieces = np.cumsum([file.rows for file in files]), 0, []
    for size, rows, hashes, labels in workers.map(
        partial(_sample, ids, identity.time, label, highest), paths
    ):
        is_kept = statuses[start + rows] == RowStatus.KEPT
        pieces.append(
            (hashes[is_kept], np.searchsorted(ends, start + rows[is_kept], "right"), labels[is_kept])
        )
        start += size
        if sum(len(piece[0]) for piece in pieces) > 2 * SAMPLE_ROWS:
            return  # a few identities have most of the rows, so the ids tell no rows apart
    if not any(len(piece[0]) for piece in pieces):
        return
    hashes, file_numbers, labels = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(hashes, kind="stable")
    runs, _ = find_runs(hashes[order], file_numbers[order], labels[order])
    for earlier, later in certain_overlaps(runs, len(files)):
        raise InputError(
            f"{files[later].place} repeats the ids and labels of many rows of {files[earlier].place}, but "
            "with other numbers or times, as a rounded copy does.",
            "Remove one of the files, or set data.id.",
        )


def _sample(
    ids: Sequence[Column], time: Column | None, label: Column, highest: np.uint64, path: Path
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Returns a partition's size, and the indices, hashes and labels of its rows up to `highest`."""
    table = read_partition(path, {column.key for column in (*ids, label, time) if column})
    hashes = row_hashes(table, ids)
    if time:
        hashes = mix(hashes, np.floor(table[time.key].to_numpy() / MINUTE).view(np.uint64))
    rows = np.flatnonzero(hashes <= highest)
    return len(table), rows, hashes[rows], table[label.key].to_numpy()[rows]
