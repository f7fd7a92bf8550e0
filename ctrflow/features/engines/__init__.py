"""The engines, which fit and apply features one batch at a time. All engines give the same result."""

import importlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import pyarrow as pa

from ctrflow.config.features import FeaturesConfig
from ctrflow.errors import InputError
from ctrflow.features.batches import Batches
from ctrflow.features.devices.base import Device
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.operators.scaling import Moments
from ctrflow.features.state import FittedFeatures

# Engines are named by import path, since each is slow to import and NVTabular is optional.
ENGINES = {name: f"ctrflow.features.engines.{name}" for name in ("gpu", "nvtabular", "polars")}


class Summary(NamedTuple):
    """What an engine finds in the training rows."""

    moments: list[Moments]  # of each dense feature
    # For each vocabulary: its coder's index, and its kept values as `Vocabulary.chosen` gives them.
    vocabularies: Iterator[tuple[int, pa.Table]]


class Engine(Protocol):
    """The two functions that an engine's module provides."""

    def summarise(self, features: FittedFeatures, train: Batches, scratch: Path) -> Summary:
        """Returns the moments and the vocabularies of the training rows.

        `scratch` is a folder for temporary files, which the executor's workers can see too.
        """

    def load_encoder(self, folder: Path, device: Device) -> Encoder:
        """Returns the encoder that writes the shards, for the fitted state in `folder`."""


def load_engine(name: str) -> Engine:
    """Imports and returns an engine's module."""
    return cast(Engine, importlib.import_module(ENGINES[name]))


def require_engine(config: FeaturesConfig) -> None:
    """Raises InputError if the engine or the cluster that the config asks for is not installed."""
    if config.engine == "nvtabular" and find_spec("nvtabular") is None:
        where = "" if sys.version_info < (3, 12) else " under Python 3.11, the last that it runs on"
        raise InputError(
            "features.engine is nvtabular, which is not installed. "
            f"Set it to polars, or install ctrflow with its [nvtabular] extra{where}."
        )
    if config.cluster and find_spec("distributed") is None:
        raise InputError("features.cluster needs Dask. Install ctrflow with its [dask] extra.")
