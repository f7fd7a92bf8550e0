"""The entries of the store's log. Each is a batch of checked values, as an Arrow stream.

Columns are named by their role and their name alone, so that any version of the model finds those that it
reads.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.values.columns import Column, click_time_key, fold
from ctrflow.features.live.events import Channel
from ctrflow.serving.live.store import Entry

_SKEW_SECONDS = 60  # by which a sender's clock may be ahead without being wrong

# Whole log rows, rows that were stored before and bring only their clicks, clicks without their rows, or the
# values of one column whose keys are to be forgotten.
Kind = Literal["rows", "corrections", "clicks", "erasure"]


def stored_name(column: Column) -> str:
    """Returns a column's name in the log."""
    return f"{column.role}:{fold(column.name)}"


class EventBatch(NamedTuple):
    """What one entry holds."""

    kind: Kind
    channel: Channel
    table: pa.Table  # by `stored_name`, and by `click_time_key` for the times of clicks

    @classmethod
    def of(cls, kind: Kind, channel: Channel, table: pa.Table, columns: Iterable[Column]) -> Self:
        """Returns a batch of a checked table's `columns` and click times. The table may lack some."""
        names = _names(columns)
        kept = {name: table[key] for key, name in reversed(names.items()) if key in table.column_names}
        return cls(kind, channel, pa.table(dict(sorted(kept.items()))))

    def checked(self, columns: Iterable[Column]) -> pa.Table:
        """Returns a checked table of the batch's `columns` and click times. The batch may lack some."""
        present = set(self.table.column_names)
        return pa.table({key: self.table[name] for key, name in _names(columns).items() if name in present})

    def times(self) -> np.ndarray:
        """Returns the times of the rows, or those that are known of the clicks, in seconds."""
        prefix = click_time_key("") if self.kind == "clicks" else "time:"
        columns = [self.table[name] for name in self.table.column_names if name.startswith(prefix)]
        times = np.concatenate([*(column.to_numpy() for column in columns), []])
        return np.asarray(times[~np.isnan(times)])

    def time_span(self) -> tuple[float, float]:
        """Returns the earliest time of any event, and the newest time of a row or else 0, in seconds.

        A click of unknown time may be of any age. A row from the future does not count as the newest.
        """
        known = self.times()
        earliest = known.min(initial=np.inf) if len(known) >= len(self.table) else -np.inf
        newest = known[known < time.time() + _SKEW_SECONDS].max(initial=0) if self.kind == "rows" else 0
        return float(earliest), float(newest)

    def encode(self) -> bytes:
        """Returns the entry's data."""
        table = compact(self.table).replace_schema_metadata({"kind": self.kind, "channel": self.channel.name})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Reads an entry's data."""
        table = pa.ipc.open_stream(data).read_all()
        kind, channel = (table.schema.metadata[name].decode() for name in (b"kind", b"channel"))
        return cls(cast(Kind, kind), Channel[channel], table)


def merged(entries: Iterable[Entry]) -> Iterator[tuple[int, EventBatch]]:
    """Yields neighbouring entries of one form as one batch, with the position of the last of them.

    Counting a batch has a cost beside that of its events.
    """
    batches = ((position, EventBatch.decode(data)) for position, data in entries)
    for _, run in groupby(batches, lambda pair: (pair[1].kind, pair[1].channel, pair[1].table.schema)):
        positions, parts = zip(*run, strict=True)
        yield positions[-1], parts[0]._replace(table=pa.concat_tables(part.table for part in parts))


def _names(columns: Iterable[Column]) -> dict[str, str]:
    """Returns the stored name for each key that a checked table of these columns may have."""
    names = {}
    for column in columns:
        names[column.key] = stored_name(column)
        if column.role == "label":
            names[click_time_key(column.name)] = click_time_key(fold(column.name))
    return names
