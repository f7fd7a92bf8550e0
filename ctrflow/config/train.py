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
    epochs: PositiveInt = 20
    max_steps: PositiveInt | None = None
    patience: PositiveInt = 6
    monitor: Monitor = "auc"
    validate_every: PositiveInt | None = None  # steps
    batch_size: PositiveInt | None = None

    optimizer: Literal["adam", "sgd", "momentum", "nesterov"] = "adam"
    learning_rate: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.0
    embedding_optimizer: Literal["rowwise_adagrad", "adagrad", "adam", "sgd", "momentum", "nesterov"] = (
        "rowwise_adagrad"
    )
    embedding_learning_rate: PositiveFloat | None = None
    embedding_weight_decay: NonNegativeFloat | None = None
    betas: tuple[Beta, Beta] = (0.9, 0.999)  # the first is also the momentum
    epsilon: PositiveFloat = 1e-8
    embedding_epsilon: PositiveFloat | None = None
    clip_norm: PositiveFloat | None = None

    warmup_steps: NonNegativeInt | None = None
    decay: Literal["plateau", "none", "polynomial", "cosine"] = "plateau"
    decay_start: NonNegativeInt | None = None  # after the warm-up
    decay_steps: PositiveInt | None = None  # to the last step
    decay_power: PositiveFloat = 1.0
    decay_floor: float = Field(default=0.0, ge=0, le=1)  # a share of the learning rates

    average: bool = True
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    calibrate: bool = True

    seed: int = Field(default=0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", Precision] = "auto"
    loss_scale: float = Field(default=1024.0, ge=1, le=2**24)  # under fp16, the first one
    cuda_graph: bool = True
    checkpoint_every: Duration = Duration(seconds=600)

    placement: Literal["auto", "device", "sharded", "host"] = "auto"
    processes: int | None = Field(default=None, ge=1, le=MAX_PROCESSES)
    # By column, in place of the planner's choice.
    sharding: dict[Text, Sharding] = Field(default_factory=dict)
    wire: Literal["auto", "fp32", "bf16"] = "auto"
    gpu_percent: float | None = Field(default=None, gt=0, le=100)

    @property
    def is_deferred(self) -> bool:
        """Whether no weight may be stepped until all gradients are known."""
        return self.clip_norm is not None or self.precision == "fp16"

    @model_validator(mode="after")
    def _placing_agrees(self) -> Self:
        if self.placement in ("device", "host") and (self.processes or 1) > 1:
            raise ValueError(f"placement {self.placement} is for one process. Remove it, or processes")
        return self
