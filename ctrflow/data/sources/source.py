"""All the raw files of a config: the logs, the side tables and the click files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import methodcaller
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.config.data import DataConfig
from ctrflow.config.location import Location
from ctrflow.data.clicks.files import ClickFiles
from ctrflow.data.clicks.matching import Clicks
from ctrflow.data.clicks.report import count_clicks
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.pieces import Piece
from ctrflow.data.readers.raw_file import RawFile, read_files
from ctrflow.data.side_tables import SideFiles, SideTable, own_columns, plan_joins, refuse_overlap
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import NoFiles, find_data
from ctrflow.data.sources.request_logs import ROLE, is_request_log, without_shadows
from ctrflow.data.sources.row_estimate import file_sizes
from ctrflow.data.sources.tables.part import TablePart, WholeTable
from ctrflow.data.sources.tables.query import QueryResult
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.splitting.assignment import assign_parts
from ctrflow.data.splitting.clocks import find_time_limits
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.types import type_of
from ctrflow.data.values.checking import CheckedRows
from ctrflow.data.values.columns import (
    Column,
    id_columns,
    label_columns,
    time_column,
    weight_column,
)
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, TransientError, quote
from ctrflow.stages import digest
from ctrflow.threads import in_threads

PREVIEW_CELLS = 10_000_000  # how many cells `preview` checks
FILE_CELLS = 4096  # the most cells in the histogram of one file's times


@dataclass(frozen=True)
class Source:
    """A config's raw files, as they were at one moment."""

    config: DataConfig  # without the secrets of its URLs, so that messages can quote it
    logs: tuple[DataFile, ...]
    sides: tuple[SideFiles, ...]
    stamps: dict[DataFile, str]  # each log, side and click file's `stamp` at that moment
    listed: tuple[DataFile, ...]  # all the logs that the config names, in order
    clicks: tuple[ClickFiles, ...] = ()  # for each entry of data.events
    past: Past | None = None  # the history of the model that a retrain continues
    needs_new_rows: bool = True  # whether a retrain's split must have a row that is new to the model
    piece: Piece | None = None  # if this is set, only this piece of the one log file is read
    _digests: dict[DataFile, str] = field(default_factory=dict, compare=False)
    # The first of the `listed` files that has a column, for each column that some file was found to lack.
    _firsts: dict[Column, DataFile | None] = field(default_factory=dict, compare=False)

    @classmethod
    def open(cls, config: DataConfig, base: Path) -> "Source":
        """Lists the files that `config` names. Relative paths start from `base`."""
        shown = config.with_paths(without_secrets)
        side_files = [tuple(find_data(join, base)) for join in config.join]
        click_files = _find_clicks(config, base)
        others = {file for files in (*side_files, *click_files.values()) for file in files}
        # Side tables and click files may lie in the logs' folder.
        logs = tuple(file for file in find_data(config, base) if file not in others)
        if not config.time and (parts := [f for f in logs if isinstance(f, TablePart) and f.snapshot]):
            logs = (WholeTable.of(parts),)
        clicks = _without_empty_files(click_files, shown)
        read = (logs, *side_files, *(own.files for own in clicks))
        stamps = {file: file.stamp() for files in read for file in files}
        sides = tuple(
            SideFiles(*pair, time_column(config)) for pair in zip(shown.join, side_files, strict=True)
        )
        return cls(shown, logs, sides, stamps, logs, clicks)

    def only(self, logs: Sequence[DataFile], past: Past | None = None) -> "Source":
        """Returns a source with only these log files, and all the side tables and click files."""
        files = [*logs, *(file for side in self.sides for file in side.files)]
        files += [file for own in self.clicks for file in own.files]
        return replace(self, logs=tuple(logs), stamps={file: self.stamps[file] for file in files}, past=past)

    def excerpts(self, cuts: Sequence[tuple[Sequence[DataFile], Piece | None]]) -> list["Source"]:
        """Returns a source for each cut, which reads only those logs, or that piece, and suits a worker.

        Call this after a pass over `open_logs`, which finds the files in which columns begin. The side tables
        keep only their names, since a table's parts hold a connection.
        """
        places = {file: place for place, file in enumerate(self.listed)}
        sides = tuple(side._replace(files=(DataFile(str(side.files[0])),)) for side in self.sides)

        def excerpt(logs: Sequence[DataFile], piece: Piece | None) -> Source:
            listed = sorted({*logs, *filter(None, self._firsts.values())}, key=places.__getitem__)
            return Source(
                self.config, tuple(logs), sides, {}, tuple(listed), piece=piece, _firsts=self._firsts
            )

        return [excerpt(*cut) for cut in cuts]

    def after(self, seconds: float | None) -> "Source":
        """Returns a source whose SQL query asks only for what may be new since this time, or for all if None.

        Any other source is returned as it is, since its new files are found by their digests.
        """
        if not isinstance(whole := self.listed[0] if self.listed else None, QueryResult):
            return self
        if (log := whole.after(time_column(self.config), seconds)) == whole:
            return self  # whose rows may have been fetched already
        stamps = {log: log.stamp()} | {file: stamp for file, stamp in self.stamps.items() if file != whole}
        return replace(self, logs=(log,), listed=(log,), stamps=stamps, _firsts={})

    @property
    def is_table(self) -> bool:
        """Whether the logs are the parts of a table, in a lake or a database."""
        return any(isinstance(file, TablePart) for file in self.listed[:1])

    @property
    def snapshots(self) -> dict[str, int]:
        """The version that is read of each Delta Lake or Iceberg table, by the table's name."""
        parts = (file for file in (*self.listed, *self.stamps) if isinstance(file, TablePart))
        return dict(part.snapshot for part in parts if part.snapshot)

    @property
    def digests(self) -> dict[DataFile, str]:
        """The digest of each log file, side table's file and click file. Each is computed once."""
        missing = [file for file in self.stamps if file not in self._digests]
        self._digests.update(zip(missing, in_threads(methodcaller("digest"), missing), strict=True))
        return {file: self._digests[file] for file in self.stamps}

    @cached_property
    def sizes(self) -> dict[DataFile, int]:
        """The bytes of each log file, as `row_estimate.file_sizes` gives them."""
        return file_sizes(self.logs)

    def reuse_digests(self, earlier: "Source") -> None:
        """Takes over the digests of the files that are unchanged since `earlier` was opened."""
        for file, known in earlier._digests.items():
            is_same = file in self.stamps and self.stamps[file] == earlier.stamps.get(file)
            if is_same and not isinstance(file, QueryResult):  # whose stamp tells nothing
                self._digests[file] = known

    def key(self, file: DataFile) -> str:
        """Returns a digest of all that decides a file's rows: its bytes, and any `key=value` folders."""
        content = self._digests.get(file) or self.digests[file]
        return digest([content, file.partition]) if file.partition else content

    def has_changed(self, file: DataFile) -> bool:
        """Returns whether the file has been written to or deleted since the source was opened."""
        try:
            return file.stamp() != self.stamps[file]
        except InputError:  # it is gone
            return True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises TransientError if a file has changed by the end of the block.

        That error replaces an InputError too, since a file that is being written may well read as bad input.
        """
        try:
            yield
        except InputError:
            self._refuse_changes()
            raise
        self._refuse_changes()

    def _refuse_changes(self) -> None:
        for file in filter(self.has_changed, self.stamps):
            raise TransientError(f"{file} changed during the run. Run again once it is complete.") from None

    def all_columns(self, features: Sequence[Column]) -> list[Column]:
        """Returns `features` with the label, time, weight and id columns. The label comes first.

        Live features are left out, since no file holds them.
        """
        features = [column for column in features if not column.live]
        optional = filter(None, [time_column(self.config), weight_column(self.config)])
        columns = {*label_columns(self.config), *optional, *id_columns(self.config), *features}
        return sorted(columns, key=lambda column: (column.role != "label", column.nullable, column.key))

    def plan_joins(self, columns: Sequence[Column]) -> list[SideTable]:
        """Returns the side tables that give any of `columns`."""
        return plan_joins(self.sides, columns, self.config.nulls)

    def log_columns(self, columns: Sequence[Column], tables: Sequence[SideTable]) -> list[Column]:
        """Returns the columns to read from the logs, for `tables` and the click files to give the rest."""
        own = own_columns([*columns, *(table.time for table in tables if table.time)], tables)
        return [column for column in own if column.role != "label" or column.name not in self.config.events]

    def open_logs(
        self, columns: Sequence[Column], tables: Sequence[SideTable], optional: Sequence[Column] = ()
    ) -> Iterator[tuple[RawFile, list[Column]]]:
        """Checks each log file's header. Yields the file, and the columns that are null in it.

        Those are the columns that only later files have, and the `optional` ones that the file lacks. A file
        of the request log may lack any feature that another file has.
        """
        own, optional = self.log_columns(columns, tables), self.log_columns(optional, ())
        wanted, required = [column.name for column in own], id_columns(self.config)
        unread = [label for label in label_columns(self.config) if label.name in self.config.events]
        places = {file: place for place, file in enumerate(self.listed)}

        def first_with(column: Column) -> int | None:
            if column not in self._firsts:
                having = (f for f in self.listed if RawFile(f, self.config, wanted).present([column]))
                self._firsts[column] = next(having, None)
            return places[first] if (first := self._firsts[column]) else None

        for file in self.logs:
            log = RawFile(file, self.config, wanted, *(column.name for column in optional))
            if self.piece:
                log.keep_to(self.piece)
            present = log.present(own)
            lacking = [c for c in own if c not in present and not c.is_required and c not in required]
            firsts = {column: first for column in lacking if (first := first_with(column)) is not None}
            log.expect(column.name for column in firsts)
            absent = [column for column in firsts if not log.present([column])]
            later = [column for column in absent if firsts[column] > places[file]]
            absent = absent if is_request_log(log) else later
            log.require([column for column in own if column not in absent])
            for column in later:
                begins = self.listed[firsts[column]]
                tell_once(
                    f"column {quote(column.name)} begins with {begins}, and is null in the files before it"
                )
            for table in tables:
                refuse_overlap(log, table, self.sides[table.number])
            for label in log.present(unread):
                tell_once(
                    f"the logs' column {quote(label.name)} is ignored, since data.events gives that label"
                )
            yield log, [*absent, *(column for column in optional if not log.present([column]))]

    def read_logs(
        self,
        columns: Sequence[Column],
        tables: Sequence[SideTable],
        quarantine: Quarantine,
        optional: Sequence[Column] = (),
    ) -> Iterator[tuple[DataFile, CheckedRows]]:
        """Yields the logs' checked rows in order, without the side tables and the labels of `data.events`.

        A column is null until a file has it. An `optional` column, even a label, is null where it is missing.
        The request log's shadow rows are left out.
        """
        own = self.log_columns([*columns, *optional], tables)

        def files() -> Iterator[tuple[RawFile, list[Column]]]:
            for log, absent in self.open_logs(columns, tables, optional):
                yield log, [ROLE] * is_request_log(log) + [column for column in own if column not in absent]

        for log, batch in read_files(files(), quarantine):
            rows, numbers = without_shadows(batch) if is_request_log(log) else batch
            present = set(rows.column_names)
            for column in (column for column in own if column.key not in present):
                null = type_of(column).read_many(column.model_copy(update={"nullable": True}), [None])
                rows = rows.append_column(column.key, null.take(np.zeros(len(rows), np.int32)))
            if len(numbers):
                yield log.file, CheckedRows(rows.select([column.key for column in own]), numbers)


def open_clicks(config: DataConfig, base: Path) -> tuple[ClickFiles, ...]:
    """Lists the click files of each entry of `data.events`, without looking for the logs."""
    return _without_empty_files(_find_clicks(config, base), config.with_paths(without_secrets))


def _find_clicks(config: DataConfig, base: Path) -> dict[str, list[DataFile]]:
    return {label: _files_so_far(events, base) for label, events in config.events.items()}


def _without_empty_files(found: dict[str, list[DataFile]], shown: DataConfig) -> tuple[ClickFiles, ...]:
    return tuple(
        ClickFiles(label, shown, tuple(file for file in files if file.size() != 0))
        for label, files in found.items()
    )


def _files_so_far(location: Location, base: Path) -> list[DataFile]:
    try:
        return find_data(location, base)
    except NoFiles:
        return []


def preview(source: Source, features: Sequence[Column]) -> None:
    """Raises InputError for the bad input that can be found within seconds.

    It checks every header and the first PREVIEW_CELLS cells of the logs and of each label's click files. If
    those are all the data, it also tries the split.
    """
    columns, quarantine = source.all_columns(features), Quarantine(source.config.max_bad_rows)
    tables = source.plan_joins(columns)
    for number, side in enumerate(source.sides):
        if not (given := [table for table in tables if table.number == number]):
            raise InputError(
                f"The side table {side.config.origin} has none of the features. List some, or remove it."
            )
        for table in given:
            needed = [table.key.model_copy(update={"name": side.key_name}), *table.columns]
            needed += filter(None, [side.find_time()])
            next(side.open(side.files[0], needed).read(needed, quarantine), None)
    for _ in source.open_logs(columns, tables):
        pass
    clicks = [_first_clicks(files, quarantine) for files in source.clicks]
    kept, cells = dict[DataFile, list[pa.Table]](), 0
    for_split = [column.key for column in source.log_columns(source.all_columns([]), ())]
    for file, (rows, _) in source.read_logs(columns, tables, quarantine):
        kept.setdefault(file, []).append(rows.select(for_split))
        if (cells := cells + len(rows) * len(columns)) > PREVIEW_CELLS:
            return
    files = [pa.concat_tables(pieces) for pieces in kept.values()]
    if time := time_column(source.config):
        times = [rows[time.key].to_numpy() for rows in files]
        limits = find_time_limits(
            [Histogram(FILE_CELLS).add(some) for some in times], lambda: times, None, source.config
        )
        if any(
            some.min() < s.earliest or some.max() > s.latest for some, s in zip(times, limits, strict=True)
        ):
            return  # the split will name those rows, or set them aside
    closed_until = math.inf
    for own in clicks:
        if own is None:
            return
        files = list(map(own.add_label, files))
        closed_until = min(closed_until, count_clicks(own, files.copy, None).closed_until)
    assign_parts(lambda: files, source.config, closed_until)


def _first_clicks(source: ClickFiles, quarantine: Quarantine) -> Clicks | None:
    """Checks every header and the first PREVIEW_CELLS cells. Returns the clicks if there are no more."""
    for file in source.files:
        source.open(file)
    batches, cells = [], 0
    for rows, _ in (batch for file in source.files for batch in source.read(file, quarantine)):
        batches.append(rows)
        if (cells := cells + len(rows) * len(source.columns)) > PREVIEW_CELLS:
            return None
    return Clicks(source, batches)
