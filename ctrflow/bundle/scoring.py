"""Scoring raw rows with a bundle, on ONNX Runtime."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.bundle.manifest import GRAPH, bag_inputs, cache_file, verify
from ctrflow.cache import PartialSumCache
from ctrflow.data.frames import RecordReader, read_rows
from ctrflow.data.side_tables import Join, own_columns
from ctrflow.environment import disable_telemetry
from ctrflow.errors import CtrflowError
from ctrflow.features.encoder import Encoder
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import STATE

disable_telemetry()
import onnxruntime  # noqa: E402

# One call to the graph stays within both, so that memory is bounded.
MAX_CALL_ROWS = 8192
MAX_CALL_PADDED_IDS = 1 << 19
# Up to this many records are quicker one by one than as arrays.
MAX_SINGLE_RECORDS = 128


class Bundle:
    """A model, ready to score. Threads may share it. Only `predict` is public."""

    def __init__(self, folder: Path) -> None:
        self._manifest = verify(folder)
        self._encoder = Encoder(folder / STATE)
        self._features = self._encoder.features
        carried = [table for table in self._manifest.data.side_tables if table.bundle]
        self._joins = [Join(table, folder) for table in carried]
        self._columns = own_columns(self._features.columns, carried)  # what a request must hold
        self._optional = [column for table in carried for column in table.columns]
        self._records = RecordReader(self._columns, self._optional)
        self._caches = {
            n: PartialSumCache._load(folder / cache_file(n)) for n in self._manifest.cached_coders
        }
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Its threads would otherwise spin after each call, on the cores that encode the next rows.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            folder / GRAPH, options, providers=["CPUExecutionProvider"]
        )

    def predict(self, rows: Any) -> np.ndarray:
        """Click probabilities as float32, one for each row, in order.

        `rows` is a list of records, a dict of columns, or a pandas, Polars or Arrow frame, of raw values.
        """
        if isinstance(rows, list | tuple) and 0 < len(rows) <= MAX_SINGLE_RECORDS:
            return self._score(self._encode_records(rows))
        return self._score_table(read_rows(rows, self._columns, self._optional))

    def _score_table(self, table: pa.Table) -> np.ndarray:
        return self._score(self._encode_table(table))

    def _as_requests(self, table: pa.Table) -> pa.Table:
        """Only what a request must hold, so that the rest comes from this bundle's own side tables."""
        return table.select([column.key for column in self._columns])

    def _encode_table(self, table: pa.Table) -> Inputs:
        for join in self._joins:
            table = join.complete(table)
        return self._encoder.encode(table)

    def _encode_records(self, rows: Sequence[Any]) -> Inputs:
        records = [self._records.read(row, number) for number, row in enumerate(rows, 1)]
        for join in self._joins:
            for record in records:
                join.complete_record(record)
        return self._encoder.encode_records(records)

    def _score(self, inputs: Inputs, use_cache: bool = True) -> np.ndarray:
        scores = np.empty(len(inputs), np.float32)
        for rows in _calls(inputs):
            scores[rows] = self._session.run(["score"], self._feed(inputs.take(rows), use_cache))[0]
        if not np.isfinite(scores).all():
            raise CtrflowError("The model overflowed, and gave a score that is not a number.")
        return scores

    def _feed(self, inputs: Inputs, use_cache: bool) -> dict[str, np.ndarray]:
        feed = {
            name: values for name, values in (("dense", inputs.dense), ("ids", inputs.ids)) if values.size
        }
        for feature, bags in zip(self._features.bag_features, inputs.bags, strict=True):
            ids, length = bag_inputs(feature)
            if self._features.sparse[feature].pooling == "mean":
                feed[length] = bags.lengths.astype(np.float32)[:, None]
            if use_cache and (cache := self._caches.get(self._features.sparse[feature].coder)):
                bags = Bags(*cache.rewrite(*bags))
            feed[ids] = _pad(bags)
        return feed


def _calls(inputs: Inputs) -> Iterator[np.ndarray]:
    """Rows for each call, longest bags first, so that one long bag does not pad a whole batch."""
    lengths = sum((bags.lengths for bags in inputs.bags), np.ones(len(inputs), np.int64))
    rows = np.argsort(-lengths, kind="stable")
    while len(rows):
        count = np.clip(MAX_CALL_PADDED_IDS // lengths[rows[0]], 1, MAX_CALL_ROWS)
        yield rows[:count]
        rows = rows[count:]


def _pad(bags: Bags) -> np.ndarray:
    used = np.arange(max(bags.lengths.max(), 1)) < bags.lengths[:, None]
    padded = np.full(used.shape, PADDING, np.int64)
    padded[used] = bags.indices
    return padded
