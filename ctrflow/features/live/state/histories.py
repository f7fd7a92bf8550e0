"""Histories in their timelines. A payload is a value's hash, and then the time of each label's click."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctrflow.config.item_details import AGE_STEPS, STEPS_PER_DOUBLING
from ctrflow.data.storage.hashing import fnv1a, text_buffers
from ctrflow.features.live.events import NEVER, Events
from ctrflow.features.live.state.counters import Moments
from ctrflow.features.live.state.hash_index import ABSENT, HashIndex, with_room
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

CLICKS = PAYLOAD + 1  # the column of an entry's first click time, which is NEVER without a click


class ValueTexts:
    """The text of each value that histories hold, by its hash. A text keeps its number and its bytes."""

    def __init__(self) -> None:
        self.index = HashIndex()
        self.data, self.offsets = np.zeros(0, np.uint8), np.zeros(1, np.int64)  # as in an Arrow text array

    def __len__(self) -> int:
        return len(self.index)

    def add(self, texts: pa.Array) -> None:
        """Adds those of these distinct texts that are new."""
        hashes = fnv1a(*text_buffers(texts))
        if not (is_new := self.index.find(hashes) == ABSENT).any():
            return
        (data, offsets), known = text_buffers(texts.filter(is_new)), len(self)
        end = self.offsets[known]
        self.data = with_room(self.data, end + offsets[-1])
        self.offsets = with_room(self.offsets, known + len(offsets))
        self.data[end : end + offsets[-1]] = data[: offsets[-1]]
        self.offsets[known : known + len(offsets)] = end + offsets
        self.index.add(hashes[is_new])

    def array(self) -> pa.Array:
        """Returns all texts in the order of their numbers, without a copy."""
        count = len(self)  # read first, since another thread may be adding texts
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_string(), count, buffers)

    def only(self, hashes: np.ndarray) -> Self:
        """Returns a copy with only the texts that have these hashes."""
        is_kept = np.zeros(len(self) + 1, bool)
        is_kept[self.index.find(hashes)] = True  # ABSENT marks the spare last place
        kept = type(self)()
        kept.add(self.array().filter(is_kept[:-1]))
        return kept

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `restored` makes these texts again."""
        return {"data": self.data[: self.offsets[len(self)]], "offsets": self.offsets[: len(self) + 1]}

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns the texts in these writable arrays."""
        texts = cls()
        texts.data, texts.offsets = arrays["data"], arrays["offsets"]
        texts.index.add(fnv1a(texts.data, texts.offsets))
        return texts


class TextBags(NamedTuple):
    """One bag of texts for each row. Row n's values are those from `offsets[n]` on."""

    offsets: np.ndarray  # [rows + 1] int64
    numbers: np.ndarray  # [values] int32: each value's number in `texts`
    texts: ValueTexts

    def checked(self) -> pa.ListArray:
        """Returns the bags in the checked form of a multi-hot column."""
        is_used = np.zeros(len(self.texts), bool)
        is_used[self.numbers] = True
        numbers = (np.cumsum(is_used, dtype=np.int32) - 1)[self.numbers]
        used = self.texts.array()[: len(is_used)].filter(is_used).cast(pa.string())
        values = pa.DictionaryArray.from_arrays(numbers, used, safe=False)
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), values)


def read_history(
    timelines: Timelines, last: int, texts: ValueTexts, hashes: np.ndarray, rows: int, moments: Moments
) -> tuple[TextBags, TextBags]:
    """Returns the `last` values of each row's key, oldest first, and the codes of their details.

    A row with no key, or an unknown one, has none. `ctrflow.config.item_details` explains the codes.
    """
    keys, _ = timelines.find(hashes, rows)
    arrays = timelines.spans, timelines.entries, moments.until, moments.cutoffs
    offsets, values, details = _read(keys, *arrays, last, timelines.expiry)
    codes = _code_texts(AGE_STEPS << timelines.entries.shape[1] - CLICKS)
    return TextBags(offsets, texts.index.find(values), texts), TextBags(offsets, details, codes)


def add_to_history(timelines: Timelines, events: Events, values: np.ndarray, where: int | None) -> None:
    """Adds events to a history. `values` are the [events] uint64 hashes of the column that it keeps.

    With `where`, the index of a label, only that label's clicks enter, each at its own time. Otherwise every
    row enters, and a click is noted in its row's entry whenever it comes.
    """
    values, labels = values.view(np.int64), timelines.entries.shape[1] - CLICKS
    times = events.times if where is None else events.clicks[where]
    chosen = np.flatnonzero((events.is_row if where is None else times != NEVER) & (values != 0))
    chosen = chosen[np.lexsort([values[chosen], times[chosen]])]
    entries = np.column_stack([times[chosen], values[chosen], np.full((len(chosen), labels), NEVER)])
    timelines.insert(events.hashes.take(chosen, axis=1), entries)
    for label, clicks in enumerate(events.clicks[:labels]):
        clicked = np.flatnonzero(clicks != NEVER)
        keys, _ = timelines.find(events.hashes.take(clicked, axis=1), len(clicked))
        found = keys, times[clicked], values[clicked], clicks[clicked]
        _note_clicks(*found, timelines.spans, timelines.entries, CLICKS + label)


@cache
def _code_texts(count: int) -> ValueTexts:
    """Returns the texts of the whole numbers under `count`, in which each number is its own text's number."""
    texts = ValueTexts()
    texts.add(pa.array(np.arange(count)).cast(pa.string()))
    return texts


@jit(nogil=True)
def _note_clicks(
    keys: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    clicks: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    column: int,
) -> None:
    """Writes each click's time into a `column` of the entry that has its row's key, time and value.

    Where several entries have the same three, their clicks are kept in order of time. So the result does not
    depend on the order in which clicks came. A click whose entry has been dropped is left out.
    """
    for at, key in enumerate(keys):
        if key == ABSENT:
            continue
        row, first, end = (times[at], values[at]), spans[key, START], spans[key, START] + spans[key, LENGTH]
        free, high = first, end  # a binary search for the row's first entry that has no click yet
        while free < high:
            middle = (free + high) >> 1
            if (entries[middle, TIME], entries[middle, PAYLOAD], entries[middle, column]) < (*row, NEVER):
                free = middle + 1
            else:
                high = middle
        if free == end or (entries[free, TIME], entries[free, PAYLOAD]) != row:
            continue
        while free > first and (
            (entries[free - 1, TIME], entries[free - 1, PAYLOAD], entries[free - 1, column])
            > (*row, clicks[at])
        ):
            entries[free, column], free = entries[free - 1, column], free - 1
        entries[free, column] = clicks[at]


@jit(nogil=True)
def _read(
    keys: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    until: np.ndarray,
    cutoffs: np.ndarray,
    last: int,
    expiry: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    offsets, starts = np.zeros(len(keys) + 1, np.int64), np.zeros(len(keys), np.int64)
    layout, keys_at, spans_at = layout_of(entries), np.int64(keys.ctypes.data), np.int64(spans.ctypes.data)
    for row, key in enumerate(keys):
        prefetch_keys(keys_at, row, len(keys), spans_at, layout)
        moment, length = min(row, len(cutoffs) - 1), 0
        if key != ABSENT:
            start = spans[key, START]
            stop = entries_before(layout, start, start + spans[key, LENGTH], until[moment])
            if stop > start and cutoffs[moment] - entries[stop - 1, TIME] <= expiry:
                starts[row] = entries_before(layout, max(start, stop - last), stop, entries[stop - 1, FIRST])
                length = stop - starts[row]
        offsets[row + 1] = offsets[row] + length
    values, details = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int32)
    for row in range(len(keys)):
        moment = min(row, len(cutoffs) - 1)
        for at in range(offsets[row], offsets[row + 1]):
            entry = starts[row] + at - offsets[row]
            seconds = (cutoffs[moment] - entries[entry, TIME]) / 1000
            code = min(int(STEPS_PER_DOUBLING * np.log2(1 + seconds) + 0.5), AGE_STEPS - 1)
            for label in range(entries.shape[1] - CLICKS):
                code += (AGE_STEPS << label) * (entries[entry, CLICKS + label] < until[moment])
            values[at], details[at] = entries[entry, PAYLOAD], code
    return offsets, values.view(np.uint64), details


@jit(nogil=True)
def needed_values(last: int, horizon: int, spans: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Returns [entries] bool: each key's `last` entries before `horizon`, and all its later ones."""
    is_needed, layout = np.zeros(len(entries), np.bool_), layout_of(entries)
    for key in range(len(spans)):
        start, stop = spans[key, START], spans[key, START] + spans[key, LENGTH]
        is_needed[max(start, entries_before(layout, start, stop, horizon) - last) : stop] = True
    return is_needed
