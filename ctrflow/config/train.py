"""The config's `train` section. An unset key is chosen from the data's size, or is off."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ctrflow.config.values import Duration, Text
from ctrflow.records import Settings

Precision = Literal["fp32", "bf16", "fp16"]
Monitor = Literal["auc", "logloss"]
Sharding = Literal["replicated", "whole", "split"]
# The keys of `ctrflow.kernels.optim.rules.RULES`, repeated so that loading a config does not import torch.
EmbeddingOptimizer = Literal["rowwise_adagrad", "adagrad", "adam", "sgd", "momentum", "nesterov"]
MAX_PROCESSES = 1024
# These keys change a model only by rounding, so a training may be resumed with other values of them.
PLACING_KEYS = {"placement", "processes", "sharding", "gpu_percent"}
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainConfig(Settings):
    """How the model is trained. [Training](training.md) explains these keys, and [Scaling](scaling.md) those
    from `placement` on.
    """

    epochs: PositiveInt = 20
    """The most passes over the training rows. Validation usually stops the training sooner."""
    max_steps: PositiveInt | None = None
    """The most training steps, of one batch each. If unset, only `epochs` limits them."""
    patience: PositiveInt | None = None
    """Training stops after this many validations in a row without a gain. If unset, that is 6. From
    500,000 training rows it is 2, or 3 without `average`, and the first epoch is always finished.
    """
    min_gain: NonNegativeFloat | None = None
    """A validation counts as a gain if `monitor` is better by more than this than at the last gain. The best
    weights are kept either way. If unset, it is 0, or 0.0003 from 500,000 training rows.
    """
    monitor: Monitor = "auc"
    """The validation metric that picks the best weights and decides when to stop."""
    validate_every: PositiveInt | None = None
    """Steps between validations, capped at one epoch. If unset, the model is validated 2 to 4 times an epoch,
    at least 25 steps apart.
    """
    batch_size: PositiveInt | None = None
    """Rows in one step, over all processes. If unset, the power of two nearest to twice the square root of
    the number of training rows, from 64 to 8,192.
    """

    optimizer: Literal["adam", "sgd", "momentum", "nesterov"] = "adam"
    """Optimiser of the dense layers."""
    learning_rate: PositiveFloat = 0.001
    """Learning rate of the dense layers."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay of the dense layers: each step multiplies their weights by 1 minus this value
    times the learning rate.
    """
    embedding_optimizer: EmbeddingOptimizer = "rowwise_adagrad"
    """Optimiser of the embedding tables."""
    embedding_learning_rate: PositiveFloat | None = None
    """Learning rate of the embedding tables. If unset, both Adagrads take the model's base rate: 2 for DCNv2
    and PLE (0.2 without `linear` and `pairs`), 0.2 for DCN, DLRM and DIN, and 0.04 for DeepFM and Wide &
    Deep. From 500,000 training rows, a rate over 0.2 falls with the square root of the rows, down to 0.2.
    With attention over sequences, it is at most half the base rate, and at least 0.2. With a linear term, it
    is at most 80 (in DCNv2 and PLE) or 20 over the number of sparse features. `adam` takes a 40th of the base
    rate, `sgd` ten times the base rate up to 2, and `momentum` and `nesterov` the base rate up to 0.2.
    """
    embedding_weight_decay: NonNegativeFloat | None = None
    """Decoupled weight decay of the embedding tables. If unset, both Adagrads take 1 / (learning rate * steps
    in an epoch), where an epoch counts as at least 64 steps. Other optimisers take 0, and so do warm starts
    and models with pretrained vectors.
    """
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's decay rates for its running means of the gradient and of its square, in the dense layers and the
    tables alike. The first is also the momentum of `momentum` and `nesterov`.
    """
    epsilon: PositiveFloat = 1e-8
    """The term that Adam adds to its denominator in the dense layers."""
    embedding_epsilon: PositiveFloat | None = None
    """The term that Adagrad or Adam adds to its denominator in the embedding tables. If unset, both Adagrads
    take the model's base rate (see `embedding_learning_rate`) divided by the batch size, and Adam takes
    `epsilon`.
    """
    clip_norm: PositiveFloat | None = None
    """Gradients are scaled down so that their joint norm, the tables' included, is at most this value. If
    unset, they are not clipped.
    """

    warmup_steps: NonNegativeInt | None = None
    """Steps over which the dense and embedding learning rates rise linearly to their full values. If unset, a
    quarter of an epoch, up to 500.
    """
    decay: Literal["plateau", "none", "polynomial", "cosine"] = "plateau"
    """The schedule by which the dense and embedding learning rates fall. `plateau` halves them at every
    second validation without a gain.
    """
    decay_start: NonNegativeInt | None = None
    """The step at which a polynomial or cosine decay starts. If unset, it starts after the warm-up."""
    decay_steps: PositiveInt | None = None
    """The length of a polynomial or cosine decay, in steps. If unset, it lasts until the last step."""
    decay_power: PositiveFloat = 1.0
    """The exponent of a polynomial decay. With 1, the learning rates fall linearly."""
    decay_floor: float = Field(default=0.0, ge=0, le=1)
    """The share of the full learning rates at which any decay ends."""

    average: bool = True
    """Whether to validate and keep a moving average of the weights, in place of the latest weights. It has no
    effect if the embedding tables take over 2 GB.
    """
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of non-clicks to train on. Scores are corrected for the sampling."""
    calibrate: bool = True
    """Whether to calibrate the scores on the validation rows, by Platt scaling."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """The random seed for the initial weights, the order of rows, sampling and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to train on. `auto` is `cuda` if torch sees a GPU, and otherwise `cpu`."""
    precision: Literal["auto", Precision] = "auto"
    """The number type of the forward and backward passes; weights stay in fp32. `auto` is `bf16` on a GPU
    that supports it, and otherwise `fp32`.
    """
    loss_scale: float = Field(default=1024.0, ge=1, le=2**24)
    """The initial factor by which `fp16` training multiplies the loss. It then adapts to overflows."""
    cuda_graph: bool = True
    """Whether a GPU captures the training step once as a CUDA graph, and replays it."""
    checkpoint_every: Duration = Duration(seconds=600)
    """Time between checkpoints. An interrupted training resumes from its last checkpoint."""

    placement: Literal["auto", "device", "sharded", "host"] = "auto"
    """Where the embedding tables live: on one `device`, `sharded` across processes, or in `host` memory
    behind a cache on the GPU. `auto` takes the first of these that fits.
    """
    processes: int | None = Field(default=None, ge=1, le=MAX_PROCESSES)
    """The number of training processes. More than 1 shards the embedding tables. If unset, there is one, or
    one for each GPU if the tables are sharded.
    """
    sharding: dict[Text, Sharding] = Field(default_factory=dict)
    """For sharded training: maps a column to the way that its tables are spread over the processes, in place
    of the planner's choice.
    """
    wire: Literal["auto", "fp32", "bf16"] = "auto"
    """The number type of the pooled vectors and gradients that sharded processes exchange. `auto` follows
    `precision`.
    """
    gpu_percent: float | None = Field(default=None, gt=0, le=100)
    """With tables in host memory, the percentage of their rows that the GPU caches. If unset, the GPU caches
    as many as fit.
    """

    @property
    def is_deferred(self) -> bool:
        """Whether updates must wait until all gradients are known, for clipping or for fp16 loss scaling."""
        return self.clip_norm is not None or self.precision == "fp16"

    @model_validator(mode="after")
    def _placing_agrees(self) -> Self:
        if self.placement in ("device", "host") and (self.processes or 1) > 1:
            raise ValueError(f"placement {self.placement} is for one process. Remove it, or processes")
        return self
