"""Finding the log files that a model has not seen, apart from those that are still being written."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

log = logging.getLogger(__name__)

# A file that is cut short may have a writer that pauses. After this long, the file is bad input.
WRITING_SECONDS = 600


class Arrivals(NamedTuple):
    """The state of the log files at the start of a retrain."""

    source: Source  # all the log files that are complete
    new: tuple[DataFile, ...]  # the complete files that the model has not seen
    unfinished: tuple[DataFile, ...]  # the files that are still being written


def find_arrivals(
    source: Source, seen: Collection[str], settle: float, columns: Sequence[Column]
) -> Arrivals:
    """Finds the complete files whose keys are not among those `seen`.

    It first waits until every file is `settle` seconds old, to notice files that still grow. `columns` are
    the columns that the logs must have.
    """
    ages = {file: file.age() for file in source.logs}
    time.sleep(min(max([0, *(settle - age for age in ages.values())]), settle))
    recent = [file for file, age in ages.items() if age < max(WRITING_SECONDS, settle)]
    growing = {file for file in recent if source.has_changed(file)}
    stable = source.only([file for file in source.logs if file not in growing])
    unseen = {stable.key(file): file for file in reversed(stable.logs) if stable.key(file) not in seen}
    last_seen = next((file for file in reversed(stable.logs) if stable.key(file) in seen), None)
    fresh = (file for file in unseen.values() if file in recent)
    cut_short = {file for file in fresh if _is_cut_short(file, last_seen, source, columns)}
    for file in (unfinished := tuple(file for file in source.logs if file in growing | cut_short)):
        log.warning("Warning: %s seems to be still being written, so it is left for the next run.", file)
    new = tuple(file for file in reversed(unseen.values()) if file not in cut_short)
    return Arrivals(stable.only([file for file in stable.logs if file not in cut_short]), new, unfinished)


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


def _is_cut_short(
    file: DataFile, earlier: DataFile | None, source: Source, columns: Sequence[Column]
) -> bool:
    """Returns whether a file seems to end in the middle of being written.

    Some exporters write no last line end, so a missing one is enough only if the `earlier` file has one.
    """
    try:
        start, end = file.ends()
        if start == b"PAR1":
            return end != start
        if not end.endswith(b"\n"):
            if earlier and earlier.ends()[1].endswith(b"\n"):
                return True
            raw = RawFile(file, source.config, [column.name for column in columns])
            raw.require([column for column in columns if column.is_required])
            for _ in raw.read(raw.present(columns), Quarantine(source.config.max_bad_rows)):
                pass
    except InputError:
        return True
    return False
