"""The work of `ctrflow ingest` and `ctrflow erase`, and the live state's line in `ctrflow status`."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ctrflow.config.loading import load_config
from ctrflow.config.schema import Config
from ctrflow.data.incremental.arrivals import find_arrivals
from ctrflow.data.incremental.ingest_log import IngestLog
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.values.columns import feature_columns, fold
from ctrflow.environment import home, make_private_folder
from ctrflow.errors import CtrflowError, InputError, quote, suggest
from ctrflow.features.live.definitions import Definitions
from ctrflow.records import Record
from ctrflow.registry.versions import NoSuchModel, RegisteredModel, open_model
from ctrflow.serving.live.erasing import erase_keys
from ctrflow.serving.live.files import FileFeed, fed_files
from ctrflow.serving.live.store import StoreDown, open_store

log = logging.getLogger(__name__)

WATCH_SECONDS = 2  # between two looks at the files


class IngestResult(Record):
    """What `ctrflow ingest` has fed to the store."""

    name: str
    files: int  # the log files and click files that had not been fed yet
    rows: int
    clicks: int  # from click files, or on rows that had been fed without them
    bad_rows: int  # set aside, under data.max_bad_rows

    def __str__(self) -> str:
        if not self.files:
            return f"The store of {self.name} or its champion has all these files already."
        clicks = f" and {self.clicks:,} clicks" * bool(self.clicks)
        bad = f" {self.bad_rows:,} bad rows were set aside." * bool(self.bad_rows)
        return f"Fed {self.rows:,} rows{clicks} from {self.files:,} file(s) to the store of {self.name}.{bad}"


class LiveStatus(Record):
    """How fresh the champion's live features are."""

    newest: datetime  # the time of the newest row in the champion's bundle or in the store
    age_seconds: float
    store: str
    store_error: str | None  # why the store cannot be read, if it cannot

    def __str__(self) -> str:
        units = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
        unit, size = next((pair for pair in units if self.age_seconds >= 2 * pair[1]), units[-1])
        age = f"{self.age_seconds / size:,.0f} {unit} old"
        newest = f"the newest event is of {self.newest:%Y-%m-%d %H:%M:%S} UTC"
        return f"Live features are {age}: {newest}. {self.store_error or f'The store is {self.store}.'}"


class _Trained(NamedTuple):
    """What the champion's live state covers."""

    files: Collection[str] = ()  # the `Source.key` of each log file
    newest: float = 0  # the time of the newest row, in seconds


def live_status(model: RegisteredModel, champion: int) -> LiveStatus | None:
    """Returns the age of a champion's live features, or None if it has none."""
    if not (recorded := model.live(champion)):
        return None
    store, newest, error = open_store(model.name, recorded.store), recorded.newest, None
    try:
        newest = max(newest, store.marks().newest)
    except StoreDown as down:
        error = str(down)
    moment, age = datetime.fromtimestamp(newest, UTC), max(time.time() - newest, 0)
    return LiveStatus(newest=moment, age_seconds=age, store=str(store), store_error=error)


def erase(path: Path, column: str, values: Sequence[str]) -> str:
    """Erases the keys with these values in `column`, for the config at `path`. Returns what was done."""
    config, definitions = _open(path)
    if not (key := next((key for key in definitions.keys if fold(key.name) == fold(column)), None)):
        hint = suggest(column, definitions.config.key_names, "Its keys are")
        raise InputError(f"No counter or history of {path} is keyed by {quote(column)}. {hint}")
    deleted = erase_keys(open_store(config.name, config.serving.store), key, values)
    return (
        f"Erased {len(set(values)):,} value(s) of {key.name} from the live features, and {deleted:,} "
        "event(s) from the store. The log files and the registered bundles are unchanged."
    )


def ingest(path: Path, data: str | None) -> IngestResult:
    """Feeds the new files of the config at `path` to its store. `data` takes the place of `data.path`."""

    def stop(file: DataFile, error: InputError) -> None:
        raise error

    config, definitions = _open(path)
    source = _source(config, path, data)
    return _ingest(config, definitions, source, _trained(config.name) or _Trained(), stop)


def watch(path: Path, data: str | None) -> None:
    """Does what `ingest` does whenever a file changes, until the process is stopped.

    Nothing is fed before there is a champion with live features, since its bundle will cover the files so
    far. A fault is logged once, and holds back no other file.
    """
    _open(path)
    handled, faults = None, set[str]()

    def warn(file: DataFile | None, error: Exception) -> None:
        if str(error) not in faults:
            faults.add(str(error))
            log.warning("Warning: %s could not be fed to the store: %s", file or "new files", error)

    while True:
        try:
            config, definitions = _open(path)
            source = _source(config, path, data)
            if source.stamps != handled and (trained := _trained(config.name)):
                result = _ingest(config, definitions, source, trained, warn)
                handled = source.stamps
                if result.files:
                    log.info("%s", result)
        except (CtrflowError, OSError) as error:
            warn(None, error)
        time.sleep(WATCH_SECONDS)


def _open(path: Path) -> tuple[Config, Definitions]:
    config = load_config(path)
    if not (definitions := Definitions.of(config.features, config.data)):
        raise InputError(f"{path} has no features.live, so its model has no store of events.")
    return config, definitions


def _source(config: Config, path: Path, data: str | None) -> Source:
    return Source.open(
        config.data.model_copy(update={"path": data or config.data.path}), path.absolute().parent
    )


def _trained(name: str) -> _Trained | None:
    """Returns what the champion's live state covers, or None if it has no such state."""
    with suppress(NoSuchModel), open_model(name) as model:
        if (champion := model.alias()) and (live := model.live(champion)):
            return _Trained(
                {entry.key for entry in IngestLog.read(model.handover(champion)).entries}, live.newest
            )
    return None


def _ingest(
    config: Config,
    definitions: Definitions,
    source: Source,
    trained: _Trained,
    on_fault: Callable[[DataFile, InputError], None],
) -> IngestResult:
    """Feeds the complete files that neither the store nor `trained` has. Rows go before their clicks."""
    make_private_folder(home() / "live")
    with FileLock(home() / "live" / f"{config.name}.ingest.lock"):
        store = open_store(config.name, config.serving.store)
        kept = [
            column for column in feature_columns(config.features, config.data) if column.role == "categorical"
        ]
        done = fed_files(store)
        needed = [*definitions.event_columns, *definitions.labels]
        columns = source.log_columns(needed, source.plan_joins(needed))
        arrivals = find_arrivals(source, {*done, *trained.files}, config.retrain.settle.seconds, columns)
        feed = FileFeed(store, arrivals.source, definitions, kept, trained.newest)

        jobs = [(file, feed.feed_log) for file in arrivals.new] + [
            (file, partial(feed.feed_clicks, own))
            for own in arrivals.source.clicks
            for file in own.files
            if own.label + arrivals.source.key(file) not in done
        ]
        files = 0
        for file, feed_file in jobs:
            try:
                feed_file(file)
                files += 1
            except InputError as error:
                on_fault(file, error)
    rows, clicks = feed.events["rows"], feed.events["clicks"] + feed.events["corrections"]
    return IngestResult(name=config.name, files=files, rows=rows, clicks=clicks, bad_rows=feed.bad_rows)
