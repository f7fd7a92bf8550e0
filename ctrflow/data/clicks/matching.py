"""Labelling rows with the clicks that have their ids, and finding which rows' windows have closed.

A row's *window* is the time after the row in which a click counts. Times are in seconds.
"""

import math
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import pyarrow as pa

from ctrflow.data.clicks.files import ClickFiles
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.splitting.clocks import FAR_AHEAD, Times, end_of_log
from ctrflow.data.values.columns import click_time_key, id_columns, time_column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.jit import jit

ROUNDING = 1.0  # a click may come this long before its row, since one of the two times may be rounded
USUAL_RATE_CLICKS = 1000  # the usual rate of clicks is taken from at least this many, if there are so many


class ClickStatus(IntEnum):
    """What became of a click. If several rows have its id, as copies do, the highest status holds."""

    NO_ROW = 0
    EARLY = 1  # it came before its row
    LATE = 2  # it came after its row's window
    REPEATED = 3  # it came within the window, after another click
    COUNTED = 4


class Clicks:
    """All the clicks of one label, sorted by id and then by time. Each takes 17 bytes of memory."""

    def __init__(self, source: ClickFiles, batches: Iterable[pa.Table]) -> None:
        """`batches` are checked clicks, as `source.read` gives them."""
        time, key = time_column(source.data), click_time_key(source.label)
        assert time  # the config has checked it
        self.source, self.row_time, self.window = source, time, source.config.window.seconds
        self.label = source.label_column
        self._identity = Identity.of_ids(id_columns(source.data), time)
        pieces = [(np.empty(0, np.uint64), np.empty(0))]
        for batch in batches:
            times = batch[key].to_numpy() if source.time else np.zeros(len(batch))
            pieces.append((self._identity.of(batch), times))
        hashes, times = map(np.concatenate, zip(*pieces, strict=True))
        del pieces
        order = np.lexsort((times, hashes))
        self.hashes, self.times = hashes[order], times[order]  # the times are 0 if the files have none
        self.statuses = np.zeros(len(order), np.uint8)  # a ClickStatus each, by the rows labelled so far

    @classmethod
    def read(cls, source: ClickFiles, quarantine: Quarantine) -> "Clicks":
        """Reads and checks all the click files of a label."""
        return cls(source, (rows.table for file in source.files for rows in source.read(file, quarantine)))

    def add_label(self, rows: pa.Table) -> pa.Table:
        """Returns checked rows with the label and, if clicks have times, the time of each row's first click.

        `rows` must have the columns of `data.id` and `data.time`. A row whose window is still open gets a 0
        unless its click has come already, so see `closed_until`.
        """
        hashes = self._identity.of(rows)
        times = np.array(rows[self.row_time.key]) if self.source.time else np.zeros(len(rows))
        starts = np.searchsorted(self.hashes, hashes)
        first = _first_clicks(self.hashes, self.times, self.statuses, hashes, times, starts, self.window)
        has_none = np.isnan(first)
        rows = rows.append_column(self.label.key, pa.array((~has_none).astype(np.int8)))
        if not self.source.time:
            return rows
        return rows.append_column(click_time_key(self.label.name), pa.array(first, mask=has_none))

    def closed_until(self, row_times: Times) -> float:
        """Returns the latest time that a row may have for its label to be final, or minus infinity.

        That is one window before the end of the clicks, or of the log if clicks have no times. As in a log,
        a thin tail does not move the end. `row_times` must yield at least one row.
        """
        end = end_of_log(row_times)
        # Clicks far beyond the log prove nothing about the log's own period, and may have a wrong clock.
        times = np.sort(self.times[self.times <= end + self.window + FAR_AHEAD])
        if not len(times):
            return -math.inf
        if self.source.time:
            # The rate of clicks long ago must not make today's clicks look like a thin tail.
            start = np.searchsorted(times, min(some.min(initial=math.inf) for some in row_times()))
            recent = times[max(min(int(start), len(times) - USUAL_RATE_CLICKS), 0) :]
            end = end_of_log(lambda: [recent])
        return min(end, math.nextafter(self.source.missing_from, -math.inf)) - self.window


@jit(nogil=True)
def _first_clicks(
    hashes: np.ndarray,
    times: np.ndarray,
    statuses: np.ndarray,
    row_hashes: np.ndarray,
    row_times: np.ndarray,
    starts: np.ndarray,
    window: float,
) -> np.ndarray:
    """Returns [rows] float64: the time of each row's first click, or NaN. It also raises `statuses`.

    The first three arrays are [clicks]. `starts` is [rows]: where each row's hash would sort among `hashes`.
    """
    first = np.full(len(row_hashes), np.nan)
    for row in range(len(first)):
        click = starts[row]
        while click < len(hashes) and hashes[click] == row_hashes[row]:
            if times[click] < row_times[row] - ROUNDING:
                status = ClickStatus.EARLY
            elif times[click] > row_times[row] + window:
                status = ClickStatus.LATE
            elif np.isnan(first[row]):
                status, first[row] = ClickStatus.COUNTED, max(times[click], row_times[row])
            else:
                status = ClickStatus.REPEATED
            statuses[click] = max(statuses[click], status.value)
            click += 1
    return first
