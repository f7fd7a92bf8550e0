"""Turning the batches in the store into the events that one bundle's state counts."""

import logging

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.side_tables import Join, own_columns
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.types import type_of
from ctrflow.features.live.events import Events, unidentified_ids
from ctrflow.features.live.state.state import LiveState
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.erasing import erasure_of

log = logging.getLogger(__name__)


class BatchCounter:
    """Adds batches to the states of a bundle that has live features."""

    def __init__(self, bundle: Bundle) -> None:
        assert bundle.live
        self._definitions, carried = bundle.live.definitions, bundle.manifest.data.carried_tables
        self._bundle_newest, self._has_warned = bundle.live.limits.newest, False
        needed = self._definitions.event_columns
        self._sent = own_columns(needed, carried)
        self._counted = own_columns(self._definitions.inputs, carried)
        # Only the side tables that lead to a key or a value are joined.
        self._joins = [
            Join(table, bundle.folder)
            for table in carried
            if own_columns(needed, [other for other in carried if other is not table]) != self._sent
        ]

    def count(self, batch: EventBatch, state: LiveState) -> None:
        """Adds a batch to the state. A column that the batch lacks is null."""
        definitions = self._definitions
        table = batch.checked([*self._sent, *definitions.event_columns, *definitions.labels])
        present = set(table.column_names)
        if batch.kind == "erasure":
            state.erase(erasure_of(batch))
        elif not len(table):
            return
        elif batch.kind == "clicks":
            if definitions.separate_clicks and present >= {column.key for column in definitions.id}:
                state.add(Events.of_clicks(compact(table), definitions), batch.channel)
        elif definitions.time.key in present:
            events = Events.of_rows(self._completed(compact(table)), definitions)
            events.is_row[:] = batch.kind == "rows"
            # A batch lacks columns if it was stored for a version that read others.
            if not present >= {column.key for column in definitions.id or definitions.identity}:
                events = events._replace(ids=unidentified_ids(events.times))
            if not present >= {column.key for column in definitions.inputs}:
                lacking = [column.name for column in self._counted if column.key not in present]
                if lacking and events.times.max() > self._bundle_newest:
                    self._warn_once(lacking)
            state.add(events, batch.channel)

    def _warn_once(self, lacking: list[str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: some events after this version's log were stored without %s, which no version read "
                "then. The live features that need it lack those events until the next retrain.",
                ", ".join(lacking),
            )

    def _completed(self, table: pa.Table) -> pa.Table:
        for column in self._sent:
            if column.key not in table.column_names:
                null = type_of(column).read_many(column, [None])
                table = table.append_column(column.key, null.take(np.zeros(len(table), np.int32)))
        for join in self._joins:
            table = join.complete(table)
        return table
