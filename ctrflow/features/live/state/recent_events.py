"""The newest rows, one by one, by which copies are recognised and a click finds the row that it belongs to.

A row and each of its clicks count separately, so a row may come first and its click later, in any order. With
`data.id`, each counts once. Without it, equal rows may well be different rows. They then count as often as
they came by the one `Channel` that brought the most, so a row that was posted counts once when it turns up in
a log file too.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Self

import numpy as np

from ctrflow.data.clicks.matching import ROUNDING
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import (
    LONG_AGO,
    NEVER,
    UNKNOWN,
    Channel,
    Events,
    milliseconds,
    unidentified_ids,
)
from ctrflow.features.live.state.erasure import Erasure
from ctrflow.features.live.state.forgotten_rows import ForgottenRows
from ctrflow.features.live.state.hash_index import ABSENT, HashIndex, with_room
from ctrflow.features.live.state.unidentified_rows import clear_surplus, most_brought
from ctrflow.features.live.state.waiting_clicks import WaitingClicks
from ctrflow.jit import jit

log = logging.getLogger(__name__)

EARLY_MILLISECONDS = round(1000 * ROUNDING)  # a click may be this much earlier than its row
# A click file may come long after its rows. So the rows from a feed wait for their clicks even beyond the
# horizon: for this many milliseconds, and at most this many times `recent_events` of them.
CLICK_PATIENCE, WAITING_FACTOR = 3 * 86_400_000, 10
_MANY_ROWS = 1000  # if this many rows have got no click at all, then their clicks have not come yet


class RecentEvents:
    """Remembers the newest rows, and decides which events are new.

    Attributes:
        horizon: Every row from this time on is remembered.
        unfinished_from: The training rows from this time on wait for their clicks too.
    """

    def __init__(self, definitions: Definitions) -> None:
        self._definitions, labels = definitions, definitions.labels
        separate = [definitions.separate_clicks.get(label.name) for label in labels]
        self._windows = milliseconds(np.array([one.window.seconds if one else 0 for one in separate], float))
        # A click file without times says only that a click came within the window, so such a click is hidden
        # until the window's end.
        lag = definitions.config.lag.seconds
        delays = [max(one.window.seconds - lag, 0) if one and not one.time else 0 for one in separate]
        self._delays = milliseconds(np.array(delays, float))
        self.horizon, self.unfinished_from = LONG_AGO, NEVER
        self._forgotten = ForgottenRows.empty(len(labels))
        self._index, self._size_when_trimmed = HashIndex(), 0
        self._times = np.zeros(0, np.int64)
        self._counts = np.zeros((0, 1 + len(labels), len(Channel)), np.int32)  # of a row and of its clicks
        # A row's keys are needed only if its clicks may come without them.
        self._hashes = np.zeros((0, len(definitions.inputs) * any(separate)), np.uint64)
        # A waiting click has its id, its channel, and a time for each label.
        self._waiting = WaitingClicks(
            np.zeros((0, 2 + len(labels)), np.int64), definitions.config.recent_events
        )

    def is_untidy(self, kept: int) -> bool:
        """Returns whether enough rows have come that it is worth forgetting all but the `kept` newest."""
        return len(self._index) >= max(2 * kept, 1.25 * self._size_when_trimmed)

    @property
    def hashes(self) -> np.ndarray:
        """[rows, inputs] uint64: the keys and values that a later click may need. It may have no columns."""
        return self._hashes[: len(self._index)]

    def admit(self, events: Events, channel: Channel) -> Events:
        """Remembers the events, and returns the rows and clicks among them that are to be counted.

        Every event of the result has its row's time and hashes, and each of its clicks has a time.
        """
        is_row = events.times != UNKNOWN
        trained_until = UNKNOWN if channel == Channel.TRAINING else self._forgotten.trained_until
        is_wanted = events.times > trained_until
        rows = events if is_wanted.all() else events.take(np.flatnonzero(is_wanted))
        known, numbers = len(self._index), self._index.add(rows.ids)
        self._times, self._counts, self._hashes = (
            with_room(array, len(self._index)) for array in (self._times, self._counts, self._hashes)
        )
        new = np.flatnonzero(numbers >= known)[::-1]  # of two rows with one id, the first is written last
        self._times[numbers[new]] = rows.times[new]
        self._hashes[numbers[new]] = rows.hashes[: self._hashes.shape[1], new].T
        counted = self._unseen(rows, numbers, np.full(len(numbers), channel, np.int64))

        ids, times = events.ids[~is_row], events.clicks[:, ~is_row]
        clicks = np.column_stack([ids.view(np.int64), np.full(len(ids), channel), *times])
        has_row = self._index.find(ids) != ABSENT
        self._waiting.add(clicks[~has_row])
        if len(clicks := np.vstack([self._waiting.take(rows.ids), clicks[has_row]])):
            counted = Events.join([counted, self._unseen_clicks(clicks)])
        return counted

    def _unseen_clicks(self, clicks: np.ndarray) -> Events:
        """Does what `_unseen` does, for clicks in the form in which they wait. Their rows must be known."""
        ids, channels, times = clicks[:, 0].astype(np.uint64), clicks[:, 1].copy(), clicks[:, 2:].T.copy()
        numbers = self._index.find(ids)
        hashes, is_row = self._hashes[numbers].T.copy(), np.zeros(len(numbers), bool)
        return self._unseen(Events(ids, self._times[numbers], hashes, times, is_row), numbers, channels)

    def _unseen(self, events: Events, numbers: np.ndarray, channels: np.ndarray) -> Events:
        """Returns the events without the rows and clicks that were counted before, or came too late."""
        times, is_row, clicks = self._times[numbers], events.is_row.copy(), events.clicks.copy()
        _time_clicks(clicks, times, self._windows, self._delays)
        unseen, size = events._replace(times=times, clicks=clicks, is_row=is_row), len(self._index)
        is_unique, moments = np.full(len(times), bool(self._definitions.id)), times[:0]
        if (channels != Channel.TRAINING).any():
            shared_ids = unidentified_ids(times)
            is_unique &= events.ids != shared_ids
            moments = np.unique(times[self._index.find(shared_ids) != ABSENT])
        # At the moments that have unidentified rows, the totals decide how many events are new.
        brought = partial(most_brought, moments, self._times[:size], self._counts[:size])
        before = brought() if len(moments) else None
        minutes, missing = self._forgotten.find(times, self.horizon), self._forgotten.missing_copies
        _count(numbers, minutes, channels, is_unique, is_row, clicks, self._counts, missing)
        if before is not None:
            clear_surplus(unseen, moments, brought() - before)
        return unseen

    def erase(self, column: int, erasure: Erasure) -> None:
        """Forgets the erased rows' values in one input column, so that no later click counts for them."""
        if self._hashes.shape[1]:
            rows, until = erasure.find(self.hashes[:, column])
            self.hashes[rows[self._times[rows] <= until], column] = 0

    def trim(self, kept: int, now: int) -> None:
        """Moves the horizon past the rows that have expired or are not among the `kept` newest, and forgets
        those of them that wait for no click.

        The horizon stays behind both the newest row and `now`, by twice the lag and a click's window.
        """
        config, size = self._definitions.config, len(self._index)
        if not size:
            return
        times, counts = self._times[:size], self._counts[:size]
        newest = int(min(times.max(), now))
        expired_before = newest - int(milliseconds(config.expiry.seconds))
        margin = 2 * milliseconds(config.lag.seconds) + self._windows.max() + 1
        latest_horizon = min(max(_nth_newest(times, kept), expired_before), newest - margin)
        # The horizon is a row's own time, so a cutoff after it is never moved back past it by MAX_AGE.
        horizon = int(times[times <= latest_horizon].max(initial=self.horizon))
        if (is_old := times < horizon).any():
            self.horizon = horizon
        is_fed = (counts[:, 0, Channel.POSTED] > 0) | (counts[:, 0, Channel.FILES] > 0)
        if self._definitions.separate_clicks:
            is_old &= ~self._awaits_clicks(is_fed, is_old, max(newest - CLICK_PATIENCE, expired_before))
        if is_old.any():
            if is_fed.any():
                self._forgotten.add(times[is_old], counts[is_old], expired_before)
            else:
                self._forgotten.add_training_rows(times[is_old])
            rows = np.flatnonzero(~is_old)
            self._times, self._counts, self._hashes = times[rows], counts[rows], self._hashes[rows]
            self._index = HashIndex(self._index.hashes[rows])
        self._size_when_trimmed = len(self._index)

    def _awaits_clicks(self, is_fed: np.ndarray, is_old: np.ndarray, earliest: int) -> np.ndarray:
        """Returns whether each row is kept for its clicks. No row from before the time `earliest` is."""
        times, most = self._times[: len(is_fed)], WAITING_FACTOR * self._definitions.config.recent_events
        could_wait = (is_fed | (times >= self.unfinished_from)) & (times >= earliest)
        has_room = times >= _nth_newest(times, most)
        crowded_out = np.flatnonzero(is_old & could_wait & ~has_room)
        if len(crowded_out) >= _MANY_ROWS and not self._counts[crowded_out, 1:].any():
            log.warning(
                "Warning: clicks lag more than %s rows behind the log, so those of older rows count only "
                "from the next retrain. Send clicks sooner, or raise features.live.recent_events.",
                f"{most:,}",
            )
        return np.asarray(could_wait & has_room)

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `restored` makes this memory again."""
        size = len(self._index)
        return self._forgotten.arrays() | {
            "ids": self._index.hashes,
            "times": self._times[:size],
            "counts": self._counts[:size],
            "hashes": self.hashes,
            "waiting": self._waiting.clicks,
            "limits": np.array([self.horizon, self.unfinished_from]),
        }

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns a memory with these definitions and those writable arrays, which may be flat."""
        other, size = type(self)(self._definitions), len(arrays["ids"])
        other._index, other._times, other._size_when_trimmed = HashIndex(arrays["ids"]), arrays["times"], size
        other._counts = arrays["counts"].reshape(size, *self._counts.shape[1:])
        other._hashes = arrays["hashes"].reshape(size, self._hashes.shape[1])
        other._waiting.add(arrays["waiting"].reshape(-1, self._waiting.clicks.shape[1]))
        other._forgotten = self._forgotten.restored(arrays)
        other.horizon, other.unfinished_from = arrays["limits"].tolist()
        return other


def _nth_newest(times: np.ndarray, n: int) -> int:
    """Returns the nth newest of the times, or the oldest if there are fewer."""
    place = max(len(times) - n, 0)
    return int(np.partition(times, place)[place])


@jit(nogil=True)
def _time_clicks(clicks: np.ndarray, row_times: np.ndarray, windows: np.ndarray, delays: np.ndarray) -> None:
    """Gives each of the [labels, events] clicks its time, or NEVER if it is outside its row's window."""
    for label in range(len(clicks)):
        for event, shown in enumerate(row_times):
            time = shown + delays[label] if clicks[label, event] == UNKNOWN else clicks[label, event]
            is_in_window = shown - EARLY_MILLISECONDS <= time <= shown + windows[label]
            clicks[label, event] = max(time, shown) if is_in_window else NEVER


@jit(nogil=True)
def _count(
    numbers: np.ndarray,
    minutes: np.ndarray,
    channels: np.ndarray,
    is_unique: np.ndarray,
    is_row: np.ndarray,
    clicks: np.ndarray,
    counts: np.ndarray,
    missing: np.ndarray,
) -> None:
    """Notes in `counts` what has come by which channel, and clears the copies in `is_row` and `clicks`.

    `numbers` are the events' rows in `counts`, and `minutes` those in `missing`, from `ForgottenRows`.
    `is_unique` says whether an event's id can belong to one row only.
    """
    for event, number in enumerate(numbers):
        channel, minute = channels[event], minutes[event]
        for fact in range(1 + len(clicks)):  # the row itself, and then each label's click
            if not (clicks[fact - 1, event] != NEVER if fact else is_row[event]):
                continue
            before = max(counts[number, fact, 0], counts[number, fact, 1], counts[number, fact, 2])
            counts[number, fact, channel] = 1 if is_unique[event] else counts[number, fact, channel] + 1
            is_copy = counts[number, fact, channel] <= before
            if not is_copy and minute != ABSENT and missing[minute, fact, channel]:
                missing[minute, fact, channel] -= 1
                # Both feeds have now brought it, so no further copy is expected.
                counts[number, fact, Channel.POSTED.value] = before + 1
                counts[number, fact, Channel.FILES.value] = before + 1
                is_copy = True
            if is_copy and fact:
                clicks[fact - 1, event] = NEVER
            elif is_copy:
                is_row[event] = False
