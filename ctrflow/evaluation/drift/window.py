"""Reading the window: the newest rows of a pipeline's traffic, from the request log or from data files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.clicks.matching import Clicks
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.side_tables import own_columns
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.joining import stored_joins
from ctrflow.data.sources.locations import NoFiles, find_files
from ctrflow.data.sources.request_logs import ID, ROLE, without_shadows
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import end_of_log
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.tasks import NO_LABEL, stored_labels, with_implied_labels
from ctrflow.data.values.columns import Column, id_columns, label_columns, time_column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.evaluation.drift.request_labels import ROW, RequestLabels
from ctrflow.evaluation.drift.request_log_format import check_format

VERSION, TIME = (
    Column(name="ctrflow_version", role="group", nulls=()),
    Column(name="ctrflow_time", role="time"),
)


class Window(NamedTuple):
    """The newest rows of traffic, from older to newer, and any labels that came with them."""

    rows: pa.Table | None  # checked rows with the columns of a request, or None if there is no row
    labels: Mapping[str, np.ndarray] = {}  # [rows] for each label's name, with NO_LABEL where it is not known
    dates: tuple[datetime, datetime] | None = None  # of the first and the last row, if the rows have dates


def from_data_files(bundle: Bundle, source: Source, limit: int) -> Window:
    """Returns the last `limit` rows of the source's newest files, with their labels.

    If the source has a `past`, the rows that this earlier model was trained on are left out. Labels within
    `data.label_delay` of the log's end count as not known, and so do those whose windows are still open.
    """
    config, past = source.config, source.past
    labels, time = label_columns(config), time_column(config)
    tables = source.plan_joins(bundle.signature.inputs)
    identifying = past.ingest_log.identity.needed if past else ()
    wanted = [*own_columns(bundle.signature.inputs, tables), *identifying, time]
    wanted += id_columns(config) if config.events else []
    log_columns = list(dict.fromkeys(filter(None, wanted)))
    quarantine = Quarantine(config.max_bad_rows)

    def read(file: DataFile) -> Iterator[pa.Table]:
        earlier = past.by_place.get(str(file), [])[:1] if past else []  # the file that this one has replaced
        for _, (rows, numbers) in source.only([file]).read_logs(log_columns, (), quarantine, labels):
            if past and time and source.is_table and past.trained_until is not None:
                # A compaction brings back old rows, whose hashes the ingest log may have dropped.
                rows = rows.filter(rows[time.key].to_numpy() > past.trained_until)
            elif past and (past.ingest_log.time or past.ingest_log.declared):
                rows = rows.filter(~past.has_trained(rows))
            elif earlier:
                # Leaving out every equal row would leave out the common ones, which looks like drift.
                rows = rows.filter(numbers > earlier[0].trained)
            yield rows

    if (rows := _last(map(read, _newest_first(source.logs)), limit)) is None:
        return Window(None)
    with stored_joins(source, tables, quarantine) as joins:
        for join in joins:
            rows = join.complete(rows)
    times = rows[time.key].to_numpy() if time else np.zeros(len(rows))
    end = end_of_log(lambda: [times]) - config.label_delay.seconds if config.label_delay else np.inf
    known_until = dict.fromkeys(config.labels, end)
    for clicks in (Clicks.read(files, quarantine) for files in source.clicks):
        rows = clicks.add_label(rows)
        known_until[clicks.label.name] = min(end, clicks.closed_until(lambda: [times]))
    rows = with_implied_labels(rows, labels, config.given)
    known = {
        label.name: np.where(times > known_until[label.name], NO_LABEL, stored_labels(rows, label))
        for label in labels
    }
    has_dates = time and isinstance(bundle.manifest.data.trained_through, datetime)
    return Window(bundle.as_requests(rows), known, _dates(times) if has_dates else None)


def files_so_far(pattern: str, base: Path) -> list[DataFile]:
    """Returns the matching files, newest first. There may be none, as before a server has logged any."""
    try:
        return _newest_first(find_files(pattern, base))
    except NoFiles:
        return []


def written_within(seconds: float, files: Sequence[DataFile]) -> list[DataFile]:
    """Returns the files that are not known to be older than `seconds`."""
    return [file for file in files if not seconds < file.age() < float("inf")]


def from_request_log(
    bundle: Bundle, versions: Collection[int], files: Sequence[DataFile], limit: int
) -> Window:
    """Returns the last `limit` logged rows that these versions answered. `files` are newest first."""
    columns = [*bundle.signature.inputs, *bundle.signature.optional_inputs]
    if (
        rows := _last((_answered(file, versions, dict.fromkeys([*columns, TIME])) for file in files), limit)
    ) is None:
        return Window(None)
    return Window(rows, dates=_dates(rows[TIME.key].to_numpy()))


def labelled_scores(
    versions: Collection[int],
    files: Sequence[DataFile],
    label_files: Sequence[DataFile],
    label: Column,
    limit: int,
    output: str = SCORE,
    others: Sequence[Column] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Joins label files to the request log. Returns the newest labels, and the scores that were sent.

    Both results are [rows], with about `limit` rows if there are that many. `files` are the request log's,
    and `output` names the label's score. A label file that lacks `label` is skipped if it has one of the
    `others`.
    """
    score = Column(name=f"ctrflow_{output}", role="dense")

    found, scores, count = [np.empty(0, np.int8)], [np.empty(0)], 0
    # More labels are read than are needed, since the log may hold only a sample of the requests.
    if not (known := RequestLabels.read(label_files, label, others, enough=20 * limit)):
        return found[0], scores[0]
    for rows in (rows for file in files for rows in _answered(file, versions, [ID, ROW, score])):
        labels = known.of(rows[ID.key], rows[ROW.key].to_numpy())
        found.append(labels[labels != NO_LABEL])
        scores.append(rows[score.key].to_numpy()[labels != NO_LABEL])
        count += len(found[-1])
        if count >= limit:
            break
    return np.concatenate(found), np.concatenate(scores)


def _answered(file: DataFile, versions: Collection[int], columns: Iterable[Column]) -> Iterator[pa.Table]:
    """Yields the rows of a log file if one of these versions wrote it, without the rows scored in shadow.

    Each file holds the requests of one version, and has that version's columns.
    """
    check_format(file)
    raw = RawFile(file, FileFormat(), [])
    first = next(raw.read([VERSION]), None)
    if first and first.table[VERSION.key][0].as_py() in map(str, versions):
        for rows, _ in map(without_shadows, raw.read([ROLE, *columns])):
            yield rows.drop_columns(ROLE.key)


def _dates(times: np.ndarray) -> tuple[datetime, datetime] | None:
    """Returns the first and the last of these Unix times, or None if a wrong clock has made one no date."""
    try:
        return datetime.fromtimestamp(times.min(), UTC), datetime.fromtimestamp(times.max(), UTC)
    except (ValueError, OverflowError):
        return None


def _newest_first(files: Sequence[DataFile]) -> list[DataFile]:
    """Sorts files by age in minutes. Among files of one age, as after a copy, later names come first."""
    return sorted(files, key=lambda file: -(min(file.age(), 1e12) // 60))[::-1]


def _last(files: Iterable[Iterator[pa.Table]], limit: int) -> pa.Table | None:
    """Returns up to `limit` rows, from older to newer, from the ends of `files`, which come newest first."""
    kept: list[pa.Table] = []
    for tables in files:
        room, tail = limit - sum(map(len, kept)), None
        for table in filter(len, tables):
            tail = (table if tail is None else pa.concat_tables([tail, table]))[-room:]
        kept += [] if tail is None else [tail]
        if tail is not None and len(tail) == room:
            break
    return compact(pa.concat_tables(kept[::-1])) if kept else None
