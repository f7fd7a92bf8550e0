"""What each type of column provides. The defaults suit a column that is checked into single numbers."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.values.cells import Cells
from ctrflow.data.values.columns import Column

DriftKind = Literal["values", "nulls", "lengths"]


class WireType(NamedTuple):
    """How a column's values travel in a request."""

    datatype: Literal["FP32", "FP64", "BYTES"]  # of its tensor in the Open Inference Protocol
    schema: dict[str, Any]  # the JSON Schema of one value, with an example that can be scored
    width: int | None = None  # the tensor is [rows, width], or [rows] if this is None


class ColumnType:
    """One type of column. `read_many` gives its checked form, and the other methods take that form."""

    holds_ids = False  # whether its values are ids, which are compared for equality and have no order
    is_text = False  # whether a delimited file's cells must reach it unchanged, even with decimal commas
    caption = ""  # what `numbers` gives, for a plot, where that is not the value itself

    def read_one(self, column: Column, value: object) -> Any:
        """One raw value as a checked Python value. It raises BadValue if the value cannot be read."""
        raise NotImplementedError

    def read_many(self, column: Column, cells: Cells) -> pa.Array:
        """A raw column, read as `read_one` would. It raises BadCells or BadColumn."""
        raise NotImplementedError

    def wire_type(self, column: Column) -> WireType:
        """How a request holds the column. Only the types of features have one."""
        raise NotImplementedError

    def to_raw(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Raw values such as a client would send, which `read_many` turns into these cells again."""
        return cells

    def is_missing(self, cells: pa.Array) -> np.ndarray:
        """[rows] bool: where a row has no value."""
        return np.asarray(cells.is_null().to_numpy(zero_copy_only=False))

    def numbers(self, cells: pa.Array) -> np.ndarray | None:
        """[rows] float64 that the profile describes the column by, with NaN for a null.

        Single ids have none.
        """
        return np.asarray(cells.cast(pa.float64()).fill_null(np.nan))

    def count_distinct(self, cells: pa.Array) -> int:
        """How many different values the cells hold, without nulls."""
        return len(np.unique(self.hashes(cells.drop_null())))

    def mean_width(self, cells: pa.Array) -> float:
        """The work of encoding and scoring one row of the column, where a single value counts as 1."""
        return 1.0

    def hashes(self, cells: pa.Array) -> np.ndarray:
        """[rows] uint64, by which equal rows are found. Bundles store these, so they must never change.

        A number gives its float32 bits, so that a row is the same after an export in single precision.
        """
        return np.asarray(cells.cast(pa.float32()).fill_null(np.nan)).view(np.uint32).astype(np.uint64)

    def drift_signals(self, cells: pa.Array) -> dict[DriftKind, np.ndarray]:
        """What the monitor compares.

        A signal is [rows] of floats, with NaN where it does not apply, or of hashes.
        """
        return {"nulls": self.is_missing(cells).astype(float)}
