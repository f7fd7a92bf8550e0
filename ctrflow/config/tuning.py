"""The config's `tune` section: which settings to search, and among which values."""

from typing import Any, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from ctrflow.config.data import Duration
from ctrflow.config.model import option_owners
from ctrflow.config.train import PLACING_KEYS, TrainConfig
from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

Choices = dict[str, JsonValue]  # a value for each key, such as train.learning_rate

_FIXED = {"file", "inputs", "options", "monitor", "device", "checkpoint_every", *PLACING_KEYS}


def tunable_keys(section: str) -> list[str]:
    """The keys of `model` or of `train` that a search may change, such as train.learning_rate."""
    keys = option_owners() if section == "model" else TrainConfig.model_fields
    return [f"{section}.{key}" for key in keys if key not in _FIXED]


class Dimension(Settings):
    """A dimension may also be written as a bare list of values."""

    values: tuple[JsonValue, ...] = ()
    """The values to choose from."""
    low: int | float | None = None
    """Or the start of a range."""
    high: int | float | None = None
    """Its end."""
    log: bool = False
    """Draw from it on a log scale."""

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
    """For [the tune flow](operations.md#tune)."""

    trials: PositiveInt = 20
    """How many settings to try."""
    timeout: Duration | None = None
    """No trial starts after this."""
    space: dict[str, Dimension] = Field(default_factory=dict)
    """By key, such as `train.learning_rate`."""

    @field_validator("space")
    @classmethod
    def _known(cls, space: dict[str, Dimension]) -> dict[str, Dimension]:
        for key in space:
            if key.startswith("model.options.") or key in tunable_keys("train"):
                continue
            if key not in (known := [*tunable_keys("model"), *tunable_keys("train")]):
                raise ValueError(f"{quote(key)} cannot be tuned. {suggest(key, known)}")
        return space


# Without a space of the user's. A HugeCTR file or a user's module has a shape of its own.
RATE = {"train.learning_rate": Dimension(low=3e-4, high=1e-2, log=True)}
SHAPE = {
    "model.embedding_dim": Dimension(values=(8, 16, 32, 64)),
    "model.hidden": Dimension(values=([64], [128, 64], [256, 128])),
    "model.dropout": Dimension(values=(0.0, 0.1, 0.2, 0.3)),
}
