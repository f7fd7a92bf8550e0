"""The settings that the config leaves to the data's size."""

import math
from typing import NamedTuple

import numpy as np

from ctrflow.config.train import TrainConfig
from ctrflow.models.base import Architecture

# Click models often peak within an epoch, so they are validated more often than that.
VALIDATIONS_PER_EPOCH = 4
MIN_STEPS_BETWEEN_VALIDATIONS = 25


class Recipe(NamedTuple):
    batch_size: int
    steps: int  # unless validation stops it sooner
    validate_every: int
    embedding_learning_rate: float
    embedding_weight_decay: float


def choose_recipe(config: TrainConfig, architecture: Architecture, rows: int) -> Recipe:
    # A power of two that gives an epoch some hundreds of steps.
    batch_size = min(config.batch_size or 2 ** int(np.clip(math.floor(math.log2(rows / 200)), 6, 12)), rows)
    epoch_steps = math.ceil(rows / batch_size)
    steps = config.epochs * epoch_steps
    interval = max(math.ceil(epoch_steps / VALIDATIONS_PER_EPOCH), MIN_STEPS_BETWEEN_VALIDATIONS)
    # Against row-wise Adagrad's. SGD does not rescale the small gradients of a mean loss, and Adam's steps
    # do not shrink.
    factor = {"sgd": 10, "adam": 0.025}.get(config.embedding_optimizer, 1)
    return Recipe(
        batch_size=batch_size,
        steps=min(steps, config.max_steps or steps),
        validate_every=config.validate_every or interval,
        embedding_learning_rate=config.embedding_learning_rate
        or architecture.embedding_learning_rate * factor,
        embedding_weight_decay=config.embedding_weight_decay or 0.0,
    )
