"""Warm-up and decay of the learning rates."""

import math

from ctrflow.config.train import TrainConfig

PLATEAU_DECAY = 0.5


def rate_share(config: TrainConfig, step: int, warmup_steps: int, last_step: int, plateaus: int) -> float:
    """The factor, from 0 to 1, by which both learning rates are multiplied at `step`, which counts from 0.

    `plateaus` is how often validation has stalled so far. With `decay: plateau`, each time halves the rates.
    """
    left = 1.0
    if config.decay == "plateau":
        left = PLATEAU_DECAY**plateaus
    elif config.decay != "none":
        start = warmup_steps if config.decay_start is None else config.decay_start
        done = min(max(step - start, 0) / (config.decay_steps or max(last_step - start, 1)), 1)
        left = (
            (1 + math.cos(math.pi * done)) / 2
            if config.decay == "cosine"
            else (1 - done) ** config.decay_power
        )
    return min((step + 1) / max(warmup_steps, 1), 1) * (config.decay_floor + (1 - config.decay_floor) * left)
