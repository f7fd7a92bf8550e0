"""Whether a model's tables fit, judged before any is allocated."""

import math
import resource
import sys
from collections.abc import Sequence

import torch

from ctrflow.config.train import TrainConfig
from ctrflow.errors import InputError, quote
from ctrflow.kernels import Table
from ctrflow.kernels.optimizers import RULES
from ctrflow.mapping import host_bytes

SPARE_SHARE = 0.25  # of a GPU's free memory, which the copy of the best weights leaves for the steps


def place_tables(
    tables: Sequence[Table], names: Sequence[str], config: TrainConfig, decays: bool, device: torch.device
) -> torch.device:
    """Where the copy of the best weights goes. Raises if the tables cannot fit."""
    rule, rows = RULES[config.embedding_optimizer], sum(table.rows for table in tables)
    weights = 4 * sum(table.rows * table.dim for table in tables)
    by_element, by_row = rule.moments + (rule.squares == "element"), decays + (rule.squares == "row")
    state, host = by_element * weights + by_row * 4 * rows, host_bytes()
    free, held = _free_bytes(device), 2 * weights + state  # with the best weights
    if weights + state > free:
        shortage = f"the {torch.cuda.get_device_name(device)} has {_size(free)} free"
    elif held > host:  # a GPU's checkpoints pass through the host too
        shortage = f"the host must hold {_size(held)} with a copy of the best weights, and has {_size(host)}"
    else:
        return device if held < (1 - SPARE_SHARE) * free else torch.device("cpu")
    largest: dict[str, Table] = {}
    for table, name in sorted(zip(tables, names, strict=True), key=lambda pair: -pair[0].rows * pair[0].dim):
        largest.setdefault(name, table)  # a column's vectors, and not its linear term too
    listed = ", ".join(
        f"{quote(name)} ({t.rows:,} rows of {t.dim}: {_size(4 * t.rows * t.dim)})"
        for name, t in list(largest.items())[:3]
    )
    leaner = "; use train.embedding_optimizer: rowwise_adagrad" if by_element else ""
    raise InputError(
        f"The tables do not fit. They take {_size(weights)}, and {_size(state)} for "
        f"{config.embedding_optimizer}, but {shortage}. The largest are {listed}. Lower model.embedding_dim; "
        f"give those columns a smaller max_size or hash, or a higher min_count{leaner}; "
        "or use a larger machine."
    )


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"
