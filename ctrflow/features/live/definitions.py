"""The definitions of a model's live features: all that is needed to compute them from events."""

from collections.abc import Sequence
from typing import ClassVar, Self

from ctrflow.config.data import DataConfig
from ctrflow.config.features import FeaturesConfig
from ctrflow.config.item_details import item_labels
from ctrflow.config.live import LiveConfig
from ctrflow.config.values import Duration
from ctrflow.data.side_tables import SideTable, own_columns
from ctrflow.data.values.columns import (
    Column,
    click_time_column,
    fold,
    id_columns,
    label_columns,
    live_columns,
    live_inputs,
    time_column,
)
from ctrflow.records import Record, StoredRecord

LIVE = "live"  # the subfolder for the definitions and the state: in the replay stage, a bundle and a handover


class SeparateClicks(Record):
    """How the clicks of a label under `data.events` are matched to their rows."""

    time: Column | None  # the column of a click's own time
    window: Duration  # how long after its row a click still counts


class Definitions(StoredRecord):
    """The counters and histories of one model, with the columns that they read and give."""

    FILE: ClassVar[str] = "definitions.json"

    config: LiveConfig
    time: Column
    id: tuple[Column, ...]  # the columns of data.id
    labels: tuple[Column, ...]
    separate_clicks: dict[str, SeparateClicks]  # by label
    inputs: tuple[Column, ...]  # the columns of `config.names`, in that order
    identity: tuple[Column, ...]  # the columns that, with the time, tell rows apart where data.id does not
    outputs: tuple[Column, ...]  # the numbers in the order of `LiveValues.numbers`, and then its `bags`

    @classmethod
    def of(cls, features: FeaturesConfig, data: DataConfig) -> Self | None:
        """Returns the definitions in a config, or None if it has no live features."""
        if not (features.live and (time := time_column(data))):
            return None
        return cls(
            config=features.live,
            time=time,
            id=tuple(id_columns(data)),
            labels=tuple(label_columns(data)),
            separate_clicks={
                label: SeparateClicks(time=click_time_column(data, label), window=events.window)
                for label, events in data.events.items()
            },
            inputs=tuple(live_inputs(features, data)),
            identity=tuple(live_inputs(features, data)),
            outputs=tuple(live_columns(features, data)),
        )

    def with_side_tables(self, tables: Sequence[SideTable]) -> Self:
        """Returns the definitions for a log to which these tables are joined.

        A row stays the same row when a side table changes. So a table's key takes the place of its columns in
        `identity`, unless the bundle does not carry the table and events need not have that key.
        """
        joined = {column for table in tables for column in table.columns}
        sent = own_columns(self.inputs, [table for table in tables if table.bundle])
        return self.model_copy(update={"identity": tuple(column for column in sent if column not in joined)})

    @property
    def digest(self) -> str:
        """A name that is the same for all definitions that give the same features."""
        return str(self.outputs[0].live)

    @property
    def keys(self) -> tuple[Column, ...]:
        """The inputs that make keys. A row needs only these and its time to get its features."""
        return self.inputs[: len(self.config.key_names)]

    @property
    def event_columns(self) -> list[Column]:
        """The columns that a log row needs to be counted, apart from its labels."""
        return list(dict.fromkeys([self.time, *self.id, *self.inputs, *self.identity]))

    @property
    def counted_labels(self) -> list[Column]:
        """The labels on which some counter or history depends."""
        histories = self.config.histories.values()
        with_items = max((item_labels(history, len(self.labels)) for history in histories), default=0)
        return [
            label
            for task, label in enumerate(self.labels)
            if self.config.counters or task < with_items or any(h.where == label.name for h in histories)
        ]

    @property
    def own_click_times(self) -> dict[str, Column]:
        """Each label's column of click times, unless another label or the log has a time of that name."""
        times = {label: clicks.time for label, clicks in self.separate_clicks.items() if clicks.time}
        names = [fold(column.name) for column in (self.time, *times.values())]
        return {label: column for label, column in times.items() if names.count(fold(column.name)) == 1}

    def place_of(self, name: str) -> int:
        """Returns the index in `inputs` of the column with this name."""
        return self.config.names.index(name)
