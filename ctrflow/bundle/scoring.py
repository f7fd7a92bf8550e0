"""A bundle that is open for scoring: the interface that evaluation, export and the server use."""

import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

import numpy as np
import pyarrow as pa

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.backend import CpuBackend
from ctrflow.bundle.format.manifest import Manifest, verify
from ctrflow.bundle.ranking import Catalogues
from ctrflow.config.schema import CacheMode
from ctrflow.data.readers.frames import is_arrow, read_rows
from ctrflow.data.side_tables import Join, SideTable
from ctrflow.data.values.cells import Cells
from ctrflow.errors import CtrflowError, InputError, quote
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.threads import cores, in_threads

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda"]

GPU_TOLERANCE = 1e-4  # a GPU's scores may always differ from the CPU's by this much


class Backend(Protocol):
    """Runs a bundle's model on encoded rows, on one kind of device."""

    device: str  # cpu or cuda
    cached_bags: list[int]  # the bag features that read partial sums, as indices of `RequestBatch.bags`

    def score(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        """Returns [rows, tasks] float32 probabilities.

        If `saved` [bag features] is given, the number of table reads that the cache saves is added to it.
        """


class Bundle:
    """A model with its encoder, side tables and live features, ready to score. Threads may share it.

    Rows pass through three forms: raw rows, as a caller has them; a checked table, with a column for each
    `Column.key`; and encoded `Inputs`. Scores are always [rows, tasks] float32 probabilities. Users get the
    smaller `ctrflow.bundle.model.Model`.
    """

    def __init__(
        self,
        folder: Path,
        device: Device = "cpu",
        *,
        cache: CacheMode = "auto",
        gpu_percent: float | None = None,
        threads: int | None = None,
        is_verified: bool = False,
        is_for_batches: bool = False,
    ) -> None:
        """The options are those of `ctrflow.load`. With `is_verified`, the checksums are not read again.

        With `is_for_batches`, a GPU opens sooner, since it is not prepared for small requests.
        """
        if device not in ("cpu", "cuda"):
            raise InputError(f"The device is cpu or cuda, not {quote(device)}.")
        if cache not in get_args(CacheMode):
            raise InputError(f"The cache is auto, measure, on or off, not {quote(cache)}.")
        if gpu_percent is not None and (device != "cuda" or not 0 <= gpu_percent <= 100):
            raise InputError("gpu_percent is from 0 to 100, and needs the device cuda.")
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder) if is_verified else verify(folder)
        self.signature = signature = manifest.signature
        self.features = features = FittedFeatures.read(folder / STATE)
        has_bags = any(feature.is_plain_bag for feature in features.sparse)
        if cache in ("on", "measure") and has_bags and not manifest.clustered_coders:
            log.warning(
                "Warning: this bundle has no cache: its config switched it off, or no sum would have helped."
            )
        is_on_cpu = device == "cpu" or manifest.model.is_custom
        cpu = CpuBackend(folder, manifest, features, threads or cores(), cache if is_on_cpu else "off")
        self.backend: Backend = cpu
        self.encoder = Encoder(folder / STATE, cpu.caches)
        self._joins = [Join(table, folder) for table in _joinable(manifest)]
        self.live = LiveFeatures.of(folder)
        self.requests = RequestReader(
            features.columns, signature.inputs, self._joins, signature.time, self.live, features.constants
        )
        self.catalogues = Catalogues(signature, self._joins)
        if device == "cuda":
            from ctrflow.bundle.gpu.backend import open_on_gpu

            self.backend = open_on_gpu(folder, manifest, features, cpu, cache, gpu_percent, is_for_batches)

    def score_rows(self, rows: Any) -> np.ndarray:
        """Returns the scores of raw rows, in any form that `Model.predict` takes."""
        return self.score(self.encode_rows(rows))

    def score_table(self, table: pa.Table) -> np.ndarray:
        """Returns the scores of a checked table.

        If the table holds a side table's column, the table's values win over the bundle's, unless they are
        null.
        """
        return self.score(self.encode_table(table))

    def score_tables(self, tables: Iterable[pa.Table]) -> Iterator[np.ndarray]:
        """Yields `score_table` of each table, while threads encode the next ones."""
        return map(self.score, in_threads(self.encode_table, tables, most=8))

    def score(self, inputs: Inputs) -> np.ndarray:
        """Returns the scores of encoded rows."""
        return self.score_batch(RequestBatch.of([inputs]))

    def score_batch(self, batch: RequestBatch, saved: np.ndarray | None = None) -> np.ndarray:
        """Returns the scores of several encoded requests at once. `saved` is as in `Backend.score`."""
        scores = self.backend.score(batch, saved)
        if not np.isfinite(scores).all():
            raise CtrflowError("The model overflowed, and gave a score that is not a number.")
        return scores

    def encode_rows(self, rows: Any) -> Inputs:
        """Checks raw rows, completes them, and encodes them."""
        if is_arrow(rows):
            return self.encode_table(self.check_rows(rows))
        return self.encoder.encode_request(self.requests.read(self.requests.select(rows)))

    def check_rows(self, rows: Any) -> pa.Table:
        """Returns raw rows as a checked table. A column of one value is repeated for every row."""
        if not is_arrow(rows):
            cells, count = self.requests.select(rows)
            rows = {name: own if len(own) == count else _repeated(own, count) for name, own in cells.items()}
        return read_rows(rows, self.signature.inputs, self.signature.optional_inputs)

    def encode_table(self, table: pa.Table) -> Inputs:
        """Completes a checked table, and encodes it."""
        return self.encoder.encode(self.completed(table))

    def as_requests(self, table: pa.Table) -> pa.Table:
        """Returns only the columns that a request holds, so that the side tables supply the rest.

        The rows' times are kept if the model needs them, and so are live features that a replay has given.
        """
        kept = [*self.signature.inputs, *filter(None, [self.signature.time])]
        if self.signature.time:
            table = self._with_times(table)
        if self.live and self.live.are_in(table):
            kept += self.live.definitions.outputs
        return table.select([column.key for column in kept])

    def completed(self, table: pa.Table) -> pa.Table:
        """Returns the checked table with the bundle's side tables' columns, live features and constants."""
        table = self.with_side_columns(table)
        return self.features.as_served(self.live.complete(table) if self.live else table)

    def with_side_columns(self, table: pa.Table) -> pa.Table:
        """Returns the checked table with the columns of the bundle's side tables, as of each row's time."""
        if self.signature.time:
            table = self._with_times(table)
        for join in self._joins:
            table = join.complete(table)
        return table

    def _with_times(self, table: pa.Table) -> pa.Table:
        """Returns the table with its times both as a request's and as the log's. A missing time is now."""
        keys = [column.key for column in (self.signature.time, self.manifest.data.time) if column]
        present = [key for key in keys if key in table.column_names]
        now = self.live.now() if self.live else time.time()
        times = (table[present[0]] if present else pa.nulls(len(table), pa.float64())).fill_null(now)
        return table.drop_columns(present).append_column(keys[0], times).append_column(keys[1], times)


def _repeated(cell: Any, count: int) -> Cells:
    return cell.take(np.zeros(count, np.int32)) if isinstance(cell, pa.Array) else list(cell) * count


def _joinable(manifest: Manifest) -> Iterator[SideTable]:
    """Yields the carried side tables whose key is in a request, or in an earlier one of these tables.

    A table that gives only `serve_as` columns is left out, since requests do not hold its key.
    """
    known = set(manifest.signature.inputs)
    for table in manifest.data.carried_tables:
        if table.key in known:
            known.update(table.columns)
            yield table
