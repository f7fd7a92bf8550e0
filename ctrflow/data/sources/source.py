"""All the raw files of a config: the logs and the side tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.config.data import DataConfig
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.side_tables import SideFiles, SideTable, own_columns, plan_joins, refuse_overlap
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_files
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
    stamps: dict[DataFile, str]  # each log and side file's `stamp` at that moment
    listed: tuple[DataFile, ...]  # all the logs that the config names, in order
    past: Past | None = None  # the history of the model that a retrain continues
    needs_new_rows: bool = True  # whether a retrain's split must have a row that is new to the model
    _digests: dict[DataFile, str] = field(default_factory=dict, compare=False)

    @classmethod
    def open(cls, config: DataConfig, base: Path) -> "Source":
        """Lists the files that `config` names. Relative paths start from `base`."""
        joins = tuple(join.model_copy(update={"path": without_secrets(join.path)}) for join in config.join)
        side_files = [tuple(find_files(join.path, base)) for join in config.join]
        others = {file for files in side_files for file in files}  # they may lie among the logs
        logs = tuple(file for file in find_files(config.path, base) if file not in others)
        return cls(
            config.model_copy(update={"path": without_secrets(config.path), "join": joins}),
            logs,
            tuple(map(SideFiles, joins, side_files)),
            {file: file.stamp() for files in (logs, *side_files) for file in files},
            logs,
        )

    def only(self, logs: Sequence[DataFile], past: Past | None = None) -> "Source":
        """Returns a source with only these log files, and all the side tables."""
        files = (*logs, *(file for side in self.sides for file in side.files))
        return replace(self, logs=tuple(logs), stamps={file: self.stamps[file] for file in files}, past=past)

    @property
    def digests(self) -> dict[DataFile, str]:
        """The digest of each log file and side table's file. Each is computed once."""
        missing = [file for file in self.stamps if file not in self._digests]
        self._digests.update(zip(missing, in_threads(DataFile.digest, missing), strict=True))
        return {file: self._digests[file] for file in self.stamps}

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
        """Returns `features` with the label, time, weight and id columns. The label comes first."""
        optional = filter(None, [time_column(self.config), weight_column(self.config)])
        columns = {*label_columns(self.config), *optional, *id_columns(self.config), *features}
        return sorted(columns, key=lambda column: (column.role != "label", column.nullable, column.key))

    def plan_joins(self, columns: Sequence[Column]) -> list[SideTable]:
        """Returns the side tables that give any of `columns`."""
        return plan_joins(self.sides, columns, self.config.nulls)

    def open_logs(
        self, columns: Sequence[Column], tables: Sequence[SideTable]
    ) -> Iterator[tuple[RawFile, list[Column]]]:
        """Checks each log file's header. Yields the file, and the columns that only later files have."""
        own = own_columns(columns, tables)
        wanted, required = [column.name for column in own], id_columns(self.config)
        places = {file: place for place, file in enumerate(self.listed)}

        @cache
        def first_with(column: Column) -> int | None:
            return next(
                (places[f] for f in self.listed if RawFile(f, self.config, wanted).present([column])), None
            )

        for file in self.logs:
            log = RawFile(file, self.config, wanted)
            present = log.present(own)
            lacking = [c for c in own if c not in present and not c.is_required and c not in required]
            firsts = {column: first for column in lacking if (first := first_with(column)) is not None}
            log.expect(column.name for column in firsts)
            later = [
                column for column in firsts if firsts[column] > places[file] and not log.present([column])
            ]
            log.require([column for column in own if column not in later])
            for column in later:
                begins = self.listed[firsts[column]]
                tell_once(
                    f"column {quote(column.name)} begins with {begins}, and is null in the files before it"
                )
            for table in tables:
                refuse_overlap(log, table, self.sides[table.number])
            yield log, later

    def read_logs(
        self, columns: Sequence[Column], tables: Sequence[SideTable], quarantine: Quarantine
    ) -> Iterator[tuple[DataFile, CheckedRows]]:
        """Yields the logs' checked rows in order, unjoined. A column is null until a file has it."""
        own = own_columns(columns, tables)
        for log, later in self.open_logs(columns, tables):
            for rows, numbers in log.read([column for column in own if column not in later], quarantine):
                for column in later:
                    null = type_of(column).read_many(column, [None])
                    rows = rows.append_column(column.key, null.take(np.zeros(len(rows), np.int32)))
                yield log.file, CheckedRows(rows.select([column.key for column in own]), numbers)


def preview(source: Source, features: Sequence[Column]) -> None:
    """Raises InputError for the bad input that can be found within seconds.

    It checks every header and the first PREVIEW_CELLS cells. If those are all the data, it also tries the
    split.
    """
    columns, quarantine = source.all_columns(features), Quarantine(source.config.max_bad_rows)
    tables = source.plan_joins(columns)
    for number, side in enumerate(source.sides):
        if not (given := [table for table in tables if table.number == number]):
            raise InputError(
                f"The side table {side.config.path} has none of the features. List some, or remove it."
            )
        for table in given:
            needed = [table.key.model_copy(update={"name": side.key_name}), *table.columns]
            next(side.open(side.files[0], needed).read(needed, quarantine), None)
    for _ in source.open_logs(columns, tables):
        pass
    kept, cells = dict[DataFile, list[pa.Table]](), 0
    for file, (rows, _) in source.read_logs(columns, tables, quarantine):
        kept.setdefault(file, []).append(rows.select([column.key for column in source.all_columns([])]))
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
    assign_parts(lambda: files, source.config)
