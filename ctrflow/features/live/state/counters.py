"""Reading counters from their timelines, whose payloads are a key's total rows and each label's total clicks.

A window ends exactly at its cutoff. Its start is rounded down to one of CELLS steps of its length, so that
the entries between two steps can be merged without changing any feature.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.config.live import Window
from ctrflow.config.values import Duration
from ctrflow.data.storage.sorting import inverse_order, stable_order
from ctrflow.features.live.events import milliseconds
from ctrflow.features.live.state.hash_index import ABSENT
from ctrflow.features.live.state.timelines import (
    FIRST,
    LENGTH,
    PAYLOAD,
    START,
    TIME,
    Timelines,
    entries_before,
    layout_of,
    prefetch_keys,
)
from ctrflow.jit import jit
from ctrflow.threads import in_threads, thread_count

CELLS = 24
# Time stands still for the features once no event has come for this many milliseconds. Training simulates
# outages of up to this length, so a model never meets a staler state than it was trained on.
MAX_AGE = 3 * 86_400_000
_SORTED_ROWS = 20_000  # from this many rows on, keys are read in order, so that each is fetched only once
_ALL = 0  # stands for the window `all` among lengths


class Moments(NamedTuple):
    """The moments at which features are read. Each array has one entry for each row, or one for all rows."""

    until: np.ndarray  # only events before this time are seen
    cutoffs: np.ndarray  # windows end at this time, and the times since events are measured from it
    ages: np.ndarray  # float32 seconds from the newest seen event of any key to the cutoff
    rates: np.ndarray  # [moments, labels] float64: each label's rate among all the seen rows


def window_lengths(windows: Sequence[Window]) -> np.ndarray:
    """Returns a counter's windows in the form that the functions below take."""
    return milliseconds(np.array([w.seconds if isinstance(w, Duration) else _ALL for w in windows], float))


def read_moments(totals: Timelines, cutoffs: np.ndarray, until: np.ndarray) -> Moments:
    """Returns what all keys share at these times. `totals` is the counter that has one key for all events."""
    start, length = totals.spans[0, :2] if len(totals) else (0, 0)
    return Moments(until, *_moments(totals.entries, int(start), int(start + length), cutoffs, until))


def newest_before(totals: Timelines, time: int) -> int | None:
    """Returns the time of the newest event before this one, if any. `totals` is as for `read_moments`."""
    start, length = totals.spans[0, :2] if len(totals) else (0, 0)
    times = totals.entries[start : start + length, TIME]
    return int(times[before - 1]) if (before := bisect_left(times, time)) else None


def read_counter(
    timelines: Timelines,
    windows: np.ndarray,
    smoothing: float,
    hashes: np.ndarray,
    rows: int,
    moments: Moments,
) -> np.ndarray:
    """Returns [features, rows] float32, which are NaN for a row without a key.

    For each window there are the rows, and then each label's rate as a multiple of its overall rate. The
    seconds since the key's first and last event follow, which are NaN for a key that is not known.

    A rate is (clicks + smoothing) / (rows * overall rate + smoothing), so an unknown key has 1. The overall
    rate is (all clicks + 1) / (all rows + 2).
    """
    keys, has_key = timelines.find(hashes, rows)
    by_row = keys, has_key, moments.until, moments.cutoffs, moments.rates
    shared = timelines.spans, timelines.entries, windows, smoothing, timelines.expiry
    if len(moments.until) < _SORTED_ROWS:
        return np.asarray(_read(*by_row, *shared))
    # Each thread sorts and reads one stretch of rows. A counter takes at most half of the cores.
    step = max(math.ceil(rows / max(thread_count() // 2, 1)), _SORTED_ROWS)

    def read_stretch(start: int) -> np.ndarray:
        order = stable_order(keys[start : start + step])
        found = _read(*(array[start:].take(order, axis=0) for array in by_row), *shared)
        return np.asarray(found.take(inverse_order(order), axis=1))

    return np.hstack(list(in_threads(read_stretch, range(0, rows, step))))


@jit(inline="always")
def _window_start(cutoff: int, length: int) -> int:
    step = length // CELLS
    return (cutoff - length) // step * step


@jit(nogil=True)
def _moments(
    entries: np.ndarray, start: int, stop: int, cutoffs: np.ndarray, until: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cutoffs, ages = cutoffs.copy(), np.full(len(cutoffs), MAX_AGE / 1000, np.float32)
    rates = np.full((len(cutoffs), entries.shape[1] - PAYLOAD - 1), 0.5)
    layout, newest = layout_of(entries), start
    for row in range(len(cutoffs)):
        # A replay's moments mostly rise, so the search first tries the stretch after the last one.
        low, high = max(newest, start), min(newest + 64, stop)
        if not (low < high and entries[low, TIME] < until[row] <= entries[high - 1, TIME]):
            low, high = start, stop
        newest = entries_before(layout, low, high, until[row]) - 1
        if newest >= start:
            cutoffs[row] = min(cutoffs[row], entries[newest, TIME] + MAX_AGE)
            ages[row] = (cutoffs[row] - entries[newest, TIME]) / 1000
            for label in range(rates.shape[1]):
                rates[row, label] = (entries[newest, PAYLOAD + 1 + label] + 1) / (
                    entries[newest, PAYLOAD] + 2
                )
    return cutoffs, ages, rates


@jit(nogil=True)
def _read(
    keys: np.ndarray,
    has_key: np.ndarray,
    until: np.ndarray,
    cutoffs: np.ndarray,
    rates: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    windows: np.ndarray,
    smoothing: float,
    expiry: int,
) -> np.ndarray:
    totals = entries.shape[1] - PAYLOAD
    out = np.empty((len(windows) * totals + 2, len(keys)), np.float32)
    layout, keys_at, spans_at = layout_of(entries), np.int64(keys.ctypes.data), np.int64(spans.ctypes.data)
    for row, key in enumerate(keys):
        prefetch_keys(keys_at, row, len(keys), spans_at, layout)
        moment = min(row, len(cutoffs) - 1)
        cutoff, start, stop = cutoffs[moment], 0, 0
        if key != ABSENT:
            start = spans[key, START]
            stop = entries_before(layout, start, start + spans[key, LENGTH], until[moment])
        if stop == start or cutoff - entries[stop - 1, TIME] > expiry:
            out[-2, row] = out[-1, row] = np.nan
            for window in range(len(windows)):
                for total in range(totals):  # no rows, and the overall rate
                    out[window * totals + total, row] = min(total, 1) if has_key[row] else np.nan
            continue
        first = entries[stop - 1, FIRST]
        out[-2, row], out[-1, row] = (cutoff - first) / 1000, (cutoff - entries[stop - 1, TIME]) / 1000
        for number in range(len(windows)):
            length = windows[number]
            since = first if length == _ALL else max(first, _window_start(cutoff, length))
            before = start if entries[start, TIME] >= since else entries_before(layout, start, stop, since)
            rows = entries[stop - 1, PAYLOAD] - (entries[before - 1, PAYLOAD] if before > start else 0)
            out[number * totals, row] = rows
            for column in range(PAYLOAD + 1, PAYLOAD + totals):
                clicks = entries[stop - 1, column] - (entries[before - 1, column] if before > start else 0)
                expected = rows * rates[moment, column - PAYLOAD - 1]
                out[number * totals + column - PAYLOAD, row] = (clicks + smoothing) / (expected + smoothing)
    return out


@jit(nogil=True)
def needed_totals(windows: np.ndarray, horizon: int, spans: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Returns [entries] bool: the entries that a counter needs, for the moments after `horizon`.

    An entry before the horizon is needed only if a window can start between it and the key's next entry, or
    if it is the key's last before the horizon.
    """
    is_needed = np.zeros(len(entries), np.bool_)
    for key in range(len(spans)):
        stop = spans[key, START] + spans[key, LENGTH]
        for row in range(spans[key, START], stop):
            if row == stop - 1 or entries[row + 1, TIME] >= horizon:
                is_needed[row] = True
                continue
            for window in range(len(windows)):
                length = windows[window]
                if length != _ALL:
                    step = length // CELLS
                    edge = entries[row + 1, TIME] // step * step
                    is_needed[row] |= entries[row, TIME] < edge and edge >= _window_start(horizon, length)
    return is_needed
