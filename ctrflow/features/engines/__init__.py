"""The libraries that fit and apply features, a partition at a time. Both give one result."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from ctrflow.config.features import EngineName, FeaturesConfig
from ctrflow.errors import InputError
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines.executors import Executor
from ctrflow.features.operators.scaling import Moments
from ctrflow.features.state import FittedFeatures

# By import path, since each is slow to import and one is optional.
ENGINES = {"nvtabular": "ctrflow.features.engines.nvtabular", "polars": "ctrflow.features.engines.polars"}


class Summary(NamedTuple):
    moments: list[Moments]  # of each dense feature
    vocabularies: Iterator[tuple[int, pa.Table]]  # a coder, and its `value` and `count` in their final order


class Engine(Protocol):
    """A module."""

    def summarise(
        self, features: FittedFeatures, partitions: Sequence[Path], workers: Executor, scratch: Path
    ) -> Summary: ...

    def load_encoder(self, folder: Path) -> Encoder: ...


def load_engine(name: EngineName) -> Engine:
    engine: Engine = pkgutil.resolve_name(ENGINES[name])
    return engine


def require_engine(config: FeaturesConfig) -> None:
    """Raise an InputError if the engine or the cluster that the config asks for is not installed."""
    if config.engine == "nvtabular" and find_spec("nvtabular") is None:
        where = "" if sys.version_info < (3, 12) else " under Python 3.11, the last that it runs on"
        raise InputError(
            "features.engine is nvtabular, which is not installed. "
            f"Set it to polars, or install ctrflow with its [nvtabular] extra{where}."
        )
    if config.cluster and find_spec("distributed") is None:
        raise InputError("features.cluster needs Dask. Install ctrflow with its [dask] extra.")
