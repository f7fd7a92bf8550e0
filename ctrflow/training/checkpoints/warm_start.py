"""The optimisers' state on disk, and starting a training from an earlier model's weights and state."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ctrflow.bundle.format.manifest import DENSE_WEIGHTS, table_file
from ctrflow.config.train import TrainConfig
from ctrflow.features.fitting.growth import origins
from ctrflow.features.fitting.vocabulary_stats import VOCABULARY_STATS
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.kernels.embedding.arguments import STEPS
from ctrflow.kernels.optim.rules import RULES
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loop.step import Step
from ctrflow.training.report import OPTIMIZER, WarmStart
from ctrflow.training.tables.slices import RowRange, write_whole

log = logging.getLogger(__name__)


def warm_start(start: WarmStart, step: Step, shards: Path, config: TrainConfig, batch_size: int) -> None:
    """Load an earlier model's weights and optimiser state into the network and the optimisers of `step`.

    `shards` is the features stage's folder, which records each id's number in the earlier vocabulary. An id
    that is new starts from the embedding that it had as an unknown value, and with no optimiser state.
    """
    network = step.network
    features = FittedFeatures.read(shards / STATE)
    network.architecture.load_state_dict(load_file(start.bundle / DENSE_WEIGHTS))
    common = _common_state(step, config)
    paths = [start.optimizer / name for name in common]
    for path, tensor in zip(paths, common.values(), strict=True):
        if path.exists():  # the file is missing if the config now names another optimiser
            tensor.copy_(torch.from_numpy(np.load(path)))
    for table, kinds in network.embedding.state().items() if network.embedding else ():
        coder = features.sparse[network.layout[table].features[0]].coder
        before, is_new = origins(shards / VOCABULARY_STATS, features, coder)
        _copy_rows(start.tables / table_file(table), kinds["weight"], before)
        for name, part in _row_state(table, kinds, config).items():
            path = start.optimizer / name
            paths.append(path)
            if path.exists():
                _copy_rows(path, part, before)
                is_new_here = is_new[part.rows.start :: part.rows.step].copy()
                part.values[torch.from_numpy(is_new_here).to(part.values.device)] = 0
                # The loss is a batch's mean, so a row's gradients scale with 1 / batch size.
                if RULES[config.embedding_optimizer].sums_squares:
                    part.values.mul_((start.report.batch_size / batch_size) ** 2)
    if not all(path.exists() for path in paths):
        log.info("%-9s an optimiser has changed, so its state starts anew", "")
    step.state_changed()


def write_optimizer(step: Step, config: TrainConfig, folder: Path, group: ProcessGroup) -> None:
    """Write both optimisers' state to the subfolder OPTIMIZER, for a warm start.

    Every process must call this.
    """
    (folder / OPTIMIZER).mkdir(exist_ok=True)
    for name, tensor in _common_state(step, config).items() if group.leads else ():
        np.save(folder / OPTIMIZER / name, tensor.cpu().numpy())
    for table, kinds in step.network.embedding.state().items() if step.network.embedding else ():
        for name, part in _row_state(table, kinds, config).items():
            write_whole(folder / OPTIMIZER / name, part, group)


def _common_state(step: Step, config: TrainConfig) -> dict[str, Tensor]:
    """Views of the optimiser state that does not belong to table rows, by file name."""
    state, tables = step.state(), step.network.embedding
    named = {f"{config.optimizer}-{n}.npy": state[n] for n in ("steps", "moments", "squares") if n in state}
    if tables and (settings := tables.settings()) is not None:
        named[f"{config.embedding_optimizer}-tables-steps.npy"] = settings[STEPS]
    return named


def _row_state(table: int, kinds: Mapping[str, RowRange], config: TrainConfig) -> dict[str, RowRange]:
    """Views of the optimiser state of one table's rows, by file name."""
    wanted = (kind for kind in ("moments", "squares") if kind in kinds)
    return {f"{config.embedding_optimizer}-tables-{kind}-{table}.npy": kinds[kind] for kind in wanted}


def _copy_rows(path: Path, target: RowRange, before: np.ndarray) -> None:
    """Fill `target` from a .npy file, in which `before[row]` is the earlier number of each row."""
    source = np.load(path, mmap_mode="r")
    for values, rows, _ in target.pieces():
        values.copy_(torch.from_numpy(np.asarray(source[before[rows.start : rows.stop : rows.step]])))
