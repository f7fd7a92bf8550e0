"""The config's `features.live` section: counters and histories that come from the log's earlier rows."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from ctrflow.config.values import Duration, Text, listed
from ctrflow.errors import quote
from ctrflow.records import Settings

MAX_SEQUENCE_LENGTH = 1000  # of a live history, and of a sequence in the log
MAX_WINDOWS = 8
ALL: Literal["all"] = "all"  # the window that reaches back to a key's first event

Window = Duration | Literal["all"]
Key = Annotated[tuple[Text, ...], BeforeValidator(listed), Field(min_length=1, max_length=8)]


class Lag(Duration):
    """A length of time that may also be zero."""

    seconds: NonNegativeFloat


class CounterConfig(Settings):
    """Each entry counts the rows and the clicks of one key. The model gets the rows and each label's rate in
    every window, and the seconds since the key's first and last event.
    """

    by: Key
    """The column or columns whose values make the key. They need not be features."""
    windows: Annotated[tuple[Window, ...], Field(min_length=1, max_length=MAX_WINDOWS)] = (
        Duration(seconds=3600),
        Duration(seconds=86_400),
        ALL,
    )
    """The lengths of time to count over, such as `1h`, or `all` for all of the key's events."""

    @field_validator("windows", mode="before")
    @classmethod
    def _durations_or_all(cls, windows: Any) -> Any:
        written = windows if isinstance(windows, list | tuple) else [windows]
        read = [window if window == ALL else Duration.model_validate(window) for window in written]
        if any(isinstance(window, Duration) and window.seconds < 1 for window in read):
            raise ValueError("a window must be at least 1s")
        return tuple(dict.fromkeys(read))

    @property
    def name(self) -> str:
        """The key's name, such as `user x article`."""
        return " x ".join(self.by)


class HistoryConfig(Settings):
    """Each entry is one history: the last values that a column had in the rows of a key. The model gets them
    as a [sequence](sequences.md) under the entry's name, with each value's age.
    """

    of: Text
    """The column whose values are kept. If it is a categorical feature, the history shares its embeddings."""
    by: Key
    """The column or columns whose values make the key, such as the user."""
    where: Text | None = None
    """A label. Only the rows in which it is set enter the history. If unset, all rows do, and each value
    comes with its row's labels.
    """
    last: int = Field(default=50, gt=0, le=MAX_SEQUENCE_LENGTH)
    """The number of newest values to keep."""


class LiveConfig(Settings):
    """These keys define [live features](live.md), which are computed from the log's earlier rows. They need
    `data.time`.
    """

    lag: Lag = Lag(seconds=300)
    """How long an event may take to reach the server. No row sees an event from within this time before it,
    in training or in serving.
    """
    counters: tuple[CounterConfig, ...] = ()
    """The [counters](#featureslivecounters). If unset, there are none."""
    histories: dict[Text, HistoryConfig] = Field(default_factory=dict)
    """The [histories](#featureslivehistories), by their names. If unset, there are none."""
    smoothing: PositiveFloat = 5.0
    """How strongly a key's rate is drawn towards the overall rate: the rows that would give this many clicks
    at the overall rate are added to the key's own.
    """
    expiry: Duration = Duration(seconds=90 * 86_400)
    """How long a key may go without an event before it is forgotten. No window may be longer."""
    max_keys: int = Field(default=5_000_000, ge=10, le=100_000_000)
    """The most keys that each counter or history holds. Beyond that, the keys that have been idle longest are
    forgotten.
    """
    recent_events: int = Field(default=1_000_000, gt=0, le=100_000_000)
    """The number of newest rows that are [kept one by one](live.md#limits), so that copies of them are
    recognised, and so that requests with their times get exact features.
    """

    @field_validator("lag", mode="before")
    @classmethod
    def _zero_needs_no_unit(cls, lag: Any) -> Any:
        return "0s" if lag == 0 else lag

    @field_validator("counters", "histories", mode="before")
    @classmethod
    def _null_means_none(cls, entries: Any, field: Any) -> Any:
        return ({} if field.field_name == "histories" else ()) if entries is None else entries

    @model_validator(mode="after")
    def _entries_fit(self) -> Self:
        if not (self.counters or self.histories):
            raise ValueError("list at least one entry under counters or histories")
        keys = [frozenset(counter.by) for counter in self.counters]
        for counter in self.counters:
            if keys.count(frozenset(counter.by)) > 1:
                raise ValueError(f"{quote(counter.name)} has two counters. List all its windows in one")
            for window in counter.windows:
                if isinstance(window, Duration) and window.seconds > self.expiry.seconds:
                    raise ValueError(
                        f"the window {window} is longer than expiry, {self.expiry}. Raise expiry"
                    )
        return self

    @property
    def key_names(self) -> list[str]:
        """The names of the columns that make keys, each once."""
        keys = [*(counter.by for counter in self.counters), *(one.by for one in self.histories.values())]
        return list(dict.fromkeys(name for key in keys for name in key))

    @property
    def names(self) -> list[str]:
        """The names of all columns that the counters and histories read, with the keys' columns first."""
        return list(dict.fromkeys([*self.key_names, *(history.of for history in self.histories.values())]))
