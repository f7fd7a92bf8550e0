"""Counting what became of a label's clicks, and saying why click files cannot label a log."""

import logging
import math
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from ctrflow.data.clicks.matching import Clicks, ClickStatus
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.storage.histogram import Histogram
from ctrflow.errors import InputError, TooFewRows, quote
from ctrflow.records import Record

log = logging.getLogger(__name__)

SILENT_CLICKS = 200  # a stretch of rows without a click is suspect if it should have had this many

Tables = Callable[[], Iterable[pa.Table]]  # each call starts again from the first row


class ClickCounts(Record):
    """What became of the events in one label's click files. A retrain counts no click of a trained row."""

    counted: int  # the first click within each row's window
    repeated: int  # further clicks within a window
    no_row: int  # clicks whose id no row has
    early: int  # clicks before their rows
    late: int  # clicks after their rows' windows
    closed_until: float  # rows after this time were withheld, since their windows were still open

    def __str__(self) -> str:
        """Returns the counts as a clause, such as "950 counted, 12 repeated, 3 too late"."""
        others = {
            "repeated": self.repeated,
            "with no row": self.no_row,
            "too early": self.early,
            "too late": self.late,
        }
        return ", ".join([f"{self.counted:,} counted", *(f"{n:,} {kind}" for kind, n in others.items() if n)])


def count_clicks(clicks: Clicks, tables: Tables, history: Past | None) -> ClickCounts:
    """Returns the counts, once `clicks` has labelled all rows. `tables` yields those that are to be split.

    Raises TooFewRows if the click files have yet to reach the rows, and InputError if no click fits a row.
    """
    source, where = clicks.source, f"data.events.{clicks.label.name}"

    def times() -> Iterable[np.ndarray]:
        return (table[clicks.row_time.key].to_numpy() for table in tables())

    if (first := min((some.min(initial=math.inf) for some in times()), default=math.inf)) == math.inf:
        raise TooFewRows(f"{source.data.origin} has no rows to split.")
    closed_until = clicks.closed_until(times)
    is_waiting = closed_until < first
    if is_waiting and source.missing_from < math.inf:
        raise TooFewRows(f"{where}: a file of {source.config.origin} is still being written.")
    if not len(clicks.hashes):
        raise TooFewRows(
            f"{where}: no click is at {source.config.origin} yet, so no row's label is known. "
            "Check the path, or run again once clicks have come."
        )
    statuses = clicks.statuses[_are_new(clicks, history)] if history else clicks.statuses
    no_row, early, late, repeated, counted = np.bincount(statuses, minlength=len(ClickStatus)).tolist()
    is_behind = bool(source.time) and clicks.times.max() < first
    if len(statuses) and not (clicks.statuses == ClickStatus.COUNTED).any() and (early or not is_behind):
        raise _mismatch(clicks, early, late, may_be_behind=bool(history and not source.time))
    if is_waiting:
        end = f"reach {show_time(closed_until + clicks.window)}" if closed_until > -math.inf else "are later"
        raise TooFewRows(
            f"{where}: every row's window of {source.config.window} is still open, since the rows begin at "
            f"{show_time(first)} and the {'clicks' if source.time else 'logs'} {end}. "
            "Run again once more have come, or shorten the window."
        )
    return ClickCounts(
        counted=counted, repeated=repeated, no_row=no_row, early=early, late=late, closed_until=closed_until
    )


def log_clicks(clicks: Clicks, counts: ClickCounts, tables: Tables) -> None:
    """Logs the counts, and warns of the longest stretch of rows without a click if files seem to be lost."""
    log.info("%-9s %s: %s", "clicks", quote(clicks.label.name), counts)
    histogram = Histogram(4096, classes=2)
    for table in tables():
        times = table[clicks.row_time.key].to_numpy()
        is_closed = times <= counts.closed_until
        histogram.add(times[is_closed], table[clicks.label.key].to_numpy()[is_closed])
    rows, positives = histogram.counts.sum(axis=1), histogram.counts[:, 1]
    if not positives.any():
        return
    stretch = np.cumsum(positives > 0)  # a number for each run of cells between two that have clicks
    sizes = np.bincount(stretch, rows * (positives == 0))
    if sizes.max() * positives.sum() / (rows.sum() - sizes.max()) >= SILENT_CLICKS:
        span = histogram.starts[(stretch == sizes.argmax()) & (positives == 0)]
        log.warning(
            "Warning: none of the %s rows from %s to %s has a click in %s, so they count as non-clicks. "
            "Check whether click files are missing.",
            f"{int(sizes.max()):,}",
            show_time(span[0]),
            show_time(span[-1]),
            clicks.source.config.origin,
        )


def _are_new(clicks: Clicks, history: Past) -> np.ndarray:
    """Returns [clicks] bool, which is false for the clicks of rows that the continued model has learnt."""
    hashes, entries = clicks.hashes, history.ingest_log.entries
    is_trained = np.zeros(len(hashes), bool)  # set for the first click of each id
    for known in map(history.hashes, entries):
        places = np.minimum(np.searchsorted(hashes, known), len(hashes) - 1)
        is_trained[places[hashes[places] == known]] = True
    is_new = ~is_trained[np.searchsorted(hashes, hashes)]
    # The oldest files have dropped their hashes, so a click without a row may be of one of their rows.
    forgotten = [entry.times[1] for entry in entries if entry.start is None and entry.times]
    is_old = clicks.times <= max(forgotten, default=-math.inf) + clicks.window
    return np.asarray(is_new & ~(is_old & (clicks.statuses == ClickStatus.NO_ROW)))


def _mismatch(clicks: Clicks, early: int, late: int, may_be_behind: bool) -> InputError:
    """Returns the error for click files in which no click counts."""
    source, where = clicks.source, f"data.events.{clicks.label.name}"
    if early or late:
        return InputError(
            f"{where}: no click of {source.config.origin} lies within {source.config.window} after its row: "
            f"{early:,} come too early, and {late:,} too late. Check the time zones, time_format and window."
        )
    return (TooFewRows if may_be_behind else InputError)(
        f"{where}: no click of {source.config.origin} has the {' and '.join(map(quote, source.data.id))} of "
        "a row, so the ids probably differ. Write them in the same way in the logs and in the click files."
    )
