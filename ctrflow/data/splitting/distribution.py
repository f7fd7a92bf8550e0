"""The split's last step: moving the checked rows into the folders of their parts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ctrflow.data.splitting.assignment import PARTS, parts_of
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.partitions import PartitionWriter, partition_sizes, read_partition
from ctrflow.data.values.columns import Column
from ctrflow.progress import progress
from ctrflow.workers import Workers

WITHHELD = "withheld"  # the folder, beside those of the parts, of the rows whose clicks may still come
GROUP_PARTITIONS = 8  # one worker takes this many partitions at a time, and joins their small pieces


def distribute(
    paths: Sequence[Path],
    corrections: Sequence[Path],
    time: Column | None,
    cuts: tuple[float, float, float],
    file_rows: np.ndarray,
    workers: Workers,
    folder: Path,
) -> np.ndarray:
    """Moves the rows of the unsplit partitions at `paths` under `folder`. Returns each file's train rows.

    `file_rows` is how many of those rows each log file has. The partitions of `corrections` come last among
    the train rows. The ingest log has those rows already, and stops reading before them.
    """
    for part in (*PARTS, WITHHELD):
        (folder / part).mkdir()
    starts, train_rows = np.append(0, partition_sizes(paths).cumsum()), np.zeros(len(file_rows), np.int64)
    firsts = range(0, len(paths), GROUP_PARTITIONS)
    groups = [
        (int(starts[n]), paths[n : n + GROUP_PARTITIONS], corrections if n == firsts[-1] else ())
        for n in firsts
    ]
    with progress("split: writing", int(starts[-1])) as advance:
        for rows, by_file in workers.map(partial(_move, time, cuts, np.cumsum(file_rows), folder), groups):
            train_rows += by_file
            advance(rows)
    return train_rows


def _move(
    time: Column | None,
    cuts: tuple[float, float, float],
    file_ends: np.ndarray,
    folder: Path,
    group: tuple[int, Sequence[Path], Sequence[Path]],
) -> tuple[int, np.ndarray]:
    """Moves a group of partitions, given with its first row's position and any corrections that follow it.

    Returns its number of rows, and each file's train rows in it.
    """
    first, paths, corrections = group
    writers = [PartitionWriter(folder / part, f"{first:012}") for part in (*PARTS, WITHHELD)]
    start, train_rows = first, np.zeros(len(file_ends), np.int64)
    for path in paths:
        times = read_partition(path, [time.key] if time else [])
        parts = parts_of(times[0].to_numpy() if time else start + np.arange(len(times)), cuts)
        chosen = [np.flatnonzero(parts == part) for part in range(len(writers))]
        train_rows += np.diff(np.searchsorted(start + chosen[0], file_ends), prepend=0)
        start += len(parts)
        if len(chosen[parts[0]]) == len(parts):
            writers[parts[0]].move_in(path)
            continue
        table = read_partition(path)
        for writer, rows in zip(writers, chosen, strict=True):
            if len(rows):
                writer.add(compact(table.take(rows)))
        path.unlink()
    for path in corrections:
        writers[0].add(read_partition(path))
    for writer in writers:
        writer.flush()
    return start - first, train_rows
