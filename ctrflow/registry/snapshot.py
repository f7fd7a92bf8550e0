"""Reading one model straight from the home's SQLite file, since importing MLflow takes over a second.

Each snapshot is read anew, in one transaction, so it holds what MLflow would have answered at that moment.
Only the plain case is handled here. In any other, there is no snapshot, and the caller asks MLflow.
"""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ctrflow.config.schema import is_model_name
from ctrflow.registry.address import local_database, registry_uri, tracking_uri
from ctrflow.registry.entries import BUNDLE, ModelReader, artifact_uri, has_unrecorded_move
from ctrflow.registry.relocation import ARTIFACTS, local_path, moved_experiments

# All the columns of the tables that are read. A column that a later MLflow adds may change what a row means.
_COLUMNS = {
    "registered_models": "name workspace creation_time last_updated_time description",
    "registered_model_tags": "name workspace key value",
    "registered_model_aliases": "name workspace alias version",
    "model_version_tags": "name workspace version key value",
    "model_versions": "name workspace version creation_time last_updated_time description user_id "
    "current_stage source run_id status status_message run_link storage_location",
}
_DELETED = "Deleted_Internal"  # MLflow keeps the row of a deleted version, with this as its stage


class _ModelRecord(NamedTuple):
    tags: dict[str, str]
    aliases: dict[str, int]


class _VersionRecord(NamedTuple):
    version: int
    creation_timestamp: int
    run_id: str | None
    source: str
    tags: dict[str, str]


@dataclass
class Snapshot(ModelReader):
    """A registered model as it stood at one moment."""

    name: str
    _model: _ModelRecord
    _versions: dict[int, _VersionRecord]  # by number, oldest first
    _bundles: dict[int, Path]  # each version's folder

    def _model_record(self) -> Any:
        return self._model

    def _version_record(self, number: int) -> Any:
        return self._versions.get(number)

    def _version_records(self) -> Iterable[Any]:
        return self._versions.values()

    def _fetch_bundle(self, entry: Any, digest: str) -> Path:
        return self._bundles[entry.version]


def take_snapshot(name: str) -> Snapshot | None:
    """Read the model from the home's registry, or return None if MLflow has to answer.

    That is so for another registry, for workspaces, for tables with unknown columns, for a missing model and
    for remote files. It is also so when there is something to write: a move of the home, or of the champion.
    """
    database = local_database()
    if not (database and is_model_name(name)) or registry_uri() != tracking_uri():
        return None
    if any(map(os.environ.get, ("MLFLOW_ENABLE_WORKSPACES", "MLFLOW_WORKSPACE"))):
        return None
    address = f"{database.as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, timeout=20, uri=True)) as connection:
        connection.execute("BEGIN")
        if _has_known_columns(connection) and not moved_experiments(connection, database.parent / ARTIFACTS):
            return _read(connection, name)
    return None


def _has_known_columns(connection: sqlite3.Connection) -> bool:
    query = "SELECT name FROM pragma_table_info(?)"
    return all(
        {column for (column,) in connection.execute(query, [table])} == set(columns.split())
        for table, columns in _COLUMNS.items()
    )


def _read(connection: sqlite3.Connection, name: str) -> Snapshot | None:
    def select(columns: str, table: str) -> list[Any]:
        query = f"SELECT {columns} FROM {table} WHERE name = ? AND workspace = 'default' ORDER BY 1"
        return connection.execute(query, [name]).fetchall()

    model = _ModelRecord(
        dict(select("key, value", "registered_model_tags")),
        dict(select("alias, version", "registered_model_aliases")),
    )
    if not select("name", "registered_models") or has_unrecorded_move(model):
        return None
    tags: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for number, key, value in select("version, key, value", "model_version_tags"):
        tags[number][key] = value
    versions, bundles = {}, {}
    rows = select("version, current_stage, creation_time, run_id, source", "model_versions")
    for number, stage, created, run_id, source in rows:
        if stage != _DELETED:
            versions[number] = _VersionRecord(number, created, run_id, source or "", tags[number])
            if not (folder := local_path(artifact_uri(versions[number], BUNDLE))):
                return None
            bundles[number] = folder
    return Snapshot(name, model, versions, bundles)
