"""Timelines: for each key, a list of entries in order of time, from which any moment's features can be read.

All entries lie in one int64 matrix, in which each key has a run of rows with some room to grow. An entry has
its TIME, the time of the key's FIRST event, and then a payload. A key that has been idle for longer than the
expiry starts anew, so FIRST is the start of its current *spell* of activity.

A counter's payload is the key's running totals, so the count of any window is one subtraction. A history's
payload is the hash of one value, and the times of its clicks. Old entries are merged or dropped by
`compacted`, so memory follows the keys.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from ctrflow.data.storage.hashing import mix
from ctrflow.data.storage.sorting import stable_order
from ctrflow.features.live.state.erasure import Erasure
from ctrflow.features.live.state.hash_index import ABSENT, HashIndex, with_room
from ctrflow.jit import jit
from ctrflow.memory_maps import zeros
from ctrflow.pointers import pointer, prefetch

TIME, FIRST, PAYLOAD = range(3)  # the columns of an entry
START, LENGTH, CAPACITY = range(3)  # the columns of a key's span: its run of rows in the matrix

_SPARE_ENTRIES = 1 << 21  # the matrix may grow by this many rows beyond doubling before it is compacted
_AHEAD = 8  # a key's memory is prefetched this many keys before its turn

# Takes the spans and the entries, and returns [entries] bool: which entries a compaction keeps.
Chooser = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Timelines:
    """The timelines of one counter or history.

    Args:
        by: The rows of a matrix of hashes that make the key. With none, all events share one key.
        payload: How many numbers an entry holds beside its times.
        has_totals: Whether payloads are summed along a timeline, as for a counter.
        expiry: The milliseconds without an event after which a key starts anew.
    """

    def __init__(self, by: Sequence[int], payload: int, has_totals: bool, expiry: int) -> None:
        self.by, self.expiry, self._has_totals = np.array(by, np.int64), expiry, has_totals
        self._index = HashIndex()
        self._parts = np.zeros((0, len(by)), np.uint64)  # the hash of each of a key's columns, for `erase`
        self.spans = np.zeros((0, 3), np.int64)
        self.entries = np.zeros((0, PAYLOAD + payload), np.int64)
        self._used = self._used_when_compacted = 0  # rows of `entries`, including those that keys have left

    def __len__(self) -> int:
        return len(self._index)

    @property
    def is_untidy(self) -> bool:
        """Whether enough entries have come that a compaction is worth its time."""
        return self._used > 2 * self._used_when_compacted + _SPARE_ENTRIES

    @property
    def payloads(self) -> np.ndarray:
        """[rows, payload]: the payloads of all entries, among rows that no key uses."""
        return self.entries[: self._used, PAYLOAD:]

    def find(self, hashes: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of the key of the first `rows` rows, or ABSENT, and whether each has a key.

        `hashes` is [columns, rows] uint64. A row has no key if one of its key's columns is null.
        """
        keys = _combine(hashes, self.by, rows)
        return self._index.find(keys), keys != 0

    def insert(self, hashes: np.ndarray, events: np.ndarray) -> None:
        """Adds events to their keys' timelines, wherever their times belong.

        `hashes` is as in `find`. `events` is [events, 1 + payload] int64: a time and a payload, sorted by
        time and then by payload. Events without a key are left out.
        """
        keys, known = _combine(hashes, self.by, len(events)), len(self)
        if not keys.all():
            hashes, events, keys = hashes[:, keys != 0], events[keys != 0], keys[keys != 0]
        numbers = self._index.add(keys)
        self._parts, self.spans = with_room(self._parts, len(self)), with_room(self.spans, len(self))
        new = np.flatnonzero(numbers >= known)
        self._parts[numbers[new]] = hashes[self.by[:, None], new].T
        order = stable_order(numbers)  # which keeps each key's events in order of time
        numbers, events = numbers[order], events.take(order, axis=0)
        bounds = np.flatnonzero(np.diff(numbers, prepend=ABSENT, append=ABSENT))
        touched = numbers[bounds[:-1]]
        self.entries = with_room(self.entries, self._used + _room_needed(touched, bounds, self.spans))
        self._used = _insert(
            events, touched, bounds, self.spans, self.entries, self._used, self._has_totals, self.expiry
        )

    def erase(self, column: int, erasure: Erasure, horizon: int) -> None:
        """Drops the erased events of every key that has an erased value in this row of the matrix of hashes.

        Later events go too where a compaction has merged them with erased ones, which is before `horizon`.
        """
        for part in np.flatnonzero(self.by == column):
            keys, until = erasure.find(self._parts[: len(self), part])
            keys, until = (array[self.spans[keys, LENGTH] > 0] for array in (keys, until))
            first, last = self.spans[keys, START], self.spans[keys, START] + self.spans[keys, LENGTH] - 1
            has_erased, has_later = self.entries[first, FIRST] <= until, self.entries[last, TIME] > until
            self.spans[keys[~has_later], LENGTH] = 0
            for key, time in zip(keys[has_erased & has_later], until[has_erased & has_later], strict=True):
                self._drop_until(key, time, horizon)

    def _drop_until(self, key: int, until: int, horizon: int) -> None:
        start, length = self.spans[key, [START, LENGTH]]
        run = self.entries[start : start + length]
        dropped = int(run[:, TIME].searchsorted(until, "right"))
        if self._has_totals and run[dropped, FIRST] <= until and run[dropped, TIME] < horizon:
            dropped += 1
        if len(kept := run[dropped:]):
            kept[kept[:, FIRST] <= until, FIRST] = kept[0, TIME]
            if self._has_totals and dropped:
                kept[:, PAYLOAD:] -= run[dropped - 1, PAYLOAD:]
        self.spans[key] = start + dropped, length - dropped, self.spans[key, CAPACITY] - dropped

    def compacted(self, choose: Chooser, horizon: int, max_keys: int) -> Self:
        """Returns a copy with only the entries that `choose` keeps, and without the keys that have expired.

        No moment before `horizon` will be asked for. If more than `max_keys` keys remain, only the most
        recently active nine tenths of that number are kept, so that the next compaction is not due at once.
        The copy may share arrays with the original, which must then only be read.
        """
        spans = self.spans[: len(self)]
        kept = np.flatnonzero(spans[:, LENGTH])
        last = self.entries[:, TIME][(spans[:, START] + spans[:, LENGTH] - 1)[kept]]
        kept, last = kept[last + self.expiry >= horizon], last[last + self.expiry >= horizon]
        if len(kept) > max_keys:
            kept = np.sort(kept[np.argpartition(-last, max_keys * 9 // 10)[: max_keys * 9 // 10]])
        other = copy.copy(self)
        other.spans = spans = spans.take(kept, axis=0)
        if len(kept) < len(self):
            other._index, other._parts = HashIndex(self._index.hashes[kept]), self._parts.take(kept, axis=0)
        is_kept = choose(spans, self.entries[: self._used])
        starts, used = _plan_copy(spans, self.entries, is_kept, horizon)
        # There is room to grow until the next compaction. Rows take no memory until they are written.
        other.entries = zeros((3 * used + 2 * _SPARE_ENTRIES, self.entries.shape[1]), np.int64)
        _copy(spans, starts, self.entries, is_kept, self._has_totals, other.entries)
        other._used = other._used_when_compacted = used
        return other

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `restored` makes these timelines again."""
        keys = len(self)
        return {
            "keys": self._index.hashes,
            "parts": self._parts[:keys],
            "spans": self.spans[:keys],
            "entries": self.entries[: self._used],
        }

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns timelines with these settings and those writable arrays, which may be flat."""
        other = copy.copy(self)
        other._index = HashIndex(arrays["keys"])
        other._parts = arrays["parts"].reshape(len(other), len(self.by))
        other.spans, other.entries = (
            arrays["spans"].reshape(-1, 3),
            arrays["entries"].reshape(-1, self.entries.shape[1]),
        )
        other._used = other._used_when_compacted = len(other.entries)
        return other


@jit(inline="always")
def layout_of(entries: np.ndarray) -> tuple[int, int]:
    """Returns the address of a matrix of entries, and its width.

    The inner loops take these in place of the matrix, since Numba counts references to every array that one
    function passes to another.
    """
    return int(np.int64(entries.ctypes.data)), entries.shape[1]


@jit
def entries_before(layout: tuple[int, int], start: int, stop: int, time: int) -> int:
    """Returns the end of those entries from `start` to `stop` that are earlier than `time`.

    The search gallops back from the newest entry, since most times are recent.
    """
    times, width, step = pointer(layout[0], np.int64), layout[1], 1
    while stop - step >= start and times[(stop - step) * width] >= time:
        stop, step = stop - step, 4 * step
    start = max(start, stop - step + 1)
    while start < stop:
        middle = (start + stop) >> 1
        if times[middle * width] < time:
            start = middle + 1
        else:
            stop = middle
    return stop


@jit
def prefetch_keys(keys_at: int, turn: int, count: int, spans_at: int, layout: tuple[int, int]) -> None:
    """Starts to fetch the spans and the newest entries of the keys whose turns come soon after this one.

    `keys_at` is the address of the `count` int32 keys, and `spans_at` is that of all spans.
    """
    keys, spans = pointer(keys_at, np.int32), pointer(spans_at, np.int64)
    prefetch(spans_at + 24 * keys[min(turn + 2 * _AHEAD, count - 1)])
    key = keys[min(turn + _AHEAD, count - 1)]
    if key != ABSENT:
        end = layout[0] + 8 * layout[1] * (spans[3 * key + START] + spans[3 * key + LENGTH])
        for line in range(1, 4):
            prefetch(end - 64 * line + 63)


@jit(nogil=True)
def _combine(hashes: np.ndarray, by: np.ndarray, rows: int) -> np.ndarray:
    """Returns the hash of each row's key, or 0 if one of its columns is null."""
    keys = np.ones(rows, np.uint64)
    for column in by:
        for row in range(rows):
            keys[row] = (
                mix(keys[row], hashes[column, row]) if keys[row] and hashes[column, row] else np.uint64(0)
            )
    return keys


@jit(inline="always")
def _capacity(length: int) -> int:
    return length + length // 2


@jit(nogil=True)
def _room_needed(keys: np.ndarray, bounds: np.ndarray, spans: np.ndarray) -> int:
    """Returns how many new rows `_insert` takes, for the keys that outgrow their runs."""
    room = 0
    for turn, key in enumerate(keys):
        length = spans[key, LENGTH] + bounds[turn + 1] - bounds[turn]
        room += _capacity(length) if length > spans[key, CAPACITY] else 0
    return room


@jit(nogil=True)
def _insert(
    events: np.ndarray,
    keys: np.ndarray,
    bounds: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    used: int,
    has_totals: bool,
    expiry: int,
) -> int:
    """Merges the events from `bounds[n]` on into the timeline of `keys[n]`. Returns the count of used rows.

    The entries that are not older than the key's earliest event are moved up to make room, and are then
    merged with the events. That costs nothing for events that come in order, and one pass for any number of
    late ones.
    """
    layout, width = layout_of(entries), entries.shape[1]
    cells = pointer(layout[0], np.int64)
    keys_at, spans_at = np.int64(keys.ctypes.data), np.int64(spans.ctypes.data)
    old, added = np.zeros(width, np.int64), np.zeros(width, np.int64)  # running totals, by column
    for turn, key in enumerate(keys):
        prefetch_keys(keys_at, turn, len(keys), spans_at, layout)
        event, stop, start, length = bounds[turn], bounds[turn + 1], spans[key, START], spans[key, LENGTH]
        size = stop - event
        if length + size > spans[key, CAPACITY]:
            for cell in range(length * width):
                cells[used * width + cell] = cells[start * width + cell]
            start, spans[key, CAPACITY] = used, _capacity(length + size)
            used += spans[key, CAPACITY]
        out = entries_before(layout, start, start + length, events[event, 0])
        for cell in range((start + length) * width - 1, out * width - 1, -1):
            cells[size * width + cell] = cells[cell]
        read, end = out + size, start + length + size
        for column in range(PAYLOAD, width):
            old[column], added[column] = entries[out - 1, column] if out > start else 0, 0

        while event < stop or read < end:
            is_event = event < stop and (
                read == end
                or (events[event, 0], events[event, 1]) < (entries[read, TIME], entries[read, PAYLOAD])
            )
            time = events[event, 0] if is_event else entries[read, TIME]
            first = time if is_event else entries[read, FIRST]
            if out > start and first - entries[out - 1, TIME] <= expiry:
                first = min(first, entries[out - 1, FIRST])
            if has_totals and out > start and entries[out - 1, TIME] == time:
                out -= 1  # a counter has one entry for each moment
            for column in range(PAYLOAD, width):
                value = events[event, column - 1] if is_event else entries[read, column]
                if is_event:
                    added[column] += value
                else:
                    old[column] = value
                entries[out, column] = old[column] + added[column] if has_totals else value
            entries[out, TIME], entries[out, FIRST], out = time, first, out + 1
            event, read = (event + 1, read) if is_event else (event, read + 1)
        spans[key, START], spans[key, LENGTH] = start, out - start
    return used


@jit(nogil=True)
def _plan_copy(
    spans: np.ndarray, entries: np.ndarray, is_kept: np.ndarray, horizon: int
) -> tuple[np.ndarray, int]:
    """Returns the entry from which each key is copied, and how many rows the copy takes.

    The spells that a later spell had replaced by `horizon` are left behind.
    """
    starts, used, layout = np.empty(len(spans), np.int64), 0, layout_of(entries)
    for key in range(len(spans)):
        start, stop = spans[key, START], spans[key, START] + spans[key, LENGTH]
        starts[key] = start
        if entries[start, FIRST] != entries[stop - 1, FIRST]:
            past = entries_before(layout, start, stop, horizon)
            starts[key] = entries_before(layout, start, past, entries[max(past - 1, start), FIRST])
        length = 0
        for row in range(starts[key], stop):
            length += is_kept[row]
        used += _capacity(length)
    return starts, used


@jit(nogil=True)
def _copy(
    spans: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    is_kept: np.ndarray,
    has_totals: bool,
    target: np.ndarray,
) -> None:
    """Copies the kept entries from `starts` on, with totals that count from there, and points `spans` to
    them.
    """
    out = 0
    for key in range(len(spans)):
        has_base, length = has_totals and starts[key] > spans[key, START], 0
        for row in range(starts[key], spans[key, START] + spans[key, LENGTH]):
            if is_kept[row]:
                for column in range(entries.shape[1]):
                    base = entries[starts[key] - 1, column] if has_base and column >= PAYLOAD else 0
                    target[out + length, column] = entries[row, column] - base
                length += 1
        spans[key, START], spans[key, LENGTH], spans[key, CAPACITY] = out, length, _capacity(length)
        out += _capacity(length)
