"""Finding the log files that a model has not seen, apart from those that are still being written."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ctrflow.data.clicks.files import ClickFiles
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.values.columns import Column, click_time_key
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

log = logging.getLogger(__name__)

# A file that is cut short may have a writer that pauses. After this long, the file is bad input.
WRITING_SECONDS = 600


class Arrivals(NamedTuple):
    """The state of the log files at the start of a retrain."""

    source: Source  # all the log files and click files that are complete
    new: tuple[DataFile, ...]  # the complete log files that the model has not seen
    unfinished: tuple[DataFile, ...]  # the files that are still being written


def find_arrivals(
    source: Source, seen: Collection[str], settle: float, columns: Sequence[Column]
) -> Arrivals:
    """Finds the complete files whose keys are not among those `seen`.

    It first waits until every file is `settle` seconds old, to notice files that still grow. `columns` are
    the columns that the logs must have.
    """
    watched = dict.fromkeys([*source.logs, *(file for own in source.clicks for file in own.files)])
    ages = {file: file.age() for file in watched}
    time.sleep(min(max([0, *(settle - age for age in ages.values())]), settle))
    recent = [file for file, age in ages.items() if age < max(WRITING_SECONDS, settle)]
    growing = {file for file in recent if source.has_changed(file)}
    cut_short = {file for own in source.clicks for file in _cut_short_clicks(own, {*recent} - growing)}
    source = replace(
        source, clicks=tuple(_without_unfinished(own, growing | cut_short) for own in source.clicks)
    )
    stable = source.only([file for file in source.logs if file not in growing])
    unseen = {stable.key(file): file for file in reversed(stable.logs) if stable.key(file) not in seen}
    last_seen = next((file for file in reversed(stable.logs) if stable.key(file) in seen), None)
    fresh = (file for file in unseen.values() if file in recent)
    cut_short |= {
        file for file in fresh if _is_cut_short(file, last_seen, partial(_read_log, source, columns))
    }
    unfinished = tuple(file for file in watched if file in growing or file in cut_short)
    new = tuple(file for file in reversed(unseen.values()) if file not in cut_short)
    return Arrivals(stable.only([file for file in stable.logs if file not in cut_short]), new, unfinished)


def warn_of_unfinished(files: Iterable[DataFile]) -> None:
    """Tells the user about files that are left out since they are still being written."""
    for file in files:
        log.warning("Warning: %s seems to be still being written, so it is left for the next run.", file)


def increment(arrivals: Arrivals, history: Past) -> Source:
    """Returns the source for a retrain: the files with rows that were held out, and then the new files.

    The source carries `history`, so that splitting it leaves the trained rows out.
    """
    source, entries = arrivals.source, history.entries
    history = replace(
        history,
        present={source.key(file): str(file) for file in source.logs},
        unfinished=frozenset(map(str, arrivals.unfinished)),
    )
    known = {source.key(file): file for file in source.logs if source.key(file) in entries}
    unfinished = [known[key] for key, entry in entries.items() if key in known and entry.is_unfinished]
    return source.only([*unfinished, *arrivals.new], history)


def _cut_short_clicks(clicks: ClickFiles, recent: Collection[DataFile]) -> list[DataFile]:
    """Returns those of the `recent` files that are click files of this label, and seem to be cut short."""

    def read(file: DataFile) -> Iterable[object]:
        return clicks.read(file, Quarantine(clicks.data.max_bad_rows))

    pairs = zip(clicks.files, (None, *clicks.files), strict=False)
    return [file for file, earlier in pairs if file in recent and _is_cut_short(file, earlier, read)]


def _without_unfinished(clicks: ClickFiles, unfinished: Collection[DataFile]) -> ClickFiles:
    """Returns the click files without the unfinished ones, whose clicks must not be taken for absent.

    So no window closes beyond the first click of such a file. If that click cannot be read yet, as in
    Parquet, the files after it wait too. If clicks have no times, the file may hold a click of any row.
    """
    files, missing_from = [], math.inf
    for file in clicks.files:
        if file not in unfinished:
            files.append(file)
        elif not clicks.time:
            missing_from = -math.inf
        elif (first := _first_click_time(clicks, file)) is not None:
            missing_from = min(missing_from, first)
        else:
            break
    return replace(clicks, files=tuple(files), missing_from=missing_from)


def _first_click_time(clicks: ClickFiles, file: DataFile) -> float | None:
    """Returns the earliest time at the start of a file that is being written, if that can be read."""
    with suppress(InputError):
        for rows, _ in clicks.read(file, Quarantine(clicks.data.max_bad_rows + 1)):
            # The last row may be cut within its time.
            if len(times := rows[click_time_key(clicks.label)].to_numpy()[:-1]):
                return float(times.min())
    return None


def _read_log(source: Source, columns: Sequence[Column], file: DataFile) -> Iterable[object]:
    """Returns a log file's checked batches, with those of `columns` that the file has."""
    raw = RawFile(file, source.config, [column.name for column in columns])
    raw.require([column for column in columns if column.is_required])
    return raw.read(raw.present(columns), Quarantine(source.config.max_bad_rows))


def _is_cut_short(
    file: DataFile, earlier: DataFile | None, read: Callable[[DataFile], Iterable[object]]
) -> bool:
    """Returns whether a file seems to end in the middle of being written.

    Some exporters write no last line end, so a missing one is enough only if the `earlier` file has one.
    Otherwise the file is cut short if `read` fails on it.
    """
    try:
        start, end = file.ends()
        if start == b"PAR1":
            return end != start
        if not end.endswith(b"\n"):
            if earlier and earlier.ends()[1].endswith(b"\n"):
                return True
            for _ in read(file):
                pass
    except InputError:
        return True
    return False
