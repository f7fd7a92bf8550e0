"""The split stage: raw files in; checked and joined train, validation and test rows out."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ctrflow.config.data import FileFormat
from ctrflow.data.columns import Column, label_column, time_column, weight_column
from ctrflow.data.copies import find_copy
from ctrflow.data.dictionaries import compact
from ctrflow.data.intake import ROW, take_in
from ctrflow.data.locations import DataFile
from ctrflow.data.partitions import PartitionWriter, list_partitions, read_table
from ctrflow.data.parts import PARTS, Assignment, Part, assign, ordered
from ctrflow.data.side_tables import SideTable
from ctrflow.data.source import Source
from ctrflow.data.spill import Spill
from ctrflow.data.times import look_packed
from ctrflow.errors import InputError
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, run_stage
from ctrflow.threads import in_threads


class SourceFile(Record):
    name: str
    digest: str
    rows: int = 0  # of a log, without those that an earlier model was trained on
    train_rows: int = 0


class SplitSummary(StoredRecord):
    FILE: ClassVar[str] = "split.json"
    FORMAT: ClassVar[int] = 2  # 1 counts no rows by file

    files: tuple[SourceFile, ...]
    file_format: FileFormat
    label: Column
    time: Column | None
    weight: Column | None
    columns: tuple[Column, ...]  # all that the partitions hold
    side_tables: tuple[SideTable, ...]
    rows: dict[Part, int]
    clicks: dict[Part, int]
    click_rates: dict[Part, float]  # weighted
    bad_rows: int
    withheld_rows: int
    tuned_until: float | None  # the latest time among train and validation rows
    continues: str | None = None  # the bundle whose trained rows were left out
    repeated_rows: int = 0  # how many those were

    @property
    def fingerprint(self) -> str:
        return digest([file.digest for file in self.files])

    def labels(self, table: pa.Table) -> np.ndarray:
        return np.asarray(table[self.label.key].to_numpy())

    def weights(self, table: pa.Table) -> np.ndarray:
        """All 1 for data that has none."""
        return table[self.weight.key].to_numpy() if self.weight else np.ones(len(table), np.float32)


def split_data(source: Source, features: Sequence[Column]) -> Path:
    """A folder with `<part>/<n>.arrow`. Within a part, rows keep the order of the files."""
    config, columns, past = source.config, source.all_columns(features), source.past

    def build(folder: Path) -> None:
        # Where the cuts fall is known only after the last row, so checked rows wait on disk.
        waiting, tables = folder / "waiting", source.plan_joins(columns)
        file_rows, bad_rows, repeated_rows = take_in(source, columns, tables, folder, waiting)
        paths = list_partitions(waiting)
        assigned = assign(lambda: map(read_table, paths), config)
        _refuse_packed_dates(paths, columns, config.path)
        if not config.time:
            _refuse_copies(paths, columns, assigned, file_rows, waiting)
        train_rows = _train_rows(paths, source, assigned, file_rows)
        _distribute(paths, source, assigned, folder)
        shutil.rmtree(waiting)
        ends = assigned.tuned_until, past.tuned_until if past else None
        SplitSummary(
            files=tuple(
                SourceFile(name=f.name, digest=sha, rows=file_rows.get(f, 0), train_rows=train_rows.get(f, 0))
                for f, sha in source.digests.items()
            ),
            file_format=config.file_format,
            label=label_column(config),
            time=time_column(config),
            weight=weight_column(config),
            columns=tuple(dict.fromkeys([*columns, *(table.key for table in tables)])),
            side_tables=tuple(tables),
            rows=assigned.rows,
            clicks=assigned.clicks,
            click_rates=assigned.click_rates,
            bad_rows=bad_rows,
            withheld_rows=assigned.withheld,
            tuned_until=max((end for end in ends if end is not None), default=None),
            continues=past.model if past else None,
            repeated_rows=repeated_rows,
        ).write(folder)

    files = [(sha, file.partition) for file, sha in source.digests.items()]
    settings = config.model_dump(exclude={"path": True, "join": {"__all__": {"path"}}})
    sides = [len(side.files) for side in source.sides]
    earlier = past and [past.model, [entry.key for entry in past.displaced], list(map(str, source.logs))]
    return run_stage("split", [SplitSummary.FORMAT, files, sides, settings, columns, earlier], build)


def partitions(split: Path, part: Part) -> list[Path]:
    return list_partitions(split / part)


def read_part(split: Path, *parts: Part) -> Iterator[pa.Table]:
    return (read_table(path) for part in parts for path in partitions(split, part))


def _train_rows(
    paths: Sequence[Path], source: Source, assigned: Assignment, file_rows: dict[DataFile, int]
) -> dict[DataFile, int]:
    ends, counts, start = np.cumsum([*file_rows.values()]), np.zeros(len(file_rows), np.int64), 0
    for _, order in ordered(map(read_table, paths), source.config):
        before = np.searchsorted(start + np.flatnonzero(order < assigned.cuts[0]), ends)
        counts, start = counts + np.diff(before, prepend=0), start + len(order)
    return dict(zip(file_rows, counts.tolist(), strict=True))


def _distribute(paths: Sequence[Path], source: Source, assigned: Assignment, folder: Path) -> None:
    writers = [PartitionWriter(folder / part) for part in PARTS]

    def cut(item: tuple[pa.Table, np.ndarray]) -> dict[int, pa.Table | None]:
        """The rows of each part. None stands for the whole partition."""
        table, part = item[0], np.searchsorted(assigned.cuts, item[1], "right")
        chosen = {number: part == number for number in range(len(PARTS))}
        return {
            n: None if rows.all() else compact(table.filter(rows)) for n, rows in chosen.items() if rows.any()
        }

    for path, pieces in zip(
        paths, in_threads(cut, ordered(map(read_table, paths), source.config)), strict=True
    ):
        for number, piece in pieces.items():
            if piece is None:
                writers[number].move_in(path)
            else:
                writers[number].add(piece)
        path.unlink(missing_ok=True)
    for writer in writers:
        writer.flush()


def _refuse_packed_dates(paths: Sequence[Path], columns: Sequence[Column], source: str) -> None:
    for column in (column for column in columns if column.role == "calendar" and not column.time_format):
        if look_packed(read_table(path)[column.key].drop_null().to_numpy() for path in paths):
            raise InputError(
                f"{source}, column {column.name}: these numbers could count from 1970, or be dates "
                'written as digits. Set its time_format to a unit such as s, or a pattern like "%Y%m%d%H".'
            )


def _refuse_copies(
    paths: Sequence[Path],
    columns: Sequence[Column],
    assigned: Assignment,
    file_rows: dict[DataFile, int],
    scratch: Path,
) -> None:
    def place(position: int) -> str:
        file = list(file_rows)[np.searchsorted(np.cumsum([*file_rows.values()]), position, "right")]
        for table in map(read_table, paths):
            if position < len(table):
                break
            position -= len(table)
        return f"{file}, row {table[ROW][position]}"

    spill = Spill(scratch, sum(assigned.clicks.values()))
    compared = [c for c in columns if c.role not in ("weight", "group")]  # the model sees neither
    if pair := find_copy(map(read_table, paths), compared, columns[0], assigned.cuts, spill):
        raise InputError(
            f"{place(pair[1])}: the rows from here repeat those from {place(pair[0])}, so the model would be "
            "tested on rows that it has learnt. Remove the copy, or set data.time."
        )
