"""A config's raw files: finding them, and reading the logs' own columns from them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ctrflow.config.data import DataConfig
from ctrflow.data.checking import CheckedRows
from ctrflow.data.columns import OF_EVERY_ROW, Column, label_column, time_column, weight_column
from ctrflow.data.files import RawFile
from ctrflow.data.json_lines import JsonLinesFile
from ctrflow.data.ledger import Past
from ctrflow.data.locations import DataFile, find_files, without_secrets
from ctrflow.data.parts import assign
from ctrflow.data.quarantine import Quarantine
from ctrflow.data.side_tables import SideFiles, SideTable, own_columns, plan_joins, refuse_overlap
from ctrflow.errors import InputError, TransientError
from ctrflow.stages import digest
from ctrflow.threads import in_threads

PREVIEW_CELLS = 10_000_000


@dataclass(frozen=True)
class Source:
    """The raw files as they were at one moment."""

    config: DataConfig  # without the secrets of its URLs, so that messages can quote it
    logs: tuple[DataFile, ...]
    sides: tuple[SideFiles, ...]
    stamps: dict[DataFile, str]
    past: Past | None = None  # of the model that these files continue
    _digests: dict[DataFile, str] = field(default_factory=dict, compare=False)

    @classmethod
    def open(cls, config: DataConfig, base: Path) -> "Source":
        joins = tuple(join.model_copy(update={"path": without_secrets(join.path)}) for join in config.join)
        side_files = [tuple(find_files(join.path, base)) for join in config.join]
        others = {file for files in side_files for file in files}  # they may lie among the logs
        logs = tuple(file for file in find_files(config.path, base) if file not in others)
        return cls(
            config.model_copy(update={"path": without_secrets(config.path), "join": joins}),
            logs,
            tuple(map(SideFiles, joins, side_files)),
            {file: file.stamp() for files in (logs, *side_files) for file in files},
        )

    def only(self, logs: Sequence[DataFile], past: Past | None = None) -> "Source":
        files = (*logs, *(file for side in self.sides for file in side.files))
        return replace(self, logs=tuple(logs), stamps={file: self.stamps[file] for file in files}, past=past)

    @property
    def digests(self) -> dict[DataFile, str]:
        missing = [file for file in self.stamps if file not in self._digests]
        self._digests.update(zip(missing, in_threads(DataFile.digest, missing), strict=True))
        return {file: self._digests[file] for file in self.stamps}

    def key(self, file: DataFile) -> str:
        """What decides a file's rows. Most often that is its digest."""
        content = self._digests.get(file) or self.digests[file]
        return digest([content, file.partition]) if file.partition else content

    def has_changed(self, file: DataFile) -> bool:
        try:
            return file.stamp() != self.stamps[file]
        except InputError:  # it is gone
            return True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For reading. A file that changes meanwhile is no bad input, even if it read as that."""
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
        optional = filter(None, [time_column(self.config), weight_column(self.config)])
        columns = {label_column(self.config), *optional, *features}
        return sorted(columns, key=lambda column: (column.role != "label", column.key))

    def plan_joins(self, columns: Sequence[Column]) -> list[SideTable]:
        return plan_joins(self.sides, columns, self.config.nulls)

    def open_logs(self, columns: Sequence[Column], tables: Sequence[SideTable]) -> Iterator[RawFile]:
        own = own_columns(columns, tables)
        wanted = [column.name for column in own]

        @cache
        def is_in_any(column: Column) -> bool:
            return any(RawFile(file, self.config, wanted).present([column]) for file in self.logs)

        for file in self.logs:
            log = RawFile(file, self.config, wanted)
            if isinstance(log.reader, JsonLinesFile):
                lacking = set(own) - set(log.present(own))
                log.expect(c.name for c in lacking if c.role not in OF_EVERY_ROW and is_in_any(c))
            log.require(own)
            for table in tables:
                refuse_overlap(log, table, self.sides[table.number])
            yield log

    def read_logs(
        self, columns: Sequence[Column], tables: Sequence[SideTable], quarantine: Quarantine
    ) -> Iterator[tuple[DataFile, CheckedRows]]:
        for log in self.open_logs(columns, tables):
            yield from ((log.file, rows) for rows in log.read(own_columns(columns, tables), quarantine))


def preview(source: Source, features: Sequence[Column]) -> None:
    """Find bad input within seconds: check every header and the first rows, and split small data on trial."""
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
    kept, cells = [], 0
    for _, (rows, _) in source.read_logs(columns, tables, quarantine):
        kept.append(rows.select([column.key for column in source.all_columns([])]))
        if (cells := cells + len(rows) * len(columns)) > PREVIEW_CELLS:
            return
    assign(lambda: kept, source.config)
