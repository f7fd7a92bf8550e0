"""Reading the current snapshot of an Iceberg table through `pyiceberg`, one data file at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from ctrflow.config.location import IcebergConfig
from ctrflow.data.readers.columnar import flat_names, top_names
from ctrflow.data.sources.tables.part import TablePart, require_extra
from ctrflow.data.sources.urls import failure_reason, is_refusal
from ctrflow.errors import InputError, TransientError

if TYPE_CHECKING:
    from pyiceberg.table import FileScanTask


class IcebergSnapshot:
    """A table as its catalog has it now. `pyiceberg` finds the catalog's address and credentials."""

    def __init__(self, config: IcebergConfig) -> None:
        require_extra("pyiceberg", "iceberg", f"the Iceberg table {config.table}")
        from pyiceberg.catalog import load_catalog
        from pyiceberg.utils.config import Config

        self.name = f"{config.catalog}.{config.table}"
        with self._naming_faults():
            # By itself, load_catalog would use the settings that there were when it was imported.
            settings = Config().get_catalog_config(config.catalog) or {}
            self._table = load_catalog(config.catalog, **settings).load_table(config.table)
            self.schema: pa.Schema = self._table.schema().as_arrow()
        self.version = self._table.metadata.current_snapshot_id or 0

    def parts(self) -> list["IcebergFile"]:
        """Returns the live data files, in the order in which they were written."""
        if not (snapshot := self._table.current_snapshot()):
            return []
        with self._naming_faults():
            tasks, io = list(self._table.scan().plan_files()), self._table.io
            entries = (entry for files in snapshot.manifests(io) for entry in files.fetch_manifest_entry(io))
            # A table of format 1 has no sequence numbers.
            times = {own.snapshot_id: own.timestamp_ms for own in self._table.snapshots()}
            order = {
                e.data_file.file_path: (e.sequence_number or 0, times.get(e.snapshot_id or 0, 0))
                for e in entries
            }
        parts = []
        for task in sorted(tasks, key=lambda task: (order[task.file.file_path], task.file.file_path)):
            path, deletes = task.file.file_path, sorted(file.file_path for file in task.delete_files)
            parts.append(IcebergFile(path, str([path, task.file.file_size_in_bytes, deletes]), self, task))
        return parts

    def read(self, task: "FileScanTask", names: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the live rows of one data file. `pyiceberg` decodes all of these columns of it at once."""
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan

        with self._naming_faults():
            columns = self._table.schema().select(*top_names(self.schema, names))
            scan = ArrowScan(self._table.metadata, self._table.io, columns, AlwaysTrue())
            yield from map(pa.table, scan.to_record_batches([task]))

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        from pyiceberg.exceptions import ServerError, ServiceUnavailableError

        from ctrflow.data.sources.tables.database import is_outage

        try:
            yield
        except Exception as error:  # each catalog and each store has exceptions of its own
            is_down = isinstance(error, OSError | ServerError | ServiceUnavailableError) or is_outage(error)
            kind = TransientError if is_down and not is_refusal(error) else InputError
            raise kind(f"The Iceberg table {self.name} cannot be read: {failure_reason(error)}.") from None


@dataclass(frozen=True)
class IcebergFile(TablePart):
    """The live rows of one data file."""

    table: IcebergSnapshot = field(compare=False)
    task: "FileScanTask" = field(compare=False)

    @property
    def snapshot(self) -> tuple[str, int]:
        return self.table.name, self.table.version

    def names(self) -> list[str]:
        return flat_names(self.table.schema)

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        return self.table.read(self.task, names)
