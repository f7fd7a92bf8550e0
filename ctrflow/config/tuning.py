"""The config's `tune` section: which settings to search, and among which values."""

from typing import Any, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from ctrflow.config.model import option_owners
from ctrflow.config.train import PLACING_KEYS, TrainConfig
from ctrflow.config.values import Duration
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

Choices = dict[str, JsonValue]  # a value for each key, such as train.learning_rate

# The keys that a search may not change.
_FIXED = {"file", "inputs", "options", "monitor", "device", "checkpoint_every", *PLACING_KEYS}


def tunable_keys(section: str) -> list[str]:
    """Returns the keys of `model` or of `train` that a search may change, such as train.learning_rate."""
    keys = option_owners() if section == "model" else TrainConfig.model_fields
    return [f"{section}.{key}" for key in keys if key not in _FIXED]


class Dimension(Settings):
    """Each entry gives the values that the search may try for one key: a list, or a range. An entry may also
    be written as a bare list of values.
    """

    values: tuple[JsonValue, ...] = ()
    """The values that the search chooses among. If unset, `low` and `high` must give a range."""
    low: int | float | None = None
    """The lowest value of the range to search. If `low` and `high` are both whole numbers, so are the values
    that are tried.
    """
    high: int | float | None = None
    """The highest value of the range to search, which must be above `low`."""
    log: bool = False
    """Whether values are drawn from the range on a logarithmic scale, which needs `low` to be above 0."""

    @model_validator(mode="before")
    @classmethod
    def _bare_list(cls, written: Any) -> Any:
        return {"values": written} if isinstance(written, list | tuple) else written

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.values and (self.low, self.high) == (None, None):
            return self
        if self.values or self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a list of values, or a range such as {low: 0.0001, high: 0.01, log: true}")
        if self.log and self.low <= 0:
            raise ValueError("a range with log must start above 0")
        return self


class TuneConfig(Settings):
    """These keys set up [the tune flow](operations.md#tune), which searches for better settings."""

    trials: PositiveInt = 20
    """The number of trials in a search. Each trial trains with one choice of settings."""
    timeout: Duration | None = None
    """The time from the start of a search after which no new trial starts. If unset, only `trials` limits the
    search.
    """
    space: dict[str, Dimension] = Field(default_factory=dict)
    """Maps each key to search, such as `train.learning_rate`, to its values or its range. If unset, the
    search covers the learning rate, and for a built-in model also `embedding_dim`, `hidden` and `dropout`.
    """

    @field_validator("space")
    @classmethod
    def _known(cls, space: dict[str, Dimension]) -> dict[str, Dimension]:
        for key in space:
            if key.startswith("model.options.") or key in tunable_keys("train"):
                continue
            if key not in (known := [*tunable_keys("model"), *tunable_keys("train")]):
                raise ValueError(f"{quote(key)} cannot be tuned. {suggest(key, known)}")
        return space


# The default search space. Only built-in models get SHAPE, since a HugeCTR file or a module fixes its shape.
RATE = {"train.learning_rate": Dimension(low=3e-4, high=1e-2, log=True)}
SHAPE = {
    "model.embedding_dim": Dimension(values=(8, 16, 32, 64)),
    "model.hidden": Dimension(values=([64], [128, 64], [256, 128])),
    "model.dropout": Dimension(values=(0.0, 0.1, 0.2, 0.3)),
}
