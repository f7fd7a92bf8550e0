"""ctrflow turns click logs into a served click-through-rate model.

The public names are those in `__all__` here, in `ctrflow.kernels` and in `ctrflow.cache`.
Everything else is private, and may change in any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ctrflow.cache_folders import redirect_library_caches
from ctrflow.errors import CtrflowError, InputError

if TYPE_CHECKING:
    from os import PathLike

    from ctrflow.bundle.model import Model
    from ctrflow.tasks.results import IdleResult, RunResult

__all__ = ["CtrflowError", "InputError", "load", "retrain", "run"]
__version__ = "0.1.0"

redirect_library_caches()


def run(config: str | PathLike[str]) -> RunResult:
    """Train from scratch on a config file's data, and promote the model if the gate agrees."""
    from ctrflow.flows.launch import launch

    return launch("train", config)


def retrain(config: str | PathLike[str]) -> RunResult | IdleResult:
    """Continue the champion on the rows that it has not learnt. With no new file, nothing is done."""
    from ctrflow.flows.launch import launch

    return launch("retrain", config)


def load(
    model: str | PathLike[str],
    device: Literal["cpu", "cuda"] = "cpu",
    *,
    cache: Literal["auto", "measure", "on", "off"] = "auto",
    gpu_percent: float | None = None,
) -> Model:
    """Open a registered name, `name@alias`, `name/version` or a bundle folder, ready to `predict`.

    `cache` decides whether partial sums are read; `measure` times both ways on this machine. With a
    `gpu_percent`, the tables stay in host memory, and the GPU holds that much of their size.
    """
    from ctrflow.bundle.model import Model
    from ctrflow.bundle.scoring import Bundle
    from ctrflow.registry.reference import locate

    return Model(Bundle(locate(model).folder, device, cache=cache, gpu_percent=gpu_percent))
