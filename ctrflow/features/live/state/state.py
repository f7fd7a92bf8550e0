"""The live state: all that is remembered of the events so far. Every row's live features are read from it."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from ctrflow.config.item_details import item_labels
from ctrflow.data.storage.sorting import stable_order
from ctrflow.data.values.columns import fold
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import LONG_AGO, NEVER, Channel, Events, milliseconds
from ctrflow.features.live.state.counters import (
    needed_totals,
    newest_before,
    read_counter,
    read_moments,
    window_lengths,
)
from ctrflow.features.live.state.erasure import Erasure
from ctrflow.features.live.state.histories import (
    TextBags,
    ValueTexts,
    add_to_history,
    needed_values,
    read_history,
)
from ctrflow.features.live.state.recent_events import RecentEvents
from ctrflow.features.live.state.timelines import Timelines
from ctrflow.threads import cores

STATE_FILE = "state.arrow"  # lies beside the definitions
NO_FEED = -LONG_AGO  # an outage so long that no event is seen
COARSE_STEP = 60_000  # a log's times count as rounded if their unit is at least this many milliseconds
_THREADED_ROWS = 50_000  # from this many rows on, the counters and histories are worked on side by side
_SPARE_TEXTS = 100_000  # the histories' texts may grow by this many beyond doubling before they are pruned
_COMPRESSION_LEVEL = -1  # a sixth faster than zstd's level 1, for files that are 4% larger
_SWEEPS_PER_EXPIRY = 4  # how often expired keys are deleted at the least, within the length of the expiry

T = TypeVar("T")


class LiveValues(NamedTuple):
    """The live features of some rows. An array has one entry for all rows if they share its key and time."""

    numbers: list[np.ndarray]  # blocks of [features, rows] float32: the feed's age, and then each counter's
    bags: list[TextBags]  # each history's values, and then each history's details

    def columns(self) -> list[pa.Array]:
        """Returns a checked array for each of `Definitions.outputs`."""
        numbers = (_with_nulls(one) for block in self.numbers for one in block)
        return [*numbers, *(bags.checked() for bags in self.bags)]


class Limits(NamedTuple):
    """The times that a stored state covers. `LiveState` explains the first two."""

    newest: int
    horizon: int
    step: int  # all training rows' times differ by multiples of this, and so does a day


class LiveState:
    """The counters and histories of one set of definitions.

    Any number of threads may call `look_up`, while one other thread changes the state.

    Attributes:
        newest: The time of the newest row that has been counted, or LONG_AGO.
    """

    def __init__(self, definitions: Definitions) -> None:
        self.definitions, config = definitions, definitions.config
        self.newest = self._newest_when_swept = LONG_AGO
        self._step = 86_400_000
        self._lag, self._expiry = (int(milliseconds(span.seconds)) for span in (config.lag, config.expiry))
        self._recent, self._texts, self._texts_when_pruned = RecentEvents(definitions), ValueTexts(), 0
        self._histories, labels = list(config.histories.values()), 1 + len(definitions.labels)
        # The first counter has one key for all events. It gives the overall rates and the feed's age.
        self._windows = [window_lengths(()), *(window_lengths(one.windows) for one in config.counters)]
        self._timelines = [
            Timelines((), labels, True, -LONG_AGO),
            *(Timelines(self._places(one.by), labels, True, self._expiry) for one in config.counters),
            *(
                Timelines(
                    self._places(one.by), 1 + item_labels(one, len(definitions.labels)), False, self._expiry
                )
                for one in self._histories
            ),
        ]
        self._lock = threading.Lock()

    def _places(self, names: Sequence[str]) -> list[int]:
        return list(map(self.definitions.place_of, names))

    @property
    def horizon(self) -> int:
        """Features are exact for cutoffs after this time.

        Earlier events have been merged, so an earlier cutoff sees no event at all, as with NO_FEED.
        """
        return self._recent.horizon

    @property
    def keys(self) -> int:
        """The number of keys that all counters and histories hold together."""
        return sum(map(len, self._timelines[1:]))

    def await_clicks_from(self, start: int) -> None:
        """Keeps the training rows from this time on for clicks that are still to come."""
        self._recent.unfinished_from = start

    def present(self) -> int:
        """Returns the clock's time, less one step if the log's times are rounded.

        A request that gives no time is never earlier than this, so the horizon must stay behind it.
        """
        return int(milliseconds(time.time())) - self._step * (self._step >= COARSE_STEP)

    def age(self, now: int) -> float:
        """Returns the seconds from the newest event before `now`. Later events have a wrong clock."""
        with self._lock:
            newest = newest_before(self._timelines[0], now)
        return 0 if newest is None else (now - newest) / 1000

    def add(self, events: Events, channel: Channel) -> int:
        """Counts those of the events that are new, and returns how many there were.

        Call `tidy` now and then.
        """
        events = self._recent.admit(events, channel)
        counted = _as_totals(events)
        with self._lock:
            for texts in events.texts:
                self._texts.add(texts)

            def insert(number: int) -> None:
                if number < len(self._windows):
                    return self._timelines[number].insert(*counted)
                history = self._histories[number - len(self._windows)]
                labels = [label.name for label in self.definitions.labels]
                where = labels.index(history.where) if history.where else None
                values = events.hashes[self.definitions.place_of(history.of)]
                add_to_history(self._timelines[number], events, values, where)

            _for_each(insert, range(len(self._timelines)), len(events.ids))
        if len(times := events.times[events.is_row]):
            if channel == Channel.TRAINING and self._step >= COARSE_STEP:
                known = times[0] if self.newest == LONG_AGO else self.newest
                self._step = int(np.gcd.reduce(times - known, initial=self._step))
            self.newest = max(self.newest, int(times.max()))
        return int(np.count_nonzero(events.is_row | (events.clicks != NEVER).any(axis=0)))

    def look_up(
        self,
        hashes: np.ndarray,
        times: np.ndarray,
        *,
        outages: np.ndarray | int = 0,
        counts: Sequence[int] | None = None,
    ) -> LiveValues:
        """Returns the features of rows with these keys and times.

        Args:
            hashes: [Definitions.keys, rows] uint64, as from `key_hashes`.
            times: Each row's time, or one for all rows.
            outages: For training: each row is as if the feed had stopped this long before its cutoff.
            counts: For each key column, 1 if all rows share its value, and otherwise the number of rows.
        """
        cutoffs, smoothing = times - self._lag, self.definitions.config.smoothing
        sizes = counts or [hashes.shape[1]] * len(hashes)
        with self._lock:
            until = np.where(cutoffs > self.horizon, cutoffs - outages, LONG_AGO)
            moments = read_moments(self._timelines[0], cutoffs, until)

            def read(number: int) -> Any:
                timelines = self._timelines[number]
                rows = max(len(times), *(sizes[column] for column in timelines.by.tolist()))
                if number < len(self._windows):
                    return read_counter(timelines, self._windows[number], smoothing, hashes, rows, moments)
                last = self._histories[number - len(self._windows)].last
                return read_history(timelines, last, self._texts, hashes, rows, moments)

            found = _for_each(read, range(1, len(self._timelines)), hashes.shape[1])
        counters = len(self._windows) - 1
        bags = [history[part] for part in (0, 1) for history in found[counters:]]
        return LiveValues([moments.ages[None], *found[:counters]], bags)

    def erase(self, erasure: Erasure) -> None:
        """Forgets the earlier events of every key that has one of the erased values."""
        for column, key in enumerate(self.definitions.keys):
            if fold(key.name) == erasure.column:
                self._recent.erase(column, erasure)
                with self._lock:
                    for timelines in self._timelines:
                        timelines.erase(column, erasure, self.horizon)

    def tidy(self, wholly: bool = False, *, now: int = NEVER, coming: int = 0) -> None:
        """Frees the memory of old entries and of surplus keys, where that is due. This may move the horizon.

        Each part is rebuilt beside the one in use, so `look_up` does not wait for it.

        Args:
            wholly: Free all that can be freed, whether or not it is due.
            now: The time that a server or a replay has reached, which the horizon stays behind.
            coming: For a replay: how many rows it will add before the state is stored. They will be among the
                recent events, so fewer of the present ones need to be kept.
        """
        newest = min(self.newest, now)
        if wholly := wholly or newest > self._newest_when_swept + self._expiry // _SWEEPS_PER_EXPIRY:
            self._newest_when_swept = newest
        kept = max(self.definitions.config.recent_events - coming, 1)
        if wholly or self._recent.is_untidy(kept):
            self._recent.trim(kept, now)
        max_keys, counters = self.definitions.config.max_keys, len(self._windows)

        def compact(number: int) -> None:
            if number < counters:
                choose = partial(needed_totals, self._windows[number], self.horizon)
            else:
                choose = partial(needed_values, self._histories[number - counters].last, self.horizon)
            self._timelines[number] = self._timelines[number].compacted(choose, self.horizon, max_keys)

        due = [n for n, one in enumerate(self._timelines) if wholly or one.is_untidy or len(one) > max_keys]
        _for_each(compact, due, sum(len(self._timelines[number]) for number in due))
        if self._histories and (wholly or len(self._texts) > 2 * self._texts_when_pruned + _SPARE_TEXTS):
            held = [timelines.payloads[:, 0].view(np.uint64) for timelines in self._timelines[counters:]]
            texts = self._texts.only(np.concatenate([*held, self._recent.hashes.ravel()]))
            with self._lock:
                self._texts, self._texts_when_pruned = texts, len(texts)

    def write(self, sink: pa.NativeFile, now: int = NEVER) -> None:
        """Tidies the state wholly, and writes it as a compressed Arrow file with one list for each array."""
        self.tidy(wholly=True, now=now)
        parts: dict[str, Any] = {"recent": self._recent, "texts": self._texts}
        parts |= {str(number): timelines for number, timelines in enumerate(self._timelines)}
        arrays = {
            f"{part}.{name}": array for part, some in parts.items() for name, array in some.arrays().items()
        }
        lists = {
            name: pa.LargeListArray.from_arrays([0, array.size], array.ravel())
            for name, array in arrays.items()
        }
        limits = Limits(self.newest, self.horizon, self._step)
        batch = pa.record_batch(
            lists, metadata={name: str(value) for name, value in limits._asdict().items()}
        )
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", _COMPRESSION_LEVEL))
        with pa.ipc.new_file(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)

    @classmethod
    def read(cls, definitions: Definitions, source: pa.NativeFile) -> Self:
        """Reads a state that `write` wrote with the same definitions."""
        state, parts = cls(definitions), dict[str, dict[str, np.ndarray]]()
        batch = pa.ipc.open_file(source).get_batch(0)
        for column, cells in zip(batch.schema.names, batch.columns, strict=True):
            part, _, name = column.partition(".")
            parts.setdefault(part, {})[name] = np.array(cells.values)
        state._recent, state._texts = (
            state._recent.restored(parts["recent"]),
            ValueTexts.restored(parts["texts"]),
        )
        state._timelines = [
            empty.restored(parts[str(number)]) for number, empty in enumerate(state._timelines)
        ]
        state.newest = state._newest_when_swept = int(batch.schema.metadata[b"newest"])
        state._step, state._texts_when_pruned = int(batch.schema.metadata[b"step"]), len(state._texts)
        return state

    def save(self, path: Path, now: int = NEVER) -> None:
        """Writes the state to a file, as `write` does."""
        with pa.OSFile(str(path), "wb") as file:
            self.write(file, now)

    @classmethod
    def open(cls, definitions: Definitions, path: Path) -> Self:
        """Reads the state in a file, as `read` does."""
        with pa.memory_map(str(path)) as file:
            return cls.read(definitions, file)

    @staticmethod
    def stored_limits(path: Path) -> Limits:
        """Returns the limits of the state in a file, without reading the state."""
        with pa.memory_map(str(path)) as file:
            metadata = pa.ipc.open_file(file).schema.metadata
        return Limits(*(int(metadata[name.encode()]) for name in Limits._fields))


def _with_nulls(numbers: np.ndarray) -> pa.Array:
    """Returns float32 numbers as an array in which NaN is null. `pa.array` takes ten times as long."""
    is_valid = np.packbits(numbers == numbers, bitorder="little")
    return pa.Array.from_buffers(pa.float32(), len(numbers), [pa.py_buffer(is_valid), pa.py_buffer(numbers)])


def _as_totals(events: Events) -> tuple[np.ndarray, np.ndarray]:
    """Returns the arguments of `Timelines.insert` for a counter.

    A click at its row's time shares the row's entry, and any other click gets an entry at its own time.
    """
    is_at_row = events.clicks == events.times
    labels, later = np.nonzero(~is_at_row & (events.clicks != NEVER))
    rows = np.flatnonzero(events.is_row | is_at_row.any(axis=0))
    entries = np.zeros((len(rows) + len(later), 2 + len(events.clicks)), np.int64)
    entries[: len(rows)] = np.column_stack([events.times[rows], events.is_row[rows], *is_at_row[:, rows]])
    entries[len(rows) :, 0] = events.clicks[labels, later]
    entries[len(rows) + np.arange(len(later)), 2 + labels] = 1
    order = stable_order(entries[:, 0])
    return events.hashes.take(np.concatenate([rows, later])[order], axis=1), entries.take(order, axis=0)


def _for_each(work: Callable[[int], T], numbers: Sequence[int], rows: int) -> list[T]:
    """Returns the work's result for each timeline's number.

    A few long tasks end soonest if they share the cores.
    """
    if rows < _THREADED_ROWS:
        return list(map(work, numbers))
    with ThreadPoolExecutor(2 * cores()) as pool:
        return list(pool.map(work, numbers))
