"""Scoring raw rows with a bundle."""

import logging
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

import numpy as np
import pyarrow as pa

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.backend import CpuBackend
from ctrflow.bundle.format.manifest import Manifest, verify
from ctrflow.config.schema import CacheMode
from ctrflow.data.readers.frames import is_arrow, read_rows
from ctrflow.data.side_tables import Join, own_columns
from ctrflow.errors import CtrflowError, InputError, quote
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.threads import cores

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda"]


class Backend(Protocol):
    device: str
    cached_bags: list[int]  # by their number among the bag features

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        """Adds to `saved` the reads that the cache saves, for each bag feature."""


class Bundle:
    """A model, ready to score. Threads may share it. Only `predict` is public."""

    def __init__(
        self,
        folder: Path,
        device: Device = "cpu",
        *,
        cache: CacheMode = "auto",
        gpu_percent: float | None = None,
        threads: int | None = None,
        is_verified: bool = False,
    ) -> None:
        if device not in ("cpu", "cuda"):
            raise InputError(f"The device is cpu or cuda, not {quote(device)}.")
        if cache not in get_args(CacheMode):
            raise InputError(f"The cache is auto, measure, on or off, not {quote(cache)}.")
        if gpu_percent is not None and (device != "cuda" or not 0 <= gpu_percent <= 100):
            raise InputError("gpu_percent is from 0 to 100, and needs the device cuda.")
        self._manifest = manifest = Manifest.read(folder) if is_verified else verify(folder)
        self._features = features = FittedFeatures.read(folder / STATE)
        if cache in ("on", "measure") and features.bag_features and not manifest.clustered_coders:
            log.warning(
                "Warning: this bundle has no cache: its config switched it off, or no sum would have helped."
            )
        is_on_cpu = device == "cpu" or manifest.model.is_custom
        cpu = CpuBackend(folder, manifest, features, threads or cores(), cache if is_on_cpu else "off")
        self._backend: Backend = cpu
        self._encoder = Encoder(folder / STATE, cpu.caches)
        carried = [table for table in self._manifest.data.side_tables if table.bundle]
        self._joins = [Join(table, folder) for table in carried]
        self._columns = own_columns(self._features.columns, carried)  # what a request must hold
        self._optional = [column for table in carried for column in table.columns]
        self._requests = RequestReader(self._features.columns, self._columns, self._joins)
        if device == "cuda":
            from ctrflow.bundle.gpu.backend import open_on_gpu

            self._backend = open_on_gpu(folder, manifest, features, cpu, cache, gpu_percent)

    def predict(self, rows: Any) -> np.ndarray:
        """Click probabilities as float32, one for each row, in order.

        `rows` is a list of records, a dict of columns, or a pandas, Polars or Arrow frame, of raw values.
        In a dict, a column of one value is shared by all rows, as a user is by the candidates of a ranking.
        """
        return self._score(self._encode(rows))

    def _encode(self, rows: Any) -> Inputs:
        if is_arrow(rows):
            return self._encode_table(read_rows(rows, self._columns, self._optional))
        return self._encoder.encode_request(self._requests.read(self._requests.select(rows)))

    def _score_table(self, table: pa.Table) -> np.ndarray:
        return self._score(self._encode_table(table))

    def _as_requests(self, table: pa.Table) -> pa.Table:
        """Only what a request must hold, so that the rest comes from this bundle's own side tables."""
        return table.select([column.key for column in self._columns])

    def _with_side_columns(self, table: pa.Table) -> pa.Table:
        for join in self._joins:
            table = join.complete(table)
        return table

    def _encode_table(self, table: pa.Table) -> Inputs:
        return self._encoder.encode(self._with_side_columns(table))

    def _score(self, inputs: Inputs) -> np.ndarray:
        return self._score_batch(RequestBatch.of([inputs]))

    def _score_batch(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        scores = self._backend.score(batch, saved)
        if not np.isfinite(scores).all():
            raise CtrflowError("The model overflowed, and gave a score that is not a number.")
        return scores
