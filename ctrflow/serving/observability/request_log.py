"""A sample of the requests and their scores, as Parquet files that appear whole."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrflow.bundle.format.signature import Signature
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.types.time import read_time
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, fold
from ctrflow.data.values.raw_rows import plain_rows
from ctrflow.evaluation.ab_test import draws
from ctrflow.evaluation.drift.request_log_format import with_format
from ctrflow.features.encoder.selecting import Request, as_list
from ctrflow.serving.observability.extra_columns import VALUE_BYTES, ExtraColumns, extra_arrays, extra_columns
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.protocol.sampling import is_sampled
from ctrflow.serving.runtime.commands import ModelVersion
from ctrflow.serving.runtime.loaded_models import EncodedRequest, ServedModel
from ctrflow.serving.settings import ServerSettings
from ctrflow.wording import counted

log = logging.getLogger(__name__)

FILE_SECONDS = 60.0  # between two files of one version
GROUP_SECONDS = 0.05  # how long a request may wait for its unread columns to be picked out and measured
# Sizes are estimates of the memory that waiting rows take.
FILE_BYTES = 32 << 20  # at this size the rows are written before their time
MAX_BYTES = 512 << 20  # beyond this size new rows are dropped
NUMBER_BYTES = 32  # of each number in a vector
LAST_TIME = 1e11  # in seconds. A later time is taken for unreadable


class _Entry(NamedTuple):
    id: str
    time: float
    role: str
    request: Request
    scores: np.ndarray
    draw: draws.Draw | None
    extras: ExtraColumns = ExtraColumns({}, 0)


class _Arrival(NamedTuple):
    """A request whose unread columns have not been looked at yet."""

    model: ServedModel
    entry: _Entry
    sent: Any  # its rows, as in `EncodedRequest.rows`
    size: int  # of the columns that the model reads


class _Group(NamedTuple):
    """The waiting requests of one version, which become one file."""

    signature: Signature
    time: Column | None  # the time column of the version's training data
    entries: list[_Entry]


class RequestLog:
    """One worker's writer of the request log. It does nothing unless `settings.request_log` names a folder.

    A request only appends to a queue. One thread picks out and measures the columns that the model did not
    read. Another checks the values again, in bulk, and writes them, so a slow disk holds up neither.
    """

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._folder, self._percent, self._metrics = settings.request_log, settings.log_percent, metrics
        self._groups: dict[ModelVersion, _Group] = {}
        self._arrivals: deque[_Arrival] = deque()
        self._arriving_bytes = self._waiting_bytes = 0  # of the arrivals, and of the groups
        self._lock, self._is_closing = threading.Lock(), False
        self._is_due, self._has_no_more = threading.Event(), threading.Event()
        self._grouper = threading.Thread(target=self._keep_grouping, daemon=True)
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        if self._folder:
            self._grouper.start()
            self._writer.start()

    def add(
        self,
        request_id: str,
        role: str,
        model: ServedModel,
        encoded: EncodedRequest,
        scores: np.ndarray,
        draw: draws.Draw | None = None,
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
            if self._arriving_bytes + self._waiting_bytes + size > MAX_BYTES:
                return self._metrics.add("unlogged_rows", request.rows)
            entry = _Entry(request_id, time.time(), role, request, scores, draw)
            self._arrivals.append(_Arrival(model, entry, encoded.rows, size))
            self._arriving_bytes += size

    def close(self) -> None:
        """Write the rows that are waiting, and stop the threads."""
        if self._folder:
            self._has_no_more.set()
            self._grouper.join()
            self._is_closing = True
            self._is_due.set()
            self._writer.join()

    def _keep_grouping(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._has_no_more.wait(GROUP_SECONDS)
            while self._arrivals:
                self._add_to_group(self._arrivals.popleft())

    def _add_to_group(self, arrival: _Arrival) -> None:
        """Add a request, with its unread columns, to its version's group, if memory allows."""
        model, entry, sent, size = arrival
        try:
            entry = entry._replace(extras=extra_columns(sent, entry.request.rows, entry.request.cells))
        except Exception as error:  # no value that a caller sends may end this thread
            log.warning("Warning: a request is logged without the columns that were not read: %r", error)
        with self._lock:
            self._arriving_bytes -= size
            if self._waiting_bytes + size + entry.extras.size > MAX_BYTES:
                return self._metrics.add("unlogged_rows", entry.request.rows)
            if model.source not in self._groups:
                self._groups[model.source] = _Group(
                    model.bundle.signature, model.bundle.manifest.data.time, []
                )
            self._groups[model.source].entries.append(entry)
            self._waiting_bytes += size + entry.extras.size
            if self._waiting_bytes > FILE_BYTES:
                self._is_due.set()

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
            lost = counted(rows, "row")
            log.warning("Warning: %s did not reach the request log %s: %s", lost, self._folder, error)


def _estimated_bytes(request: Request) -> int:
    """Count a shared value once for each row, as it is written: a small request can make a large file."""
    size = request.rows * len(request.cells) * VALUE_BYTES
    if request.rows > 1:
        size += request.rows * sum(len(str(as_list(c))) for c in request.cells.values() if len(c) == 1)
    return size


def _table(version: str, group: _Group) -> pa.Table:
    ids, times, roles, requests, scores, drawn, extras = zip(*group.entries, strict=True)
    counts = np.array([request.rows for request in requests])
    entry = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(entry)) - (counts.cumsum() - counts)[entry]
    arrived = pa.array((np.array(times) * 1e6).astype(np.int64)[entry], pa.timestamp("us", "UTC"))
    table = {
        "ctrflow_request_id": pa.array(ids, pa.string()).take(entry),
        "ctrflow_row": pa.array(row.astype(np.int32)),
        "ctrflow_time": arrived,
        "ctrflow_version": pa.repeat(version, len(entry)),
        "ctrflow_role": pa.array(roles, pa.string()).take(entry),
    }
    table |= {f"ctrflow_{name}": own for name, own in group.signature.by_name(np.concatenate(scores)).items()}
    if any(drawn):
        for place, (name, kind) in enumerate(draws.TYPES.items()):
            table[name] = pa.array([draw and draw[place] for draw in drawn], kind).take(entry)
    read = [*group.signature.inputs, *group.signature.optional_inputs]

    def spread(values: Any, pieces: Sequence[Any]) -> Any:
        """Return a value for each row, from the `values` of all `pieces`, in which one may stand for many."""
        lengths = np.fromiter(map(len, pieces), np.int64)
        return values.take((lengths.cumsum() - lengths)[entry] + np.minimum(row, lengths[entry] - 1))

    for name in dict.fromkeys(column.name for column in read):
        columns = [column for column in read if column.name == name]
        pieces = [_values(request.cells.get(name, [None])) for request in requests]
        values = plain_rows(read_rows({name: list(chain.from_iterable(pieces))}, columns), columns)[name]
        table[name] = spread(values, pieces)
    if time_column := group.time:
        if time_column.name not in (column.name for column in read):
            pieces = [_sent_times(time_column, own) for own in group.entries]
            table[time_column.name] = spread(
                _read_times(time_column, list(chain.from_iterable(pieces))), pieces
            )
        # A model that reads its time column as a number or an id must find the same values in the log.
        if table[time_column.name].type == arrived.type:
            table[time_column.name] = pc.coalesce(table[time_column.name], arrived)
    table |= dict(extra_arrays(extras, counts, table))
    return with_format(pa.table(table))


def _sent_times(time_column: Column, entry: _Entry) -> list[Any]:
    """Return the values of the time column in a request whose model did not read that column."""
    found = (cells for name, cells in entry.extras.values.items() if fold(name) == fold(time_column.name))
    return next(found, [None])


def _read_times(time_column: Column, values: list[Any]) -> pa.ChunkedArray:
    """Return unchecked values as UTC times. A value that is no time becomes null."""
    column = Column(name=time_column.name, role="calendar", time_format=time_column.time_format)

    @lru_cache(1024, typed=True)  # the rows of a request mostly have one time
    def read(value: object) -> float | None:
        return read_time(column, value)

    seconds = np.full(len(values), np.nan)
    for place, value in enumerate(values):
        if isinstance(value, str | bytes | int | float):
            with suppress(BadValue, ValueError, OverflowError):
                seconds[place] = read(value)
    checked = pa.table({column.key: pa.array(seconds, mask=~(np.abs(seconds) < LAST_TIME))})
    return plain_rows(checked, [column])[column.name]


def _values(cells: Any) -> Any:
    """Return cells as a sequence. Narrow floats keep their type, which says how many digits count."""
    return cells.to_numpy(zero_copy_only=False) if isinstance(cells, pa.Array) else as_list(cells)
