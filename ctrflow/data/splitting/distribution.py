"""The second half of the split stage: moving the checked rows into the folders of their parts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.splitting.assignment import PARTS, parts_of
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.partitions import PartitionPlanner, partition_sizes, read_partition, write_partition
from ctrflow.data.values.columns import Column
from ctrflow.progress import progress
from ctrflow.stages import start_flushing
from ctrflow.threads import for_each, in_threads

WITHHELD = "withheld"  # the folder, beside those of the parts, of the rows whose clicks may still come


def distribute(
    paths: Sequence[Path],
    corrections: Sequence[Path],
    time: Column | None,
    cuts: tuple[float, float, float],
    file_rows: np.ndarray,
    folder: Path,
) -> np.ndarray:
    """Moves the rows of the unsplit partitions at `paths` under `folder`. Returns each file's train rows.

    `file_rows` is how many of those rows each log file has. The partitions of `corrections` come last among
    the train rows. The ingest log has those rows already, and stops reading before them.
    """
    planners = [PartitionPlanner(folder / part) for part in (*PARTS, WITHHELD)]
    sizes, file_ends = partition_sizes(paths), np.cumsum(file_rows)
    train_rows = np.zeros(len(file_rows), np.int64)

    def cut(number: int) -> tuple[dict[int, pa.Table | None], np.ndarray]:
        """Returns a partition's rows by part, where None is all of them, and its train rows by file."""
        path, start = paths[number], sizes[:number].sum()
        order = read_partition(path, [time.key])[0].to_numpy() if time else start + np.arange(sizes[number])
        parts = parts_of(order, cuts)
        chosen = {part: rows for part in range(len(planners)) if len(rows := np.flatnonzero(parts == part))}
        by_file = np.diff(np.searchsorted(start + chosen.get(0, parts[:0]), file_ends), prepend=0)
        if len(chosen) == 1:
            return dict.fromkeys(chosen), by_file
        table = read_partition(path)
        path.unlink()  # what the table maps of it stays readable
        return {part: compact(table.take(rows)) for part, rows in chosen.items()}, by_file

    def new_partitions() -> Iterator[tuple[pa.Table, Path]]:
        with progress("split: writing", int(sizes.sum())) as advance:
            for number, (pieces, by_file) in enumerate(in_threads(cut, range(len(paths)))):
                train_rows[:] += by_file
                for part, piece in pieces.items():
                    yield from (
                        planners[part].move_in(paths[number]) if piece is None else planners[part].add(piece)
                    )
                advance(int(sizes[number]))
        for path in corrections:
            yield from planners[0].add(read_partition(path))
        for planner in planners:
            yield from planner.flush()

    for_each(_write, new_partitions())
    return train_rows


def _write(item: tuple[pa.Table, Path]) -> None:
    write_partition(*item)
    start_flushing(item[1])
