"""Events in the form that the live state counts: hashes and times, with no text but the histories' values."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.hashing import mix
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column, click_time_key
from ctrflow.features.live.definitions import Definitions

NEVER = np.iinfo(np.int64).max  # the time of a click that has not happened
UNKNOWN = np.iinfo(np.int64).min  # the time of something that has happened, but is not known when
LONG_AGO = -(1 << 61)  # earlier than any time, and safe to add durations to


class Channel(IntEnum):
    """The ways by which an event reaches a state."""

    TRAINING = 0
    POSTED = 1
    FILES = 2


def milliseconds(seconds: np.ndarray | float) -> np.ndarray:
    """Returns times or durations as whole milliseconds, in which a time is the same from every source."""
    return np.asarray(np.rint(np.multiply(seconds, 1000)), np.int64)


def key_hashes(table: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Returns [columns, rows] uint64: the hash of each cell of a checked table, or 0 for a null."""
    hashes = np.empty((len(columns), len(table)), np.uint64)
    for out, column in zip(hashes, columns, strict=True):
        out[:] = type_of(column).hashes(whole(table[column.key]))
    return hashes


class Events(NamedTuple):
    """A batch of log rows, or of clicks that came without their rows."""

    ids: np.ndarray  # [events] uint64: the hash of data.id, or else of `Definitions.identity` and the time
    times: np.ndarray  # [events] int64: the row's time, or UNKNOWN for a click alone
    hashes: np.ndarray  # [Definitions.inputs, events] uint64, as from `key_hashes`
    clicks: np.ndarray  # [labels, events] int64: each click's time, or UNKNOWN, or NEVER
    is_row: np.ndarray  # [events] bool: whether the row itself counts, and not only its clicks
    texts: tuple[pa.Array, ...] = ()  # text arrays that hold the values of the histories' columns

    @classmethod
    def of_rows(cls, table: pa.Table, definitions: Definitions) -> Self:
        """Returns the events of checked log rows. A label that the table lacks has no clicks yet."""
        times, hashes = (
            milliseconds(table[definitions.time.key].to_numpy()),
            key_hashes(table, definitions.inputs),
        )
        ids = _row_ids(table, definitions, times, hashes)
        valued = {definitions.place_of(history.of) for history in definitions.config.histories.values()}
        texts = tuple(whole(table[definitions.inputs[place].key]).dictionary for place in sorted(valued))
        return cls(ids, times, hashes, _click_times(table, definitions), np.ones(len(table), bool), texts)

    @classmethod
    def of_clicks(cls, table: pa.Table, definitions: Definitions) -> Self:
        """Returns the events of checked clicks, which have only `data.id`, labels and click times."""
        return cls(
            Identity.of_ids(definitions.id, definitions.time).of(table),
            np.full(len(table), UNKNOWN),
            np.zeros((len(definitions.inputs), len(table)), np.uint64),
            _click_times(table, definitions),
            np.zeros(len(table), bool),
        )

    @classmethod
    def join(cls, pieces: Sequence["Events"]) -> Self:
        """Returns the events of all pieces, one piece after another."""
        ids, times, hashes, clicks, is_row = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*(piece[:5] for piece in pieces), strict=True)
        )
        return cls(ids, times, hashes, clicks, is_row, tuple(text for p in pieces for text in p.texts))

    def take(self, chosen: np.ndarray) -> "Events":
        """Returns a copy of the events with these indices."""
        ids, times, hashes, clicks, is_row = (array.take(chosen, axis=-1) for array in self[:5])
        return Events(ids, times, hashes, clicks, is_row, self.texts)


def unidentified_ids(times: np.ndarray) -> np.ndarray:
    """Returns the ids of rows at these times that lack the columns by which rows are told apart."""
    return np.asarray(mix(times.view(np.uint64), np.ones(len(times), np.uint64)))


def _row_ids(table: pa.Table, definitions: Definitions, times: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    def from_values() -> np.ndarray:
        is_hashed = definitions.identity == definitions.inputs
        values = hashes if is_hashed else key_hashes(table, definitions.identity)
        return np.asarray(reduce(mix, values, times.view(np.uint64)))

    if not definitions.id:
        return from_values()
    identity = Identity.of_ids(definitions.id, definitions.time)
    ids, partial = identity.of(table), [table[c.key] for c in identity.columns if table[c.key].null_count]
    if partial and not definitions.separate_clicks:
        # An id that lacks a part may not be unique, so the row's values must agree too. A separate click has
        # only the id to go by.
        lacks_a_part = np.any([column.is_null().to_numpy() for column in partial], axis=0)
        ids = np.where(lacks_a_part, mix(ids, from_values()), ids)
    return ids


def with_clicks(table: pa.Table, definitions: Definitions, times: Mapping[str, Column]) -> pa.Table:
    """Returns the table with the click times of these labels under their keys. A time alone means a click."""
    for label in definitions.labels:
        if (column := times.get(label.name)) and column.key in table.column_names:
            if label.key not in table.column_names:
                table = table.append_column(label.key, table[column.key].is_valid().cast(pa.int8()))
            table = table.append_column(click_time_key(label.name), table[column.key])
    return table


def _click_times(table: pa.Table, definitions: Definitions) -> np.ndarray:
    clicks = np.full((len(definitions.labels), len(table)), NEVER)
    for out, label in zip(clicks, definitions.labels, strict=True):
        if label.key in table.column_names:
            out[table[label.key].fill_null(0).to_numpy() == 1] = UNKNOWN
        if (key := click_time_key(label.name)) in table.column_names:
            seconds = table[key].to_numpy()
            is_timed = (out == UNKNOWN) & ~np.isnan(seconds)
            out[is_timed] = milliseconds(seconds[is_timed])
    return clicks
