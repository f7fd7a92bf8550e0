"""The training settings that the config leaves open, chosen from the data's size.

docs/benchmarks/quality.md gives the reasons. Each embedding optimiser's own defaults are in its file in
kernels/optim/.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.kernels.optim.rules import RULES
from ctrflow.models.linear_term import LINEAR
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport

MIN_STEPS_BETWEEN_VALIDATIONS = 25
MAX_WARMUP_STEPS = 500
SNAPSHOTS_PER_EPOCH = 16  # how often the moving average of the weights is updated
MAX_AVERAGED_VALUES = 1 << 29  # larger tables are not averaged, so the extra copy takes at most 2 GB
LARGE_DATA_ROWS = 500_000
MIN_SCALED_RATE = 0.2  # Adagrad's rate falls with the square root of large data's rows, down to this
SEQUENCE_RATE_SHARE = 0.5  # with attention it is at most this share, since every item also steps its row
# A step moves each id's weight in a linear term by up to Adagrad's rate, and a row has an id in every
# feature. With many features the rate falls, so that one step moves a logit by at most this much.
MAX_LOGIT_STEP = 20
PATIENCE = 6
# With large data, validations lie far apart and have little noise, and even less with averaged weights.
LARGE_DATA_PATIENCE, LARGE_DATA_MIN_GAIN = {True: 2, False: 3}, 0.0003


class Recipe(NamedTuple):
    """The settings that one training runs with: the config's where it has them, and otherwise defaults."""

    batch_size: int
    steps: int  # an upper limit, since validation may stop the training sooner
    validate_every: int  # in steps
    patience: int
    min_gain: float
    min_steps: int  # validation stops no training before this
    warmup_steps: int
    average_every: int | None  # steps between snapshots for the moving average, or None for no average
    embedding_learning_rate: float
    embedding_weight_decay: float
    embedding_epsilon: float


def sized_model(model: ModelConfig, is_large: bool) -> ModelConfig:
    """The model's config with every option written out, so that a later release's defaults cannot change it.

    The usual defaults suit small data, which a deeper model overfits. From LARGE_DATA_ROWS training rows, the
    data `is_large`, and the options that the user left open get the model's larger sizes.
    """
    return _written_out(model, model.architecture().Options.LARGE if is_large else {})


def sized_like(model: ModelConfig, earlier: ModelConfig) -> ModelConfig:
    """The model's config for a warm start, with every option written out.

    The options whose defaults depend on the data's size keep the values that the `earlier` model was given.
    """
    return _written_out(model, {key: earlier.written[key] for key in model.architecture().Options.LARGE})


def _written_out(model: ModelConfig, sizes: Mapping[str, JsonValue]) -> ModelConfig:
    left_open = {key: value for key, value in sizes.items() if model.written.get(key) is None}
    options = model.with_options(**left_open).read_options().model_dump(mode="json")
    return ModelConfig(type=model.type, resolved=model.resolved, **options)


def choose_recipe(
    config: TrainConfig, network: Network, rows: int, earlier: TrainingReport | None = None
) -> Recipe:
    """Fill in the settings for a training on this many `rows`.

    `earlier` is the report of the model that a warm start continues, or None for a training from scratch.
    """
    earlier_batch = earlier.batch_size if earlier else None
    usual = 2 ** int(np.clip(round(math.log2(2 * rows**0.5)), 6, 13))
    batch_size = min(config.batch_size or max(usual, earlier_batch or 0), rows)
    epoch_steps = math.ceil(rows / batch_size)
    steps = min(config.epochs * epoch_steps, config.max_steps or config.epochs * epoch_steps)
    # Click models often peak within an epoch, the more so the longer it is.
    validations = int(np.clip(epoch_steps // 100, 2, 4))
    interval = max(math.ceil(epoch_steps / validations), MIN_STEPS_BETWEEN_VALIDATIONS)
    interval = min(config.validate_every, epoch_steps) if config.validate_every else interval
    if earlier_batch:  # no later retrain sees these rows, so the weights that are kept must have met them all
        interval, steps = epoch_steps, max(steps, epoch_steps)

    rule = RULES[config.embedding_optimizer]
    base_rate = network.architecture.embedding_learning_rate
    rate = rule.default_learning_rate(base_rate)
    if "adagrad" in config.embedding_optimizer:  # a warm start's rate does not rise above its parent's
        scaled = min(
            rate * (LARGE_DATA_ROWS / rows) ** 0.5, earlier.embedding_learning_rate if earlier else rate
        )
        scaled = min(scaled, rate * SEQUENCE_RATE_SHARE) if network.sequences else scaled
        rate = min(rate, max(scaled, MIN_SCALED_RATE))
        if (linear := network.architecture.groups.get(LINEAR)) and linear.requests:
            rate = min(rate, MAX_LOGIT_STEP / (len(linear.requests) * network.architecture.linear_gain))
    rate = config.embedding_learning_rate or rate
    epsilon = config.embedding_epsilon or rule.default_epsilon(base_rate, batch_size) or config.epsilon
    decay = config.embedding_weight_decay
    if decay is None:  # in a warm start, decay would erase the ids that the new rows lack
        decay = 0.0 if earlier_batch else rule.default_weight_decay(rate, epoch_steps)

    is_small = sum(table.rows * table.dim for table in network.shapes) <= MAX_AVERAGED_VALUES
    warmup = min(min(epoch_steps, steps) // 4, MAX_WARMUP_STEPS)
    snapshot_interval = math.ceil(min(epoch_steps, steps) / SNAPSHOTS_PER_EPOCH)
    # Frequent validations each gain little, and a planned decay gains most at its end.
    is_usual = not (earlier_batch or config.validate_every) and config.decay == "plateau"
    stops_early, is_averaged = rows >= LARGE_DATA_ROWS and is_usual, config.average and is_small
    return Recipe(
        batch_size=batch_size,
        steps=steps,
        validate_every=interval,
        patience=config.patience or (LARGE_DATA_PATIENCE[is_averaged] if stops_early else PATIENCE),
        min_gain=LARGE_DATA_MIN_GAIN * stops_early if config.min_gain is None else config.min_gain,
        min_steps=epoch_steps * (stops_early and not config.patience),
        warmup_steps=warmup if config.warmup_steps is None else config.warmup_steps,
        average_every=snapshot_interval if is_averaged else None,
        embedding_learning_rate=rate,
        embedding_weight_decay=decay,
        embedding_epsilon=epsilon,
    )
