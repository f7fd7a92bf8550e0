"""`ctrflow ingest`: finding the files that the store lacks and feeding them, once or whenever they come."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ctrflow.config.schema import Config
from ctrflow.data.incremental.arrivals import find_arrivals, warn_of_unfinished
from ctrflow.data.incremental.ingest_log import IngestLog
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.sources.tables.query import QueryResult
from ctrflow.data.values.columns import feature_columns
from ctrflow.environment import home, make_private_folder
from ctrflow.errors import CtrflowError, InputError
from ctrflow.features.live.definitions import Definitions
from ctrflow.records import Record
from ctrflow.registry.versions import NoSuchModel, open_model
from ctrflow.serving.live.commands import load_live_config
from ctrflow.serving.live.files import FileFeed, fed_files
from ctrflow.serving.live.store import open_store
from ctrflow.wording import counted

log = logging.getLogger(__name__)

WATCH_SECONDS = 2  # between two looks for changed files
# Files are also due without a change: one has waited long enough for its last line end, a rollback has
# brought back a champion that lacks some, or the store has lost its data.
RECHECK_SECONDS = 60


class IngestResult(Record):
    """What `ctrflow ingest` has fed to the store."""

    name: str
    files: int  # the log files and click files that had not been fed yet
    rows: int
    clicks: int  # from click files, or on rows that had been fed without them
    bad_rows: int  # set aside, under data.max_bad_rows
    unfinished_files: int  # left for later, since they are still being written

    def __str__(self) -> str:
        if not self.files:
            which = "the complete" if self.unfinished_files else "these"
            return f"The store of {self.name} or its champion has all {which} files already."
        clicks = f" and {counted(self.clicks, 'click')}" * bool(self.clicks)
        bad = f" {counted(self.bad_rows, 'bad row was', 'bad rows were')} set aside." * bool(self.bad_rows)
        rows, files = counted(self.rows, "row"), counted(self.files, "file")
        return f"Fed {rows}{clicks} from {files} to the store of {self.name}.{bad}"


class _Trained(NamedTuple):
    """What the champion's live state covers."""

    files: Collection[str] = ()  # the `Source.key` of each log file
    newest: float = 0  # the time of the newest row, in seconds


def ingest_once(path: Path, data: str | None) -> IngestResult:
    """Feeds the new files of the config at `path` to its store. `data` takes the place of `data.path`.

    The first bad file's InputError is raised once the good files have been fed.
    """
    config, definitions = load_live_config(path)
    source, trained = _source(config, path, data), _trained(config.name) or _Trained()
    result, faults = _feed_new_files(config, definitions, source, trained, warn_of_unfinished)
    for error in faults.values():
        if result.files:
            log.warning("%s", result)
        raise error
    return result


class Watcher:
    """Does what `ingest_once` does whenever a file may be due.

    Nothing is fed before there is a champion with live features, since its bundle will cover the files so
    far. A bad file is named once and holds back no other file. It is tried again when it, the config or a
    side table has changed.
    """

    def __init__(self, path: Path, data: str | None) -> None:
        self._path, self._data = path, data
        self._config, _ = load_live_config(path)
        self._handled: Source | None = None  # the files as they were in the last pass
        self._handled_at = 0.0  # by `time.monotonic`
        self._bad_files, self._unfinished, self._faults = set[DataFile](), set[DataFile](), set[str]()

    def run(self) -> None:
        """Keeps looking until the process is stopped."""
        while True:
            self.look()
            time.sleep(WATCH_SECONDS)

    def look(self) -> None:
        """Feeds the files that are due, and logs what was fed and what failed."""
        try:
            self._look()
        except (CtrflowError, OSError) as error:
            self._warn_once(f"Warning: new files could not be fed to the store: {error}")

    def _look(self) -> None:
        config, definitions = load_live_config(self._path)
        source, before = _source(config, self._path, self._data), self._handled
        is_same = before and config == self._config and source.stamps == before.stamps
        if is_same and time.monotonic() < self._handled_at + RECHECK_SECONDS:
            return
        if not (trained := _trained(config.name)):
            return
        if before:
            source.reuse_digests(before)
            changed = {file for file, _ in source.stamps.items() ^ before.stamps.items()}
            side_files = {file for side in (*source.sides, *before.sides) for file in side.files}
            is_read_anew = config != self._config or changed & side_files
            self._bad_files = set() if is_read_anew else self._bad_files - changed
        result, faults = _feed_new_files(
            config, definitions, source, trained, self._note_unfinished, self._bad_files
        )
        self._config, self._handled, self._handled_at = config, source, time.monotonic()
        # A query is asked again, since nothing would show that its rows have been repaired.
        self._bad_files.update(file for file in faults if not isinstance(file, QueryResult))
        for file, error in faults.items():
            self._warn_once(f"Warning: {file} could not be fed to the store: {error}")
        if result.files:
            log.info("%s", result)

    def _note_unfinished(self, files: Collection[DataFile]) -> None:
        warn_of_unfinished([file for file in files if file not in self._unfinished])
        self._unfinished = set(files)

    def _warn_once(self, message: str) -> None:
        if message not in self._faults:
            self._faults.add(message)
            log.warning("%s", message)


def _source(config: Config, path: Path, data: str | None) -> Source:
    return Source.open(config.data.at_path(data) if data else config.data, path.absolute().parent)


def _trained(name: str) -> _Trained | None:
    """Returns what the champion's live state covers, or None if it has no such state."""
    with suppress(NoSuchModel), open_model(name) as model:
        if (champion := model.alias()) and (live := model.live(champion)):
            return _Trained(
                {entry.key for entry in IngestLog.read(model.handover(champion)).entries}, live.newest
            )
    return None


def _feed_new_files(
    config: Config,
    definitions: Definitions,
    source: Source,
    trained: _Trained,
    on_unfinished: Callable[[Collection[DataFile]], None],
    skipped: Collection[DataFile] = (),
) -> tuple[IngestResult, dict[DataFile, InputError]]:
    """Feeds the complete files that neither the store nor `trained` has. Rows go before their clicks.

    Returns what was fed, and the error of each bad file.
    """
    make_private_folder(home() / "live")
    with FileLock(home() / "live" / f"{config.name}.ingest.lock"):
        store = open_store(config.name, config.serving.store)
        kept = [
            column for column in feature_columns(config.features, config.data) if column.role == "categorical"
        ]
        done = fed_files(store)
        source = source.after(trained.newest or None)
        needed = [*definitions.event_columns, *definitions.labels]
        tables = source.plan_joins(needed)
        columns, definitions = source.log_columns(needed, tables), definitions.with_side_tables(tables)
        arrivals = find_arrivals(source, {*done, *trained.files}, config.retrain.settle.seconds, columns)
        on_unfinished(arrivals.unfinished)
        feed = FileFeed(store, arrivals.source, definitions, kept, trained.newest)

        jobs = [(file, feed.feed_log) for file in arrivals.new] + [
            (file, partial(feed.feed_clicks, own))
            for own in arrivals.source.clicks
            for file in own.files
            if own.label + arrivals.source.key(file) not in done
        ]
        files, faults = 0, {}
        for file, feed_file in (job for job in jobs if job[0] not in skipped):
            try:
                feed_file(file)
                files += 1
            except InputError as error:
                faults[file] = error
    result = IngestResult(
        name=config.name,
        files=files,
        rows=feed.events["rows"],
        clicks=feed.events["clicks"] + feed.events["corrections"],
        bad_rows=feed.bad_rows,
        unfinished_files=len(arrivals.unfinished),
    )
    return result, faults
