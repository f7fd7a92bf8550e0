"""Erasing keys, such as a user who has asked to be forgotten, from the store and from every server."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import pyarrow as pa

from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.features.live.events import Channel, key_hashes, milliseconds
from ctrflow.features.live.state.erasure import Erasure
from ctrflow.serving.live.checkpoints import checkpoint_positions, read_checkpoint, write_checkpoint
from ctrflow.serving.live.entries import EventBatch, stored_name
from ctrflow.serving.live.store import Entry, Store, read_entries

# The group of notes with each erased value's `until`, by its hash and column. It outlasts the log, since a
# bundle that is loaded later may still hold the key.
_ERASED = "erased"


def erase_keys(store: Store, column: Column, values: Sequence[str], trained_until: float = 0) -> int:
    """Makes every state forget the keys that have these values in `column`, and deletes their stored events.

    `trained_until` is the time of the champion's newest row, in seconds. Returns the number of events that
    were deleted.
    """
    hashes = key_hashes(read_rows({column.name: list(values)}, [column]), [column])[0]
    for value in (value for value, hashed in zip(values, hashes, strict=True) if not hashed):
        raise InputError(f"{quote(value)} is a null in {column.name}, which is no key. Nothing was erased.")
    hashes = np.unique(hashes)
    # A log's times may be ahead of the clock, as local times can be.
    until = milliseconds(max(time.time(), trained_until, _newest_stored(store, column, hashes)))
    erasure = Erasure(fold(column.name), hashes, np.full(len(hashes), until))
    table = pa.table([erasure.hashes, erasure.until], [erasure.column, ""])
    notes = {f"{hashed} {erasure.column}": str(until).encode() for hashed in hashes}
    store.append(EventBatch("erasure", Channel.POSTED, table).encode(), 0, {_ERASED: notes})
    deleted = 0
    for position, data in read_entries(store, store.marks().head):
        batch = EventBatch.decode(data)
        if (is_erased := _holds(batch, column, hashes)).any():
            store.replace(Entry(position, batch._replace(table=batch.table.filter(~is_erased)).encode()))
            deleted += int(is_erased.sum())
    for digest in checkpoint_positions(store):
        if checkpoint := read_checkpoint(store, digest):
            checkpoint.state.erase(erasure)
            write_checkpoint(store, checkpoint)
    store.purge()
    return deleted


def _newest_stored(store: Store, column: Column, hashes: np.ndarray) -> float:
    """Returns the time of the newest stored event that has one of the hashes in the column, or else 0."""
    newest = 0.0
    for entry in read_entries(store, store.marks().head):
        batch = EventBatch.decode(entry.data)
        if (is_erased := _holds(batch, column, hashes)).any():
            newest = batch._replace(table=batch.table.filter(is_erased)).times().max(initial=newest)
    return newest


def _holds(batch: EventBatch, column: Column, hashes: np.ndarray) -> np.ndarray:
    """Returns whether each event has one of the hashes in the column, as a key or as a part of its id."""
    found = np.zeros(len(batch.table), bool)
    for name in {stored_name(column), stored_name(column.model_copy(update={"role": "group"}))}:
        if name in batch.table.column_names and len(found):
            found |= np.isin(type_of(column).hashes(whole(batch.table[name])), hashes)
    return found


def erasure_of(batch: EventBatch) -> Erasure:
    """Returns what an entry of the kind `erasure` holds."""
    return Erasure(batch.table.column_names[0], *(np.array(cells) for cells in batch.table.columns))


def past_erasures(store: Store) -> list[Erasure]:
    """Returns all that was ever erased from the store, with one Erasure for each column."""
    by_column = defaultdict[str, dict[int, int]](dict)
    for note, until in store.notes(_ERASED).items():
        hashed, _, name = note.partition(" ")
        by_column[name][int(hashed)] = int(until)
    return [
        Erasure(name, np.array([*erased], np.uint64), np.array([*erased.values()], np.int64))
        for name, erased in by_column.items()
    ]


def without_erased(
    rows: pa.Table, columns: Sequence[Column], time_key: str, erasures: Sequence[Erasure]
) -> pa.Table:
    """Returns the checked rows, but not those of an erased value that are dated before its erasure.

    A log file often comes hours after its rows, and must not bring an erased user back. Rows without a column
    `time_key` are all kept, as they may be later ones.
    """
    is_kept, present = np.ones(len(rows), bool), set(rows.column_names)
    for erasure, column in product(erasures, columns):
        if fold(column.name) == erasure.column and present >= {column.key, time_key}:
            found, until = erasure.find(key_hashes(rows, [column])[0])
            is_kept[found[milliseconds(rows[time_key].to_numpy()[found]) <= until]] = False
    return rows if is_kept.all() else rows.filter(is_kept)
