"""The optimisers' state on disk, and starting a training from an earlier model's weights and state."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ctrflow.bundle.manifest import DENSE_WEIGHTS, table_file
from ctrflow.config.train import TrainConfig
from ctrflow.features.census import CENSUS
from ctrflow.features.growth import origins
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.report import OPTIMIZER, WarmStart
from ctrflow.training.step import Step

log = logging.getLogger(__name__)

_PIECE_ROWS = 1 << 18  # that the host holds at once


def warm_start(start: WarmStart, step: Step, shards: Path, config: TrainConfig, batch_size: int) -> None:
    """A new id starts from the vector that it had as an unknown one, and with no optimiser state."""
    network, features = step.network, FittedFeatures.read(shards / STATE)
    network.architecture.load_state_dict(load_file(start.bundle / DENSE_WEIGHTS))
    coders = [features.sparse[table.features[0]].coder for table in network.layout]
    for number, weight in enumerate(network.tables()):
        _copy_rows(
            start.tables / table_file(number),
            weight,
            origins(shards / CENSUS, features, coders[number])[0],
        )
    state = list(_optimizer_state(step, config))
    for name, table, tensor in state:
        if not (path := start.optimizer / name).exists():  # the config names another optimiser now
            continue
        if table is None:
            tensor.copy_(torch.from_numpy(np.load(path)))
            continue
        before, is_new = origins(shards / CENSUS, features, coders[table])
        _copy_rows(path, tensor, before)
        tensor[torch.from_numpy(is_new).to(tensor.device)] = 0
        if config.embedding_optimizer.endswith("adagrad"):  # a row's gradient is a share of the batch's
            tensor.mul_((start.report.batch_size / batch_size) ** 2)
    if not all((start.optimizer / name).exists() for name, _, _ in state):
        log.info("%-9s an optimiser has changed, so its state starts anew", "")
    step.state_changed()


def write_optimizer(step: Step, config: TrainConfig, folder: Path) -> None:
    (folder / OPTIMIZER).mkdir()
    for name, _, tensor in _optimizer_state(step, config):
        np.save(folder / OPTIMIZER / name, tensor.cpu().numpy())


def _optimizer_state(step: Step, config: TrainConfig) -> Iterator[tuple[str, int | None, Tensor]]:
    """Views, each with its file's name and, if it has a row for each id, its table."""
    state = step.state()
    for name in ("steps", "moments", "squares"):
        if name in state:
            yield f"{config.optimizer}-{name}.npy", None, state[name]
    for name, table, tensor in step.network.embedding._optimizer_state() if step.network.embedding else ():
        yield (
            f"{config.embedding_optimizer}-tables-{name}{'' if table is None else f'-{table}'}.npy",
            table,
            tensor,
        )


def _copy_rows(path: Path, target: Tensor, rows: np.ndarray) -> None:
    source = np.load(path, mmap_mode="r")
    for start in range(0, len(rows), _PIECE_ROWS):
        piece = slice(start, start + _PIECE_ROWS)
        target[piece].copy_(torch.from_numpy(np.asarray(source[rows[piece]])))
