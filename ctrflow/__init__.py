"""ctrflow turns click logs into a served click-through-rate model.

The public names are those in `__all__` here, in `ctrflow.kernels` and in `ctrflow.cache`.
Everything else is private, and may change in any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ctrflow.cache_folders import redirect_library_caches
from ctrflow.errors import CtrflowError, InputError

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from ctrflow.bundle.model import Model
    from ctrflow.experiments.comparison_table import Comparison
    from ctrflow.experiments.experiment import Experiment
    from ctrflow.tasks.results import IdleResult, RunResult

__all__ = ["CtrflowError", "InputError", "compare", "fit", "load", "retrain", "run"]
__version__ = "0.2.0.dev0"

redirect_library_caches()


def fit(
    config: Mapping[str, Any] | str | PathLike[str], data: Any = None, *, progress: bool = True
) -> Experiment:
    """Trains a model as `run` does, but without Prefect, the registry or the gate, so nothing goes live.

    Finished stages are reused, so a second try with another model does not read or encode the data again.

    Args:
        config: A dict with the keys of a YAML config, or the path of such a file. It needs only `data.label`.
            If it gives no column a role, the roles are chosen as `ctrflow init` would choose them.
        data: The logs, in place of `data.path`: a pandas, Polars or Arrow frame, or a file, folder, glob or
            URL. In a dict, any other `path`, such as a side table's, may be a frame too.
        progress: Whether to print each stage and each validation, and to show progress bars.
    """
    from ctrflow.experiments.display import showing_progress
    from ctrflow.experiments.fitting import fit_model

    with showing_progress(progress):
        return fit_model(config, data)


def compare(config: Mapping[str, Any] | str | PathLike[str] | None = None, **models: Any) -> Comparison:
    """Scores several models on the same test rows, and compares each with the first, as the gate would.

    Test rows that any of the models was trained or validated on are left out.

    Args:
        config: The config whose test rows are used. The default is the first result of `fit` among `models`.
        **models: The models, by the names to show. Each is a result of `fit` or `run`, anything that `load`
            takes or returns, or an array of probabilities with one for each of the `test_rows()`.
    """
    from ctrflow.experiments.compare import compare_models

    return compare_models(config, models)


def run(config: str | PathLike[str]) -> RunResult:
    """Trains from scratch on a config file's data, and promotes the new version if the gate agrees."""
    from ctrflow.flows.launch import launch

    return launch("train", config)


def retrain(config: str | PathLike[str]) -> RunResult | IdleResult:
    """Continues the champion on the rows that it has not learnt. With no new file, nothing is done."""
    from ctrflow.flows.launch import launch

    return launch("retrain", config)


def load(
    model: str | PathLike[str],
    device: Literal["cpu", "cuda"] = "cpu",
    *,
    cache: Literal["auto", "measure", "on", "off"] = "auto",
    gpu_percent: float | None = None,
) -> Model:
    """Opens a model, ready to `predict`.

    Args:
        model: A registered name (for its champion), `name@alias`, `name/version` or a bundle folder.
        device: Where the model scores.
        cache: Whether partial sums are read. `measure` times both ways on this machine.
        gpu_percent: If this is given, the tables stay in host memory, and the GPU holds this much of them.
    """
    from ctrflow.bundle.model import Model
    from ctrflow.bundle.scoring import Bundle
    from ctrflow.registry.reference import locate

    return Model(Bundle(locate(model).folder, device, cache=cache, gpu_percent=gpu_percent))
