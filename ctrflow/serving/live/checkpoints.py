"""Checkpoints: copies of a live state in the store, which let the log be trimmed without losing an event.

There is one for each set of definitions that is being served.
"""

from typing import NamedTuple

import pyarrow as pa

from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.state.state import LiveState
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.store import Store, read_entries

_POSITIONS = "checkpoints"  # the group of notes with each checkpoint's position, by its definitions' digest
_TRIMMED = "trimmed"  # the group whose note `newest` has the newest time of any row that was trimmed
_PIECE_BYTES = 16 << 20  # a state is stored in pieces, since both stores limit the size of a value


class Checkpoint(NamedTuple):
    """A state that has counted the log's entries up to a position."""

    state: LiveState
    position: int


def checkpoint_positions(store: Store) -> dict[str, int]:
    """Returns the position of each checkpoint in the store, by its definitions' digest."""
    return {digest: int(position) for digest, position in store.notes(_POSITIONS).items() if position}


def write_checkpoint(store: Store, checkpoint: Checkpoint) -> None:
    """Stores a checkpoint in place of the last one of its definitions."""
    definitions, sink = checkpoint.state.definitions, pa.BufferOutputStream()
    checkpoint.state.write(sink, checkpoint.state.present())
    data, position = memoryview(sink.getvalue()), str(checkpoint.position).encode()
    pieces = {
        f"piece {at:012}": bytes(data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES)
    }
    notes = pieces | {"position": position, "definitions": definitions.model_dump_json().encode()}
    group = _group(definitions.digest)
    store.write_notes({group: notes, _POSITIONS: {definitions.digest: position}}, clear=group)


def read_checkpoint(store: Store, digest: str) -> Checkpoint | None:
    """Returns the checkpoint of the definitions with this digest, if the store has one."""
    if not (notes := store.notes(_group(digest))):
        return None
    definitions, position = (
        Definitions.model_validate_json(notes.pop("definitions")),
        int(notes.pop("position")),
    )
    data = b"".join(notes[name] for name in sorted(notes))
    return Checkpoint(LiveState.read(definitions, pa.BufferReader(data)), position)


def newest_trimmed(store: Store) -> float:
    """Returns the newest time of any row that has been trimmed from the log, in seconds, or else 0."""
    return float(store.notes(_TRIMMED).get("newest", 0))


def trim_log(store: Store, until: int) -> None:
    """Deletes the log up to a position, and the checkpoints that no server has kept up with the log."""
    times = [EventBatch.decode(entry.data).time_span()[1] for entry in read_entries(store, until)]
    store.write_notes({_TRIMMED: {"newest": str(max([newest_trimmed(store), *times])).encode()}})
    store.trim(until)
    for digest, position in checkpoint_positions(store).items():
        if position < until:
            store.write_notes({_POSITIONS: {digest: b""}}, clear=_group(digest))


def _group(digest: str) -> str:
    return f"checkpoint {digest}"
