"""Erasing keys, such as a user who has asked to be forgotten, from the store and from every server."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrflow.data.readers.frames import read_rows
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column, fold
from ctrflow.features.live.events import Channel, key_hashes
from ctrflow.features.live.state.state import LiveState
from ctrflow.serving.live.checkpoints import checkpoint_positions, read_checkpoint, write_checkpoint
from ctrflow.serving.live.entries import EventBatch, stored_name
from ctrflow.serving.live.store import Entry, Store, read_entries

# The group of notes that is named by each erased value's hash and column. It outlasts the log, since a bundle
# that is loaded later may still hold the key.
_ERASED = "erased"


def erase_keys(store: Store, column: Column, values: Sequence[str]) -> int:
    """Makes every state forget the keys that have these values in `column`, and deletes their stored events.

    Returns the number of events that were deleted.
    """
    hashes, name = (
        key_hashes(read_rows({column.name: list(values)}, [column]), [column])[0],
        fold(column.name),
    )
    hashes = hashes[hashes != 0]
    erasure = EventBatch("erasure", Channel.POSTED, pa.table({name: hashes}))
    store.append(erasure.encode(), 0, {_ERASED: {f"{hashed} {name}": b"" for hashed in hashes}})
    deleted = 0
    for position, data in read_entries(store, store.marks().head):
        batch = EventBatch.decode(data)
        if (is_erased := _holds(batch, column, hashes)).any():
            store.replace(Entry(position, batch._replace(table=batch.table.filter(~is_erased)).encode()))
            deleted += int(is_erased.sum())
    for digest in checkpoint_positions(store):
        if checkpoint := read_checkpoint(store, digest):
            checkpoint.state.erase(name, hashes)
            write_checkpoint(store, checkpoint)
    store.purge()
    return deleted


def _holds(batch: EventBatch, column: Column, hashes: np.ndarray) -> np.ndarray:
    """Returns whether each event has one of the hashes in the column, as a key or as a part of its id."""
    found = np.zeros(len(batch.table), bool)
    for name in {stored_name(column), stored_name(column.model_copy(update={"role": "group"}))}:
        if name in batch.table.column_names and len(found):
            found |= np.isin(type_of(column).hashes(whole(batch.table[name])), hashes)
    return found


def apply_erasure(batch: EventBatch, state: LiveState) -> None:
    """Makes a state forget the keys that an entry of the kind `erasure` names."""
    state.erase(batch.table.column_names[0], batch.table.column(0).to_numpy())


def apply_past_erasures(store: Store, state: LiveState) -> None:
    """Makes a bundle's state forget every key that was ever erased from the store."""
    by_column = defaultdict[str, list[int]](list)
    for note in store.notes(_ERASED):
        hashed, _, name = note.partition(" ")
        by_column[name].append(int(hashed))
    for name, hashes in by_column.items():
        state.erase(name, np.array(hashes, np.uint64))
