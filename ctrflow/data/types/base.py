"""The interface of a column type. The default methods suit a column that holds one number in each row."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.gathering import filled
from ctrflow.data.values.cells import Cells
from ctrflow.data.values.columns import Column

DriftKind = Literal["values", "nulls", "lengths"]


class WireType(NamedTuple):
    """How a column's values travel in a request."""

    datatype: Literal["FP32", "FP64", "BYTES"]  # of its tensor in the Open Inference Protocol
    schema: dict[str, Any]  # the JSON Schema of one value, with an example that can be scored
    width: int | None = None  # the tensor is [rows, width], or [rows] if this is None


class ColumnType:
    """One type of column, such as numbers or ids.

    `read_many` turns raw cells into the type's checked form, which is an Arrow array. Every later method that
    takes `cells` expects that checked form.
    """

    # Whether the values are ids, which are compared for equality and have no order.
    holds_ids = False
    # Whether a delimited file's cells must be passed on as they are written, even if it has decimal commas.
    is_text = False
    # What `numbers` measures, for the caption of a plot. Empty if that is the value itself.
    caption = ""

    def read_one(self, column: Column, value: object) -> Any:
        """Returns one raw value as a checked Python value. Raises BadValue if the value cannot be read."""
        raise NotImplementedError

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        """Returns a raw column in checked form, as `read_one` would read it. Raises BadCells or BadColumn."""
        raise NotImplementedError

    def wire_type(self, column: Column) -> WireType:
        """Returns how a request holds the column. Only the types that features use implement this."""
        raise NotImplementedError

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Returns raw values such as a client would send, which `read_many` turns into these cells again."""
        return cells

    def is_missing(self, cells: pa.Array) -> np.ndarray:
        """Returns [rows] bool, which is true where a row has no value."""
        return np.asarray(cells.is_null().to_numpy(zero_copy_only=False))

    def numbers(self, cells: pa.Array) -> np.ndarray | None:
        """Returns the [rows] float64 by which the profile describes the column, with NaN for a null.

        A column of single ids has no such numbers, and returns None.
        """
        return np.asarray(cells.cast(pa.float64()).fill_null(np.nan))

    def count_distinct(self, cells: pa.Array) -> int:
        """Returns how many different values the cells hold. Nulls do not count."""
        return len(np.unique(self.hashes(cells.drop_null())))

    def mean_width(self, cells: pa.Array) -> float:
        """Returns the relative cost of encoding and scoring one row of the column. A single value costs 1."""
        return 1.0

    def hashes(self, cells: pa.Array) -> np.ndarray:
        """Returns [rows] uint64, by which equal rows are found. Bundles store these, so they must not change.

        A number's hash is its float32 bits, so that a row is still recognised after an export in single
        precision.
        """
        return filled(cells, np.float64).astype(np.float32).view(np.uint32).astype(np.uint64)

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        """Returns the signals whose distributions the monitor compares with the baseline, by kind.

        A signal has one entry for each row. It is either floats, with NaN where the signal does not apply, or
        uint64 hashes.
        """
        return {"nulls": self.is_missing(cells).astype(float)}
