"""Reading the newest version of a Delta Lake table.

`deltalake` replays the table's log, and decodes its deletion vectors. The data files are plain Parquet, and
are read one by one, so that a retrain opens only those that are new.
"""

import json
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ctrflow.data.readers.columnar import flat
from ctrflow.data.readers.parquet import ParquetTables
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.tables.part import TablePart, require_extra
from ctrflow.data.sources.urls import failure_reason, is_url, without_secrets
from ctrflow.data.values.columns import fold
from ctrflow.errors import InputError, TransientError

# The protocol's reader features that are honoured here. Any other might change what the files mean.
_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"}
_FEATURES |= {"v2Checkpoint", "vacuumProtocolCheck", "variantType"}


class DeltaSnapshot:
    """The table in the folder or at the URL `root`, as it is now."""

    def __init__(self, root: str) -> None:
        require_extra("deltalake", "delta", f"the Delta Lake table {without_secrets(root)}")
        from deltalake import DeltaTable

        self._root = root.rstrip("/")
        self.name = without_secrets(self._root)
        with self._naming_faults():
            self._table = DeltaTable(root)
            self.version: int = self._table.version()
            features, settings = self._table.protocol().reader_features, self._table.metadata().configuration
            self.stored_names = dict(_stored_names(json.loads(self._table.schema().to_json()), settings))
        unknown = set(features or ()) - _FEATURES
        # Such a table's files may know their columns by number alone.
        unknown |= {"column mapping by id"} if settings.get("delta.columnMapping.mode") == "id" else set()
        if unknown:
            raise InputError(f"{self.name} uses a Delta Lake feature that cannot be read: {min(unknown)}.")

    def parts(self) -> list["DeltaFile"]:
        """Returns the live data files, in the order in which they were written."""
        with self._naming_faults():
            added = pa.table(self._table.get_add_actions())
        added = added.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        kept = {"path", "size_bytes", "partition", "deletion_vector"} & set(added.column_names)
        parts = []
        for add in added.select(sorted(kept)).to_pylist():
            path, values = unquote(add["path"]), add.get("partition") or {}
            deleted = add.get("deletion_vector")
            url = path if is_url(path) else posixpath.join(self._root, path)  # a clone's paths are absolute
            content = str([path, add["size_bytes"], list(map(str, values.values())), deleted])
            parts.append(DeltaFile(url, content, self, values, path if deleted else None))
        return parts

    @cached_property
    def live_rows(self) -> dict[str, pa.BooleanArray]:
        """Which rows are live, for each file with a deletion vector. Rows past the array's end are live."""
        with self._naming_faults():
            vectors, root = pa.table(self._table.deletion_vectors()), unquote(self._table.table_uri)
        paths = (unquote(uri).removeprefix(root) for uri in vectors["filepath"].to_pylist())
        return {path: rows.values for path, rows in zip(paths, vectors["selection_vector"], strict=True)}

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library raises plain Exceptions too
            is_outage = is_url(self._root) and type(error) is OSError
            kind = TransientError if is_outage else InputError
            raise kind(f"The Delta Lake table {self.name} cannot be read: {failure_reason(error)}.") from None


@dataclass(frozen=True)
class DeltaFile(TablePart):
    """The live rows of one data file. A column that the table gained later is null in it."""

    table: DeltaSnapshot = field(compare=False)
    partition_values: dict[str, Any] = field(compare=False)
    vector_key: str | None = field(compare=False)  # its key in `table.live_rows`, if it has deleted rows

    @property
    def snapshot(self) -> tuple[str, int]:
        return self.table.name, self.table.version

    def names(self) -> list[str]:
        return list(self.table.stored_names)

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        parquet = ParquetTables(DataFile(self.url))
        present, start = {fold(name): name for name in parquet.names()}, 0  # Delta Lake ignores letter case
        wanted = {name: fold(self.table.stored_names[name]) for name in {*names} - {*self.partition_values}}
        stored = {name: present[folded] for name, folded in wanted.items() if folded in present}
        # Rows can be counted only through a column of the file itself.
        for table in map(flat, parquet.tables([*stored.values()] or [*present.values()][:1])):
            constants = {n: pa.repeat(self.partition_values.get(n), len(table)) for n in {*names} - {*stored}}
            rows = pa.table({name: table[actual] for name, actual in stored.items()} | constants)
            if self.vector_key:
                known = np.asarray(self.table.live_rows[self.vector_key][start : start + len(rows)], bool)
                rows = rows.filter(np.append(known, np.ones(len(rows) - len(known), bool)))
            start += len(table)
            yield rows


def _stored_names(struct: dict[str, Any], settings: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields each flat column's name in the table and in its files, which differ under column mapping."""
    is_mapped = settings.get("delta.columnMapping.mode", "none") != "none"
    for column in struct["fields"]:
        name, kind = column["name"], column["type"]
        stored = column["metadata"]["delta.columnMapping.physicalName"] if is_mapped else name
        if isinstance(kind, dict) and kind["type"] == "struct":
            yield from ((f"{name}.{a}", f"{stored}.{b}") for a, b in _stored_names(kind, settings))
        elif kind != "variant":  # which is stored in a binary form of its own
            yield name, stored
