"""A sample of the requests and their scores, as Parquet files that appear whole."""

import logging
import secrets
import threading
import time
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.bundle.format.signature import Signature
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.values.raw_rows import plain_rows
from ctrflow.evaluation.drift.request_log_format import with_format
from ctrflow.features.encoder.requests import Request, as_list
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.protocol.sampling import is_sampled
from ctrflow.serving.runtime.commands import ModelVersion
from ctrflow.serving.runtime.loaded_models import EncodedRequest, ServedModel
from ctrflow.serving.settings import ServerSettings

log = logging.getLogger(__name__)

FILE_SECONDS = 60.0  # between two files of one version
# Sizes are estimates of the memory that waiting rows take.
FILE_BYTES = 32 << 20  # at this size the rows are written before their time
MAX_BYTES = 512 << 20  # beyond this size new rows are dropped
VALUE_BYTES, NUMBER_BYTES = 64, 32  # of a cell, and of each number in a vector


class _Entry(NamedTuple):
    id: str
    time: float
    role: str
    request: Request
    scores: np.ndarray


class _Group(NamedTuple):
    """The waiting requests of one version, which become one file."""

    signature: Signature
    entries: list[_Entry]


class RequestLog:
    """One worker's writer of the request log. It does nothing unless `settings.request_log` names a folder.

    A request only appends to a list. A thread then checks the values again, in bulk, and writes them.
    """

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._folder, self._percent, self._metrics = settings.request_log, settings.log_percent, metrics
        self._groups: dict[ModelVersion, _Group] = {}
        self._waiting_bytes, self._lock, self._is_closing = 0, threading.Lock(), False
        self._is_due, self._thread = (
            threading.Event(),
            threading.Thread(target=self._keep_writing, daemon=True),
        )
        if self._folder:
            self._thread.start()

    def add(
        self, request_id: str, role: str, model: ServedModel, encoded: EncodedRequest, scores: np.ndarray
    ) -> None:
        """Queue a request and its scores [rows, tasks], if it is sampled. `role` becomes `ctrflow_role`."""
        request = encoded.request
        if not (self._folder and request.rows and is_sampled(self._percent, request_id, "log")):
            return
        size = _estimated_bytes(request) + encoded.values.items.nbytes + encoded.values.text.nbytes // 3
        size += sum(
            request.rows * vectors.type.list_size * NUMBER_BYTES for vectors in encoded.values.vectors
        )
        with self._lock:
            if self._waiting_bytes + size > MAX_BYTES:
                return self._metrics.add("unlogged_rows", request.rows)
            if model.source not in self._groups:
                self._groups[model.source] = _Group(model.bundle.signature, [])
            self._groups[model.source].entries.append(_Entry(request_id, time.time(), role, request, scores))
            self._waiting_bytes += size
            if self._waiting_bytes > FILE_BYTES:
                self._is_due.set()

    def close(self) -> None:
        """Write the rows that are waiting, and stop the thread."""
        if self._folder:
            self._is_closing = True
            self._is_due.set()
            self._thread.join()

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            self._is_due.wait(FILE_SECONDS)
            with self._lock:
                self._is_due.clear()
                groups, self._groups, self._waiting_bytes, is_last = self._groups, {}, 0, self._is_closing
            while groups:
                self._write(*groups.popitem())

    def _write(self, source: ModelVersion, group: _Group) -> None:
        assert self._folder
        rows = sum(entry.request.rows for entry in group.entries)
        began = datetime.fromtimestamp(group.entries[0].time, UTC)
        path = self._folder / f"{began:%Y-%m-%d}" / f"{began:%H%M%S}-{secrets.token_hex(6)}.parquet"
        draft = path.with_name(f".{path.stem}.draft")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                pq.write_table(_table(source.version, group), draft)
                draft.rename(path)
            finally:
                draft.unlink(missing_ok=True)
            self._metrics.add("logged_rows", rows)
        except Exception as error:  # a full disk must not stop the scoring
            self._metrics.add("unlogged_rows", rows)
            log.warning("Warning: %s rows did not reach the request log %s: %s", rows, self._folder, error)


def _estimated_bytes(request: Request) -> int:
    """Count a shared value once for each row, as it is written: a small request can make a large file."""
    size = request.rows * len(request.cells) * VALUE_BYTES
    if request.rows > 1:
        size += request.rows * sum(len(str(as_list(c))) for c in request.cells.values() if len(c) == 1)
    return size


def _table(version: str, group: _Group) -> pa.Table:
    ids, times, roles, requests, scores = zip(*group.entries, strict=True)
    counts = np.array([request.rows for request in requests])
    entry = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(entry)) - (counts.cumsum() - counts)[entry]
    table = {
        "ctrflow_request_id": pa.array(ids, pa.string()).take(entry),
        "ctrflow_row": pa.array(row.astype(np.int32)),
        "ctrflow_time": pa.array((np.array(times) * 1e6).astype(np.int64)[entry], pa.timestamp("us", "UTC")),
        "ctrflow_version": pa.repeat(version, len(entry)),
        "ctrflow_role": pa.array(roles, pa.string()).take(entry),
    }
    table |= {f"ctrflow_{name}": own for name, own in group.signature.by_name(np.concatenate(scores)).items()}
    read = [*group.signature.inputs, *group.signature.optional_inputs]
    for name in dict.fromkeys(column.name for column in read):
        columns = [column for column in read if column.name == name]
        pieces = [_values(request.cells.get(name, [None])) for request in requests]
        lengths = np.fromiter(map(len, pieces), np.int64)
        values = plain_rows(read_rows({name: list(chain.from_iterable(pieces))}, columns), columns)[name]
        table[name] = values.take((lengths.cumsum() - lengths)[entry] + np.minimum(row, lengths[entry] - 1))
    return with_format(pa.table(table))


def _values(cells: Any) -> Any:
    """Return cells as a sequence. Narrow floats keep their type, which says how many digits count."""
    return cells.to_numpy(zero_copy_only=False) if isinstance(cells, pa.Array) else as_list(cells)
