"""Compiling the code that counts events, before a version gets its first request.

Otherwise the first events would compile it while they hold the state, and requests would wait for seconds.
"""

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.readers.frames import read_rows
from ctrflow.features.live.events import Channel
from ctrflow.features.live.state.state import LiveState
from ctrflow.serving.live.counting import BatchCounter
from ctrflow.serving.live.entries import EventBatch, Kind
from ctrflow.serving.live.posted import EventReader

_ROWS = 1500  # enough for the ways in which a large batch is checked and sorted


def warm_up_counting(bundle: Bundle) -> None:
    """Counts made-up events in a scratch state, as a follower of this bundle would."""
    assert bundle.live
    definitions, reader = bundle.live.definitions, EventReader([bundle])
    state, counter, numbers = LiveState(definitions), BatchCounter(bundle), np.arange(_ROWS)[::-1]
    ids = [column for column in (*reader.required, *reader.optional) if column.role not in ("time", "label")]
    values = numbers % min(column.codes or _ROWS for column in ids)  # `codes` allows only the lowest ids
    table = read_rows(dict.fromkeys((column.name for column in ids), pa.array(values.astype(str))), ids)
    table = table.append_column(definitions.time.key, pa.array(bundle.live.limits.newest / 1000 + numbers))
    for label in definitions.labels:
        table = table.append_column(label.key, pa.array(numbers % 2, pa.int8()))
    kinds: tuple[Kind, ...] = ("clicks", "rows")
    for kind in kinds:
        for rows in (table[:1], table):
            batch = EventBatch.of(kind, Channel.POSTED, rows, [*ids, definitions.time, *definitions.labels])
            counter.count(EventBatch.decode(batch.encode()), state)
    state.write(pa.BufferOutputStream())
