"""Finding where a log ends, and which of its rows come from wrong clocks. No single row decides either.

Times and durations are in seconds.
"""

import math
import time as clock
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from ctrflow.config.data import DataConfig
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.storage.histogram import Histogram
from ctrflow.data.types.time import EARLIEST, LATEST, may_be_digit_dates
from ctrflow.errors import InputError
from ctrflow.threads import in_threads

DAY = 86_400
TAIL = 0.1  # the share of the rows, at either end, that may lie outside the log
THIN = 0.05  # a tail with less than this share of the usual rate of rows is no part of the log
# A row is far outside the log if it is SPANS times its file's span away, and at least FAR_AHEAD or
# FAR_BEHIND.
SPANS, FAR_AHEAD, FAR_BEHIND = 10, 3 * DAY, 365 * DAY
GAP_SPANS = 2  # so is a row that follows a gap of this many spans, and of at least FAR_AHEAD
# After a gap this long, whole files are far outside the log, until they span LASTING.
LONG_GAP, LASTING = 180 * DAY, 7 * DAY
CLOCK_SLACK = 2 * DAY  # times this near the machine's clock are believed, and later ones are yet to come

Times = Callable[[], Iterable[np.ndarray]]  # each call starts again from the first row


class TimeLimits(NamedTuple):
    """The earliest and the latest time that one file's rows may have."""

    earliest: float = -math.inf
    latest: float = math.inf
    log: tuple[float, float] = (-math.inf, math.inf)  # where most of the log lies

    def explain(self, time: float) -> InputError:
        """Returns the error for a row whose time is outside the limits. The error has no location yet."""
        return InputError(
            f"{show_time(time)} is far outside the log, which runs from about {show_time(self.log[0])} to "
            f"{show_time(self.log[1])}.",
            "Fix the time, or set such rows aside with data.max_bad_rows. "
            "If the log really has such a gap, allow it with data.max_gap.",
        )


def is_date(seconds: float) -> bool:
    """Returns whether a time is best shown as a date. If not, it is only a counter."""
    return EARLIEST <= seconds < 1e11


def show_time(seconds: float) -> str:
    """Returns a time as a UTC date for a message, or as a number if it is only a counter."""
    if is_date(seconds):
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    return f"{seconds:.15g}"


def unit_changes(before: np.ndarray | float, after: np.ndarray) -> np.ndarray:
    """Returns whether each time grew as only a change of unit explains, as from days to seconds."""
    return (np.asarray(before) > 1000) & (after >= EARLIEST) & (after > 500 * before)


def are_real(time: float, time_format: str | None) -> bool:
    """Returns whether times around this one are seconds, and not a counter that only gives an order."""
    return bool(time_format) or EARLIEST <= time < LATEST


def end_of_log(times: Times) -> float:
    """Returns the time of the newest row, once a thin tail of stragglers is set aside."""
    histogram = Histogram().add_all(times())
    limit = np.append(histogram.starts, math.inf)[_last_dense_cell(histogram) + 1]
    return latest_before(limit, times)


def latest_before(limit: float, times: Times) -> float:
    """Returns the latest of the times that are earlier than `limit`, or minus infinity."""
    return max(in_threads(lambda some: float(some[some < limit].max(initial=-math.inf)), times()))


def find_time_limits(
    files: Sequence[Histogram], times: Times, history: Past | None, config: DataConfig
) -> list[TimeLimits]:
    """Returns the limits for each file, given a histogram of each file's times.

    The files that the model of `history` was trained on count as a part of the log.
    """
    all_times = Histogram().add_all(times())
    if not len(all_times.counts):
        return [TimeLimits()] * len(files)
    start, end = _quantiles(all_times, [TAIL, 1 - TAIL])
    earliest, latest = _limits_of_unit(all_times)
    is_clock = all(are_real(time, config.time_format) for time in _quantiles(all_times, [0.5, 1 - TAIL]))
    if not is_clock or (not config.time_format and may_be_digit_dates(times())):
        return [TimeLimits(earliest, latest, (start, end))] * len(files)

    allowed, now = config.max_gap.seconds if config.max_gap else 0, clock.time()
    trained = [
        (*entry.times, entry.trained)
        for entry in (history.ingest_log.entries if history else ())
        if entry.times
    ]
    cells = np.stack([all_times.starts, all_times.starts, all_times.counts[:, 0]], axis=1)
    latest = min(
        latest, _middle_of_long_gap(np.concatenate([cells, np.reshape(trained, (-1, 3))]), allowed, now)
    )
    bulks = [_bulk(file) if len(file.counts) else None for file in files]
    inside = [bulk for bulk in (*filter(None, bulks), *trained) if earliest <= bulk[0] and bulk[1] <= latest]
    log = min((bulk[0] for bulk in inside), default=start), max((bulk[1] for bulk in inside), default=end)

    def limits_of(file: Histogram, bulk: tuple[float, float] | None) -> TimeLimits:
        length = bulk[1] - bulk[0] if bulk else 0
        reach = max(SPANS * length, allowed)
        # A log may thin out for long, but not with a gap that is far longer than all of its file.
        tail = np.append(log[1], file.starts[file.starts > log[1]])
        gaps = np.flatnonzero(np.diff(tail) > max(GAP_SPANS * length, allowed, FAR_AHEAD))
        own_latest = min([log[1] + max(reach, FAR_AHEAD), *(tail[gaps[:1]] + tail[gaps[:1] + 1]) / 2])
        if bulk and abs(file.starts[-1] - now) < CLOCK_SLACK:
            own_latest = math.inf  # a file that is appended to again after a pause
        return TimeLimits(max(earliest, log[0] - max(reach, FAR_BEHIND)), min(latest, own_latest), log)

    return list(map(limits_of, files, bulks))


def learnt_until(history: Past, newest: float) -> float | None:
    """Returns the time after which a model has seen no row, in a log that now ends at `newest`.

    That is the model's `tuned_until`, unless a wrong clock put that far beyond the log. Then it is the start
    of the newest file that the model learnt within the log, and only the ingest log can say which later rows
    were seen.
    """
    if not may_be_wrong(history.tuned_until, newest):
        return history.tuned_until
    starts = [entry.times[0] for entry in history.ingest_log.entries if entry.times]
    within = [start for start in starts if start <= newest]
    # If trained files follow on from the current ones, then the current ones are merely old.
    is_old = not within or any(newest + FAR_AHEAD < start < newest + LONG_GAP for start in starts)
    if is_old and (history.tuned_until or 0) < clock.time() + CLOCK_SLACK:
        return history.tuned_until
    return max(within, default=None)


def may_be_wrong(tuned_until: float | None, newest: float) -> bool:
    """Returns whether `tuned_until` is so far after the log's `newest` time that a clock is suspect."""
    return tuned_until is not None and newest >= EARLIEST and tuned_until > newest + FAR_AHEAD


def _quantiles(histogram: Histogram, shares: Sequence[float]) -> list[float]:
    cells = np.searchsorted(histogram.before, np.multiply(shares, histogram.counts.sum() - 1), "right") - 1
    return list(histogram.starts[cells].tolist())


def _last_dense_cell(histogram: Histogram) -> int:
    """Returns the cell after which every stretch has rows at less than THIN times the usual rate."""
    start, end = _quantiles(histogram, [TAIL, 1 - TAIL])
    if start == end:
        return len(histogram.counts) - 1
    counted, times = np.cumsum(histogram.counts[:, 0]), histogram.starts
    surplus = counted - THIN * (1 - 2 * TAIL) * counted[-1] * (times - end) / (end - start)
    return int(np.argmax(np.where(times >= end, surplus, -math.inf)))


def _bulk(file: Histogram) -> tuple[float, float]:
    """Returns the first and the last time of the bulk of a file's rows, without the tails."""
    return _quantiles(file, [TAIL])[0], float(file.starts[_last_dense_cell(file)])


def _limits_of_unit(all_times: Histogram) -> tuple[float, float]:
    """Returns limits that shut out a few rows in another unit. Many such rows make the split fail instead."""
    times, shares = all_times.starts, all_times.before / all_times.counts.sum()
    jumps = 1 + np.flatnonzero(unit_changes(times[:-1], times[1:]))
    return (
        float(times[jumps[shares[jumps] <= TAIL]].max(initial=-math.inf)),
        float(times[jumps[shares[jumps] >= 1 - TAIL]].min(initial=math.inf)) / 2,
    )


def _middle_of_long_gap(stretches: np.ndarray, allowed: float, now: float) -> float:
    """Returns a time within the first gap after which the rows cannot belong to the log, or infinity.

    `stretches` is [stretches, 3]: a start, an end and a count of rows. Gaps up to `allowed` are accepted.
    """
    starts, ends, rows = stretches[np.argsort(stretches[:, 0], kind="stable")].T
    ends, counted = np.maximum.accumulate(ends), np.cumsum(rows)
    gaps = np.where(counted[:-1] > TAIL * counted[-1], starts[1:] - ends[:-1], 0)
    usual = np.append(0, np.maximum.accumulate(gaps))[:-1]  # the longest before each, as in a monthly sample
    first = starts[np.searchsorted(counted, TAIL * counted[-1])]
    for n in np.flatnonzero((gaps > max(CLOCK_SLACK, allowed)) & (gaps > 5 * usual)):
        before, after, later_gaps = counted[n], counted[-1] - counted[n], gaps[n + 1 :]
        length = ends[-1] - starts[n + 1] - later_gaps[later_gaps > LONG_GAP].sum()  # as between seasons
        is_thin = after * (ends[n] - first) < 2 * THIN * before * length
        is_current = abs(ends[-1] - now) < CLOCK_SLACK
        is_stray = (
            gaps[n] > LONG_GAP and (length < LASTING or is_thin) and after <= 2 * before and not is_current
        )
        if is_stray or ends[n] < now + CLOCK_SLACK < starts[n + 1]:
            return float(ends[n] + gaps[n] / 2)
    return math.inf
