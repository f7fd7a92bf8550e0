"""The split stage: raw files in; checked and joined train, validation and test rows out."""

import logging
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
from ctrflow.data.index import ABSENT
from ctrflow.data.locations import DataFile
from ctrflow.data.partitions import PartitionWriter, list_partitions, read_table, regroup, write_table
from ctrflow.data.parts import PARTS, Assignment, Part, assign, ordered
from ctrflow.data.quarantine import QUARANTINE, Quarantine
from ctrflow.data.side_tables import Join, SideTable, store
from ctrflow.data.sieve import Sieve
from ctrflow.data.source import Source
from ctrflow.data.spill import Spill
from ctrflow.data.times import look_packed
from ctrflow.errors import InputError, TooFewRows, quote
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, run_stage, start_flushing
from ctrflow.threads import in_threads

log = logging.getLogger(__name__)

_ROW = "row"  # each row's number in its file, kept for messages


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
        waiting, tables, cleared = folder / "waiting", source.plan_joins(columns), set[str]()
        while True:
            waiting.mkdir()
            file_rows, sieve = dict.fromkeys(source.logs, 0), Sieve(past, cleared) if past else None
            with source.unchanged(), (folder / QUARANTINE).open("w", encoding="utf-8") as out:
                quarantine = Quarantine(config.max_bad_rows, out)
                for table in tables:
                    store(table, source.sides[table.number], folder, quarantine)
                rows = _read(source, columns, tables, folder, quarantine, sieve, file_rows)
                numbered = ((table, waiting / f"{n:06}.arrow") for n, table in enumerate(regroup(rows)))
                for path in in_threads(_write_partition, numbered):
                    if not config.time:  # then all but two are kept as they are
                        start_flushing(path)
            mistaken = sieve.mistaken() if sieve else set()
            if not mistaken:
                break
            cleared |= mistaken
            shutil.rmtree(waiting)
        if sieve:
            sieve.warn_of_losses()
            sieve.write(folder)
            if sum(file_rows.values()) <= sieve.carried(set(map(source.key, source.logs))):
                raise TooFewRows("the files that changed hold no new rows.")
        paths = list_partitions(waiting)
        assigned = assign(lambda: map(read_table, paths), config)
        _refuse_packed_dates(paths, columns, config.path)
        if not config.time:
            _refuse_copies(paths, columns, assigned, file_rows, waiting)
        train_rows = _train_rows(paths, source, assigned, file_rows)
        _distribute(paths, source, assigned, folder)
        shutil.rmtree(waiting)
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
            bad_rows=quarantine.rows,
            withheld_rows=assigned.withheld,
            tuned_until=max(
                (
                    end
                    for end in (assigned.tuned_until, past.tuned_until if past else None)
                    if end is not None
                ),
                default=None,
            ),
            continues=past.model if past else None,
            repeated_rows=sieve.rows if sieve else 0,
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


def _read(
    source: Source,
    columns: Sequence[Column],
    tables: Sequence[SideTable],
    folder: Path,
    quarantine: Quarantine,
    sieve: Sieve | None,
    file_rows: dict[DataFile, int],
) -> Iterator[pa.Table]:
    joins, matched = [Join(table, folder) for table in tables], [0] * len(tables)
    for file, (rows, numbers) in source.read_logs(columns, tables, quarantine):
        if sieve and not (kept := sieve.untrained(source.key(file), str(file), rows)).all():
            if not kept.any():
                continue
            rows, numbers = rows.filter(kept), numbers[kept]
        for number, join in enumerate(joins):
            matched[number] += int((join.find(rows) != ABSENT).sum())
            rows = join.complete(rows)
        file_rows[file] += len(rows)
        yield rows if source.config.time else rows.append_column(_ROW, pa.array(numbers))
    total = sum(file_rows.values())
    for number, (table, count) in {t.number: (t, n) for t, n in zip(tables, matched, strict=True)}.items():
        path = source.sides[number].config.path
        if total and not count:
            raise InputError(
                f"No {quote(table.key.name)} of the logs is a key of {path}. Check its table_key."
            )
        if count < total:
            message = "%-9s %s of %s rows have no %s in %s, and get nulls"
            log.info(message, "join", f"{total - count:,}", f"{total:,}", table.key.name, path)


def _write_partition(item: tuple[pa.Table, Path]) -> Path:
    write_table(compact(item[0]), item[1])
    return item[1]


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
        return f"{file}, row {table[_ROW][position]}"

    spill = Spill(scratch, sum(assigned.clicks.values()))
    compared = [
        column for column in columns if column.role not in ("weight", "group")
    ]  # the model sees neither
    if pair := find_copy(map(read_table, paths), compared, columns[0], assigned.cuts, spill):
        raise InputError(
            f"{place(pair[1])}: the rows from here repeat those from {place(pair[0])}, so the model would be "
            "tested on rows that it has learnt. Remove the copy, or set data.time."
        )
