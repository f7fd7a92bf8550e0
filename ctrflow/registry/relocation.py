"""Pointing the registry of a home that was copied or moved at the home's own files.

MLflow stores the absolute address of every experiment, run and model version, and has no call that changes
one. So this module rewrites the addresses in SQLite, which also puts MLflow's own UI and loaders right.
Only this module and `snapshot` know the names of MLflow's tables.
"""

import logging
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from ctrflow.stages import publish

log = logging.getLogger(__name__)

ARTIFACTS = "artifacts"  # the folder of a home that holds one folder for each experiment
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def local_path(uri: str) -> Path | None:
    """The path that an artifact's address names, or None if the artifact is in a remote store."""
    if (parts := urlparse(uri)).scheme not in ("", "file"):
        return None
    return Path(url2pathname(parts.path) if parts.scheme else uri)


def relocate(database: Path) -> None:
    """Rewrite the addresses in `database` that lie in another home. If there are none, nothing is written."""
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        if not (moves := moved_experiments(connection, database.parent / ARTIFACTS)):
            return
        for old_uri, old, new in moves:
            _copy_missing_runs(connection, old_uri, old, new)
        for old_uri, _, new in moves:
            for table, column in _ADDRESSES:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": old_uri, "new": new.as_uri()},
                )
    log.info("The registry was made in %s. It now uses the files in %s.", old.parents[1], database.parent)


def moved_experiments(connection: sqlite3.Connection, root: Path) -> list[tuple[str, Path, Path]]:
    """The stored address, the old folder and the new folder of each experiment that is outside `root`."""
    moves = []
    rows = connection.execute("SELECT experiment_id, name, artifact_location FROM experiments").fetchall()
    for number, name, uri in rows:
        old = local_path(uri or "")
        # ctrflow names the folder after the experiment. MLflow, left to itself, names it after the number.
        is_ours = old and old.parent.name == ARTIFACTS and (old.name == name or old.name != str(number))
        if old and is_ours and old.parent != root:
            moves.append((uri, old, root / old.name))
    return moves


def _copy_missing_runs(connection: sqlite3.Connection, old_uri: str, old: Path, new: Path) -> None:
    """Copy the runs that only the old home has. Under 0.1.0, a copied home stored its new runs there."""
    query = "SELECT run_uuid FROM runs WHERE instr(artifact_uri, ? || '/') = 1"
    for (run,) in connection.execute(query, [old_uri]).fetchall():
        if not (new / run).exists() and (old / run).is_dir():
            publish(new / run, partial(shutil.copytree, old / run, dirs_exist_ok=True))
