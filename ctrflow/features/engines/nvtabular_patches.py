"""NVTabular 23.8, with cures for the faults of its CPU path. Import NVTabular only through this module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from importlib import import_module
from typing import Any

import dask.utils
import numpy as np

from ctrflow.errors import InputError
from ctrflow.features.operators.scaling import Moments

__all__ = ["make_df", "nvt"]

_get_named_args = dask.utils.get_named_args


def _named_args(function: Any) -> list[str]:
    """On later Python 3.11 releases, such as 3.11.17, this raises TypeError where Dask expects ValueError."""
    try:
        return list(_get_named_args(function))
    except TypeError as error:
        raise ValueError(str(error)) from error


dask.utils.get_named_args = _named_args
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about TensorFlow, Triton Server and a GPU, none of which is needed
    import nvtabular as nvt
    from distributed import WorkerPlugin
    from merlin.core.dispatch import make_df
    from merlin.dag import executors

# Merlin passes over a client that was made from an address, and takes any that the calling program has open.
_client: ContextVar[Any] = ContextVar("client")
_merlins_client = executors.global_dask_client
executors.global_dask_client = lambda: _merlins_client() if _client.get("unset") == "unset" else _client.get()


class _Preload(WorkerPlugin):
    """Loading this plugin imports the cures on a worker that joins later."""

    name = "ctrflow-nvtabular-cures"


def _preload(client: Any) -> None:
    """The scheduler needs the cures too: it opens every graph, though it passes plugins on unopened."""
    try:
        client.run_on_scheduler(import_module, __name__)
        client.run(import_module, __name__)
    except ImportError as error:
        raise InputError(
            f"The Dask cluster at {client.scheduler.address} cannot import NVTabular: {error}. "
            "Install ctrflow[nvtabular] for its scheduler and workers, or set features.engine to polars."
        ) from error
    client.register_plugin(_Preload())


@contextmanager
def running_on(client: Any) -> Iterator[None]:
    """Workflows in here run on this Dask client, or with None in this thread."""
    if client is not None:
        _preload(client)
    token = _client.set(client)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecations in pandas, which a user can do nothing about
            yield
    finally:
        _client.reset(token)
        if client is not None and client.status == "running":
            client.unregister_worker_plugin(_Preload.name)


class Normalize(nvt.ops.Normalize):
    """Stock, it takes the variance from a sum of squares, which is only rounding error for a constant or
    narrow column, and it gives a null column a mean of NaN. This one only fits.
    """

    moments: dict[str, Moments]

    def fit(self, selector: Any, frames: Any) -> Any:
        return dask.delayed(list)(
            [dask.delayed(_moments)(frame) for frame in frames[selector.names].to_delayed()]
        )

    def fit_finalize(self, partitions: list[dict[str, Moments]]) -> None:
        self.moments = {
            name: reduce(Moments.merge, (p[name] for p in partitions), Moments()) for name in partitions[0]
        }

    def transform(self, selector: Any, frame: Any) -> Any:
        return frame


def _moments(frame: Any) -> dict[str, Moments]:
    return {name: Moments.of(frame[name].to_numpy()) for name in frame.columns}


class Categorify(nvt.ops.Categorify):
    """Only counts. Stock, it refuses a threshold together with a cap, and breaks ties by an unstable sort,
    so the engine ranks its counts. `LookUpIds` takes the place of its transform.
    """

    def transform(self, selector: Any, frame: Any) -> Any:
        return make_df({name: np.zeros(len(frame), np.int64) for name in selector.names})

    def get_embedding_sizes(self, columns: list[str]) -> dict[str, tuple[int, int]]:
        """Stock, this opens each vocabulary, and fails on a column with no value, which has none."""
        return dict.fromkeys(columns, (1, 1))


class LookUpIds(nvt.ops.Operator):
    """Each value's row in its vocabulary, or -1.

    Categorify's own transform hashes the whole vocabulary again for each partition. It misplaces nulls
    unless a frame's index is 0..n-1, crashes on a column with no known value, and lets the index change a
    value's unknown bucket.
    """

    def __init__(self, vocabularies: dict[str, Any]) -> None:
        super().__init__()
        self._vocabularies = vocabularies  # pandas indexes

    def transform(self, selector: Any, frame: Any) -> Any:
        return make_df({name: self._vocabularies[name].get_indexer(frame[name]) for name in selector.names})
