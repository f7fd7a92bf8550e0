"""The split stage, which turns raw files into checked and joined train, validation and test rows."""

import math
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ctrflow.allocator import keeping_freed_memory
from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.config.values import Duration
from ctrflow.data.clicks.report import ClickCounts
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.incremental.ingest_log import IngestedFile, IngestedRows, IngestLog
from ctrflow.data.side_tables import SideTable, own_columns
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.assignment import Part, assign_parts
from ctrflow.data.splitting.clocks import is_date, learnt_until
from ctrflow.data.splitting.distribution import distribute
from ctrflow.data.splitting.intake import CORRECTIONS, IntakeSummary, read_and_deduplicate
from ctrflow.data.splitting.other_tasks import count_task
from ctrflow.data.storage.partitions import (
    copy_columns,
    list_partitions,
    read_partition,
    read_partitions,
)
from ctrflow.data.tasks import Task
from ctrflow.data.types.time import may_be_digit_dates
from ctrflow.data.values.columns import (
    OF_EVERY_ROW,
    Column,
    id_columns,
    label_column,
    label_columns,
    time_column,
    weight_column,
)
from ctrflow.errors import InputError
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, run_stage
from ctrflow.threads import in_background
from ctrflow.workers import Workers, started

MIN_WORKERS_BYTES = 200 << 20  # below this size, threads finish before worker processes could start


class SourceFile(Record):
    """One log file, side table's file or click file that a split was made from."""

    name: str
    digest: str
    rows: int = 0  # for a log file: its rows without bad rows, copies and rows that were trained on
    train_rows: int = 0


class SplitSummary(StoredRecord):
    """What a split holds, and how it was made. The record lies in the split's folder."""

    FILE: ClassVar[str] = "split.json"
    FORMAT: ClassVar[int] = 3  # 2 has one label, and knows no data.id, copies or corrections

    files: tuple[SourceFile, ...]
    file_format: FileFormat
    label: Column  # the main one, which `clicks` and `click_rates` count
    time: Column | None
    weight: Column | None
    columns: tuple[Column, ...]  # every column that the partitions hold, but for the times of clicks
    side_tables: tuple[SideTable, ...]
    rows: dict[Part, int]
    clicks: dict[Part, int]
    click_rates: dict[Part, float]  # weighted
    bad_rows: int
    withheld_rows: int  # left out by data.label_delay, or since their windows under data.events are open
    tuned_until: float | None  # the latest time among train and validation rows
    continues: str | None = None  # the digest of the bundle whose trained rows were left out
    repeated_rows: int = 0  # how many trained rows were left out
    copied_rows: int = 0  # left out, since they were copies of other rows
    corrected_rows: int = 0  # train rows that the continued bundle had learnt with another label
    tested_until: float | None = None  # the latest time among the test rows
    trained_until: float | None = None  # the latest time among the train rows, also of continued models
    id: tuple[Column, ...] = ()  # the columns of data.id
    other_tasks: tuple[Task, ...] = ()  # of the labels after the main one
    window: Duration | None = None  # of the main label, if that is under data.events
    events: dict[str, ClickCounts] = {}  # noqa: RUF012 (pydantic copies defaults). By label
    snapshots: dict[str, int] = {}  # noqa: RUF012 (as above). See `Source.snapshots`
    query: str | None = None  # a digest of the text of data.sql.query

    @property
    def fingerprint(self) -> str:
        """A digest of the contents of all the raw files."""
        return digest([file.digest for file in self.files])

    @property
    def trained_through(self) -> datetime | float | None:
        """`trained_until` as users see it: a date, or a number if the time is only a counter."""
        until = self.trained_until
        return datetime.fromtimestamp(until, UTC) if until is not None and is_date(until) else until

    def identity(self, features: Sequence[Column]) -> Identity:
        """Returns what makes two of these rows the same row, for a model with these features."""
        return _identity(self.id, features, self.side_tables, self.time)

    @property
    def main_task(self) -> Task:
        """The task of the first label."""
        return Task(
            label=self.label,
            weight=self.weight,
            rows=self.rows,
            clicks=self.clicks,
            click_rates=self.click_rates,
            window=self.window,
        )

    @property
    def tasks(self) -> list[Task]:
        """A task for each label, in the order of the model's outputs."""
        return [self.main_task, *self.other_tasks]

    def number_of(self, task: Task) -> int | None:
        """Returns the place among `tasks` of the one that predicts the same as another split's task, if any
        does.
        """
        return next((number for number, own in enumerate(self.tasks) if own.has_target_of(task)), None)

    @property
    def carried_tables(self) -> list[SideTable]:
        """The side tables that a bundle carries, so that requests need not hold their columns."""
        return [table for table in self.side_tables if table.bundle]


def split_data(source: Source, features: Sequence[Column], meanwhile: Callable[[], object] = tuple) -> Path:
    """Runs the split stage, or reuses it, and returns its folder.

    The folder holds a SplitSummary, and the rows as `<part>/<n>.arrow`. Within a part, rows keep the order of
    the files. The rows in WITHHELD have the same form, and the labels that are known so far. For each label
    whose click files have times, all rows also have the column `click_time_key(label)`.

    If worker processes read the logs, this process would stand idle, so it calls `meanwhile` in a thread.
    """
    config, columns, history = source.config, source.all_columns(features), source.past

    label, time, ids = label_column(config), time_column(config), tuple(id_columns(config))
    inputs = [column for column in features if column.role not in (*OF_EVERY_ROW, "group")]

    def build(folder: Path) -> None:
        # Workers often wait for this process, so it reuses freed memory, which saves it page faults.
        with (
            started(are_wanted=sum(source.sizes.values()) >= MIN_WORKERS_BYTES) as workers,
            in_background(meanwhile) if workers.count else nullcontext(),
            keeping_freed_memory() if workers.count else nullcontext(),
        ):
            build_with(workers, folder)

    def build_with(workers: Workers, folder: Path) -> None:
        # Where the cuts fall is known only after the last row, so checked rows wait on disk.
        unsplit, tables = folder / "unsplit", source.plan_joins(columns)
        value_identity = _identity((), inputs, tables, time)
        identity = history.ingest_log.identity if history else _identity(ids, inputs, tables, time)
        intake = read_and_deduplicate(source, columns, identity, value_identity, workers, folder, unsplit)
        paths, corrections = list_partitions(unsplit), list_partitions(unsplit / CORRECTIONS)
        closed_until = min((own.closed_until for own in intake.events.values()), default=math.inf)
        deciding_keys = {column.key for column in source.all_columns([])}
        assignment = assign_parts(
            copy_columns(paths, deciding_keys, unsplit / "deciding"), config, closed_until
        )
        _refuse_packed_dates(paths, columns, config.origin)
        totals = intake.status_counts.sum(axis=0)
        late_clicks = sum(int(read_partition(path)[label.key].to_numpy().sum()) for path in corrections)
        train_rows = distribute(paths, corrections, time, assignment.cuts, intake.kept, workers, folder)
        shutil.rmtree(unsplit)
        _ingested_rows(source, identity, intake, train_rows).write(folder)
        ends = [
            assignment.tuned_until,
            learnt_until(history, assignment.tested_until or 0) if history else None,
        ]
        tuned_until = max((end for end in ends if end is not None), default=None)
        trained_ends = [assignment.trained_until, history.trained_until if history else None]
        counts = dict(zip(source.logs, zip(intake.kept, train_rows, strict=True), strict=True))
        SplitSummary(
            files=tuple(
                _describe(file.name, sha, *counts.get(file, (0, 0))) for file, sha in source.digests.items()
            ),
            file_format=config.file_format,
            label=label,
            time=time,
            weight=weight_column(config),
            columns=tuple(dict.fromkeys([*columns, *(table.key for table in tables)])),
            side_tables=tuple(tables),
            rows=assignment.rows | {"train": assignment.rows["train"] + int(totals[RowStatus.CORRECTION])},
            clicks=assignment.clicks | {"train": assignment.clicks["train"] + late_clicks},
            click_rates=assignment.click_rates,
            bad_rows=intake.bad_rows,
            withheld_rows=assignment.withheld,
            tuned_until=tuned_until,
            # If the continued model's time lies beyond `tuned_until`, it came from a wrong clock.
            trained_until=max(
                (end for end in trained_ends if end is not None and end <= (tuned_until or 0)), default=None
            ),
            continues=history.model if history else None,
            repeated_rows=totals[RowStatus.TRAINED],
            copied_rows=totals[RowStatus.COPY] + totals[RowStatus.REPEAT],
            corrected_rows=totals[RowStatus.CORRECTION],
            tested_until=assignment.tested_until,
            id=ids,
            window=config.click_windows.get(label.name),
            events=intake.events,
            snapshots=source.snapshots,
            query=query_digest(config),
            other_tasks=tuple(
                count_task(other, partial(read_part, folder, keys=deciding_keys), config)
                for other in label_columns(config)[1:]
            ),
        ).write(folder)

    files = [(sha, file.partition) for file, sha in source.digests.items()]
    settings = config.with_paths(lambda _: "")  # the files count by their contents
    sides: list[object] = [len(side.files) for side in source.sides]
    sides += [([*map(source.key, own.files)], str(own.missing_from)) for own in source.clicks]
    sides += source.snapshots.items()
    earlier = history and [
        history.model,
        sorted(history.entries.keys() - history.present),
        list(map(str, source.logs)),
    ]
    return run_stage("split", [SplitSummary.FORMAT, files, sides, settings, columns, earlier], build)


def query_digest(config: DataConfig) -> str | None:
    """Returns a digest of the logs' query, if they have one. Its spacing does not count."""
    return digest(config.sql.query.split()) if config.sql else None


def partitions(split: Path, part: Part) -> list[Path]:
    """Returns the Arrow files of one part of a split, in order."""
    return list_partitions(split / part)


def read_part(split: Path, *parts: Part, keys: Collection[str] | None = None) -> Iterator[pa.Table]:
    """Yields the checked rows of these parts, a partition at a time. With `keys`, only those columns."""
    return read_partitions([path for part in parts for path in partitions(split, part)], keys)


def _identity(
    ids: Sequence[Column], features: Sequence[Column], tables: Sequence[SideTable], time: Column | None
) -> Identity:
    if not ids:
        return Identity(columns=tuple(own_columns(features, tables)), time=time)
    return Identity.of_ids(ids, time)


def _describe(name: str, sha: str, rows: int, train_rows: int) -> SourceFile:
    return SourceFile(name=name, digest=sha, rows=rows, train_rows=train_rows)


def _ingested_rows(
    source: Source, identity: Identity, intake: IntakeSummary, train_rows: np.ndarray
) -> IngestedRows:
    """Returns the split's entries for the ingest log. They have no paths, since a split outlives a rename."""
    entries = tuple(
        IngestedFile(
            key=source.key(file),
            place="",
            trained=trained,
            held_out=kept - trained,
            copies=copies,
            checksum=checksum,
            in_table=source.is_table,
            span=span,
        )
        for file, trained, kept, copies, checksum, span in zip(
            source.logs,
            train_rows,
            intake.kept,
            intake.status_counts[:, RowStatus.COPY],
            intake.checksums,
            intake.spans,
            strict=True,
        )
    )
    ingest_log = IngestLog(
        columns=identity.columns,
        time=time_column(source.config),
        declared=identity if identity.is_declared else None,
        entries=entries,
    )
    return IngestedRows(
        ledger=ingest_log, continued=tuple(entry.key if entry else None for entry in intake.continued)
    )


def _refuse_packed_dates(paths: Sequence[Path], columns: Sequence[Column], source: str) -> None:
    for column in (column for column in columns if column.role == "calendar" and not column.time_format):
        if may_be_digit_dates(
            rows[0].drop_null().to_numpy() for rows in read_partitions(paths, [column.key])
        ):
            raise InputError(
                f"{source}, column {column.name}: these numbers could count from 1970, or be dates "
                'written as digits. Set its time_format to a unit such as s, or a pattern like "%Y%m%d%H".'
            )
