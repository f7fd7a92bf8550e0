"""The config's `train` section. What is None here is chosen from the data's size, or is off."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ctrflow.config.data import Duration, Text
from ctrflow.records import Settings

Precision = Literal["fp32", "bf16", "fp16"]
Monitor = Literal["auc", "logloss"]
Sharding = Literal["replicated", "whole", "split"]
MAX_PROCESSES = 1024
# These change a model only by rounding, so a run may be resumed with others.
PLACING_KEYS = {"placement", "processes", "sharding", "gpu_percent"}
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainConfig(Settings):
    """Explained in [Training](training.md), and from `placement` on in [Scaling](scaling.md)."""

    epochs: PositiveInt = 20
    """The most passes over the data."""
    max_steps: PositiveInt | None = None
    """The most steps."""
    patience: PositiveInt = 6
    """Stop after this many validations without a new best."""
    monitor: Monitor = "auc"
    """What picks the best weights."""
    validate_every: PositiveInt | None = None
    """In steps, and capped at one epoch. If unset, 2 to 4 times an epoch, at least 25 steps apart."""
    batch_size: PositiveInt | None = None
    """If unset, the power of two nearest twice the root of the rows, from 64 to 8,192."""

    optimizer: Literal["adam", "sgd", "momentum", "nesterov"] = "adam"
    """For the dense weights."""
    learning_rate: PositiveFloat = 0.001
    """Theirs."""
    weight_decay: NonNegativeFloat = 0.0
    """Each step multiplies them by 1 less this times the rate."""
    embedding_optimizer: Literal["rowwise_adagrad", "adagrad", "adam", "sgd", "momentum", "nesterov"] = (
        "rowwise_adagrad"
    )
    """For the tables."""
    embedding_learning_rate: PositiveFloat | None = None
    """If unset, under Adagrad: 2 for DCNv2 (0.2 without `linear` and `pairs`), 0.2 for DCN and DLRM, and 0.04
    for DeepFM and Wide & Deep. Adam: a 40th of that. SGD: ten times, up to 2. Momentum: up to 0.2.
    """
    embedding_weight_decay: NonNegativeFloat | None = None
    """If unset, under Adagrad: 1 over the rate times the steps of an epoch (at least 64). Otherwise 0."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's. The first is also the momentum."""
    epsilon: PositiveFloat = 1e-8
    """Adam's."""
    embedding_epsilon: PositiveFloat | None = None
    """If unset, under Adagrad: the model's default rate over `batch_size`. Otherwise `epsilon`."""
    clip_norm: PositiveFloat | None = None
    """The largest norm of all gradients together."""

    warmup_steps: NonNegativeInt | None = None
    """Both rates rise over these. If unset, a quarter of an epoch, up to 500."""
    decay: Literal["plateau", "none", "polynomial", "cosine"] = "plateau"
    """How the rates fall."""
    decay_start: NonNegativeInt | None = None
    """The step at which a polynomial or cosine decay starts; if unset, after the warm-up."""
    decay_steps: PositiveInt | None = None
    """Its length; if unset, to the last step."""
    decay_power: PositiveFloat = 1.0
    """Of the polynomial."""
    decay_floor: float = Field(default=0.0, ge=0, le=1)
    """The share of the rates at which any decay ends."""

    average: bool = True
    """Validate and keep a moving average of the weights. It has no effect if the tables pass 256 MB."""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of non-clicks to train on."""
    calibrate: bool = True
    """Fit the scores to the validation rows."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """For the first weights, the order of rows, sampling and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if torch sees a GPU."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is `bf16` on a GPU that has it, and otherwise `fp32`."""
    loss_scale: float = Field(default=1024.0, ge=1, le=2**24)
    """The first scale under `fp16`."""
    cuda_graph: bool = True
    """Whether a GPU replays the step as a graph."""
    checkpoint_every: Duration = Duration(seconds=600)
    """An interrupted run goes on from its last checkpoint."""

    placement: Literal["auto", "device", "sharded", "host"] = "auto"
    """Where the tables live."""
    processes: int | None = Field(default=None, ge=1, le=MAX_PROCESSES)
    """More than 1 shards the tables. If unset, 1, or one for each GPU if sharded."""
    sharding: dict[Text, Sharding] = Field(default_factory=dict)
    """If sharded: by column, in place of the planner's choice."""
    wire: Literal["auto", "fp32", "bf16"] = "auto"
    """The type of the vectors that processes exchange. `auto` follows `precision`."""
    gpu_percent: float | None = Field(default=None, gt=0, le=100)
    """With tables in host memory, the share of all rows that the GPU holds; if unset, as many as fit."""

    @property
    def is_deferred(self) -> bool:
        """Whether no weight may be stepped until all gradients are known."""
        return self.clip_norm is not None or self.precision == "fp16"

    @model_validator(mode="after")
    def _placing_agrees(self) -> Self:
        if self.placement in ("device", "host") and (self.processes or 1) > 1:
            raise ValueError(f"placement {self.placement} is for one process. Remove it, or processes")
        return self
