"""Reading histories from their timelines, whose payloads are the hashes of values."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.hashing import fnv1a, text_buffers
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


class Histories(NamedTuple):
    """One history for each row, oldest value first. Row n's values are those from `offsets[n]` on."""

    offsets: np.ndarray  # [rows + 1] int64
    numbers: np.ndarray  # [values] int32: each value's number in `texts`
    times: np.ndarray  # [values] int64: when each value entered its history
    texts: ValueTexts

    def bags(self) -> pa.ListArray:
        """Returns the histories in the checked form of a multi-hot column."""
        is_used = np.zeros(len(self.texts), bool)
        is_used[self.numbers] = True
        numbers = (np.cumsum(is_used, dtype=np.int32) - 1)[self.numbers]
        used = self.texts.array()[: len(is_used)].filter(is_used).cast(pa.string())
        values = pa.DictionaryArray.from_arrays(numbers, used, safe=False)
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), values)


def read_history(
    timelines: Timelines, last: int, texts: ValueTexts, hashes: np.ndarray, rows: int, moments: Moments
) -> Histories:
    """Returns the `last` values of each row's key. A row with no key, or an unknown one, has none."""
    keys, _ = timelines.find(hashes, rows)
    arrays = timelines.spans, timelines.entries, moments.until, moments.cutoffs
    offsets, values, times = _read(keys, *arrays, last, timelines.expiry)
    return Histories(offsets, texts.index.find(values), times, texts)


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
    values, times = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int64)
    for row in range(len(keys)):
        for at in range(offsets[row], offsets[row + 1]):
            entry = starts[row] + at - offsets[row]
            values[at], times[at] = entries[entry, PAYLOAD], entries[entry, TIME]
    return offsets, values.view(np.uint64), times


@jit(nogil=True)
def needed_values(last: int, horizon: int, spans: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Returns [entries] bool: each key's `last` entries before `horizon`, and all its later ones."""
    is_needed, layout = np.zeros(len(entries), np.bool_), layout_of(entries)
    for key in range(len(spans)):
        start, stop = spans[key, START], spans[key, START] + spans[key, LENGTH]
        is_needed[max(start, entries_before(layout, start, stop, horizon) - last) : stop] = True
    return is_needed
