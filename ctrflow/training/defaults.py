"""The settings that the config leaves to the data's size. docs/quality.md gives the reasons."""

import math
from typing import NamedTuple

import numpy as np

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.models.base import Architecture
from ctrflow.training.network import Network

MIN_STEPS_BETWEEN_VALIDATIONS = 25
MAX_WARMUP_STEPS = 500
MIN_DECAY_STEPS = 64  # an epoch counts as at least this many
SNAPSHOTS_PER_EPOCH = 16  # for the average of the weights
MAX_AVERAGED_VALUES = 1 << 26  # of the tables, so that one more copy takes at most 256 MB
LARGE_DATA_ROWS = 500_000
LARGE_MODEL = {"hidden": (256, 128), "cross_layers": 2}


class Recipe(NamedTuple):
    batch_size: int
    steps: int  # unless validation stops it sooner
    validate_every: int
    warmup_steps: int
    average_every: int | None
    embedding_learning_rate: float
    embedding_weight_decay: float
    embedding_epsilon: float


def sized_model(model: ModelConfig, rows: int) -> ModelConfig:
    """The config's defaults suit small data, which a deeper model overfits."""
    larger = LARGE_MODEL if rows >= LARGE_DATA_ROWS else {}
    return model.model_copy(update={k: v for k, v in larger.items() if k not in model.model_fields_set})


def sized_like(model: ModelConfig, earlier: ModelConfig) -> ModelConfig:
    """A warm start keeps the size that was chosen for the first training."""
    sizes = {key: getattr(earlier, key) for key in LARGE_MODEL if key not in model.model_fields_set}
    return model.model_copy(update=sizes)


def choose_recipe(
    config: TrainConfig, network: Network, rows: int, earlier_batch: int | None = None
) -> Recipe:
    """`earlier_batch` is the batch size of the model that a warm start continues."""
    usual = 2 ** int(np.clip(round(math.log2(2 * rows**0.5)), 6, 13))
    batch_size = min(config.batch_size or max(usual, earlier_batch or 0), rows)
    epoch_steps = math.ceil(rows / batch_size)
    steps = min(config.epochs * epoch_steps, config.max_steps or config.epochs * epoch_steps)
    # Click models often peak within an epoch, the more so the longer it is.
    validations = int(np.clip(epoch_steps // 100, 2, 4))
    interval = max(math.ceil(epoch_steps / validations), MIN_STEPS_BETWEEN_VALIDATIONS)
    interval = min(config.validate_every, epoch_steps) if config.validate_every else interval
    if earlier_batch:  # weights kept from within the first epoch would have missed some rows for good
        interval, steps = epoch_steps, max(steps, epoch_steps)

    rate = config.embedding_learning_rate or _embedding_rate(config, network.architecture)
    epsilon, decay = config.epsilon, 0.0
    if config.embedding_optimizer.endswith("adagrad"):
        # Adagrad's first step is as large for a row seen once as for one seen a thousand times. With this
        # epsilon, a row moves as under SGD, at a rate of 1 for each sample, until its gradients add up.
        epsilon = network.architecture.embedding_learning_rate / batch_size
        # A row that nothing holds up shrinks by a factor of e in an epoch, as under a prior.
        # In a warm start that would erase the ids which the new rows lack.
        decay = 0 if earlier_batch else 1 / (rate * max(epoch_steps, MIN_DECAY_STEPS))

    is_small = sum(table.rows * table.dim for table in network.shapes) <= MAX_AVERAGED_VALUES
    warmup = min(min(epoch_steps, steps) // 4, MAX_WARMUP_STEPS)
    snapshots = math.ceil(min(epoch_steps, steps) / SNAPSHOTS_PER_EPOCH)
    return Recipe(
        batch_size=batch_size,
        steps=steps,
        validate_every=interval,
        warmup_steps=warmup if config.warmup_steps is None else config.warmup_steps,
        average_every=snapshots if config.average and is_small else None,
        embedding_learning_rate=rate,
        embedding_weight_decay=decay
        if config.embedding_weight_decay is None
        else config.embedding_weight_decay,
        embedding_epsilon=config.embedding_epsilon or epsilon,
    )


def _embedding_rate(config: TrainConfig, architecture: Architecture) -> float:
    """SGD does not rescale the small gradients of a mean loss, and Adam's steps do not shrink."""
    rate = architecture.embedding_learning_rate
    stable = {"sgd": min(10 * rate, 2.0), "momentum": min(rate, 0.2), "nesterov": min(rate, 0.2)}
    return (stable | {"adam": 0.025 * rate}).get(config.embedding_optimizer, rate)
