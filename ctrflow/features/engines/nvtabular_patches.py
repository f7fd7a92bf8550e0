"""NVTabular 23.8, with patches for the faults of its CPU path. Import NVTabular only through this module."""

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
    """Dask's `get_named_args`, made to raise the ValueError that Dask expects.

    On later releases of Python 3.11, such as 3.11.17, the original raises TypeError instead.
    """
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

# Merlin ignores a Dask client that was made from an address, and takes any client that the calling program
# has open. Inside `running_on`, this patch makes Merlin use exactly the client that was given.
_client: ContextVar[Any] = ContextVar("client")
_merlins_client = executors.global_dask_client
executors.global_dask_client = lambda: _merlins_client() if _client.get("unset") == "unset" else _client.get()


class _Preload(WorkerPlugin):
    """A Dask plugin that does nothing itself. A worker that joins later imports this module to load it."""

    name = "ctrflow-nvtabular-patches"


def _preload(client: Any) -> None:
    """Imports the patches on the whole cluster.

    The scheduler needs the patches too, since it deserialises every graph. It never loads a worker plugin, so
    it is told to import this module.
    """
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
    """Makes the workflows inside the block run on this Dask client, or with None in the calling thread."""
    if client is not None:
        _preload(client)
    token = _client.set(client)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about deprecations in pandas, which a user cannot fix
            yield
    finally:
        _client.reset(token)
        if client is not None and client.status == "running":
            client.unregister_worker_plugin(_Preload.name)


class Normalize(nvt.ops.Normalize):
    """An operator that only fits: it leaves each column's `Moments` in `moments`, and changes no value.

    NVTabular's own Normalize takes the variance from a sum of squares, which leaves only rounding error for a
    constant or narrow column. It also gives a column of nulls a mean of NaN.
    """

    moments: dict[str, Moments]

    def fit(self, selector: Any, frames: Any) -> Any:
        """Returns the delayed moments of each partition."""
        return dask.delayed(list)(
            [dask.delayed(_moments)(frame) for frame in frames[selector.names].to_delayed()]
        )

    def fit_finalize(self, partitions: list[dict[str, Moments]]) -> None:
        """Merges the partitions' moments, in order."""
        self.moments = {
            name: reduce(Moments.merge, (p[name] for p in partitions), Moments()) for name in partitions[0]
        }

    def transform(self, selector: Any, frame: Any) -> Any:
        """Returns the frame as it is."""
        return frame


def _moments(frame: Any) -> dict[str, Moments]:
    return {name: Moments.of(frame[name].to_numpy()) for name in frame.columns}


class Categorify(nvt.ops.Categorify):
    """An operator that only counts values. The engine ranks the counts, and `LookUpIds` gives the ids.

    NVTabular's own Categorify refuses a threshold together with a cap, and breaks ties by an unstable sort.
    """

    def transform(self, selector: Any, frame: Any) -> Any:
        """Returns zeros in place of ids, which nothing reads."""
        return make_df({name: np.zeros(len(frame), np.int64) for name in selector.names})

    def get_embedding_sizes(self, columns: list[str]) -> dict[str, tuple[int, int]]:
        """Returns placeholders. The original opens each vocabulary's file, which a column of nulls lacks."""
        return dict.fromkeys(columns, (1, 1))


class LookUpIds(nvt.ops.Operator):
    """An operator that gives each value's row in its vocabulary, or -1 for a value that is not there.

    It replaces Categorify's transform, which hashes the whole vocabulary again for each partition. That
    transform also misplaces nulls unless a frame's index is 0..n-1, crashes on a column with no known value,
    and lets the index change a value's unknown bucket.
    """

    def __init__(self, vocabularies: dict[str, Any]) -> None:
        super().__init__()
        self._vocabularies = vocabularies  # a pandas Index for each column's name

    def transform(self, selector: Any, frame: Any) -> Any:
        return make_df({name: self._vocabularies[name].get_indexer(frame[name]) for name in selector.names})
