"""The definitions of a model's live features: all that is needed to compute them from events."""

from typing import ClassVar, Self

from ctrflow.config.data import DataConfig, Duration
from ctrflow.config.features import FeaturesConfig
from ctrflow.config.live import LiveConfig
from ctrflow.data.values.columns import (
    Column,
    click_time_column,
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
    outputs: tuple[Column, ...]  # the numbers in the order of `LiveValues.numbers`, and then the histories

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
            outputs=tuple(live_columns(features, data)),
        )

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
        return list(dict.fromkeys([self.time, *self.id, *self.inputs]))

    def place_of(self, name: str) -> int:
        """Returns the index in `inputs` of the column with this name."""
        return self.config.names.index(name)
