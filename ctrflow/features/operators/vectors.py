"""Scaling a column of vectors, such as pretrained embeddings."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.types.vector import as_matrix
from ctrflow.data.values.columns import Column
from ctrflow.features.operators.scaling import UNSCALED_LIMIT
from ctrflow.records import Record, with_defaults

# The largest magnitude of a scaled number, in deviations. This is wider than a dense feature's limit, since a
# few positions of an embedding often vary far more than the rest.
SCALED_LIMIT = 100.0


class VectorMoments(NamedTuple):
    """The statistics of the vectors in one partition. Nulls do not count."""

    rows: int
    mean: np.ndarray  # [length] float64
    squares: float  # the sum of the squared distances from the mean

    @classmethod
    def of(cls, cells: pa.Array) -> "VectorMoments":
        """Returns the moments of a checked column."""
        values = as_matrix(cells.drop_null())
        mean = values.sum(axis=0, dtype=np.float64) / max(len(values), 1)
        return cls(len(values), mean, float(np.square(values - mean).sum()))


class VectorFeature(Record):
    """A column of vectors, with the mean and the deviation of the training rows' vectors.

    Every position is divided by the same deviation, so distances and angles between vectors stay in
    proportion. A null becomes zeros, which under `scale: standard` is the mean vector.
    """

    column: Column
    scale: Literal["standard", "none"]
    mean: tuple[float, ...] = ()  # empty until it is fitted, and under `scale: none`
    spread: float = 1.0  # the deviation that all positions share

    @property
    def length(self) -> int:
        """How many numbers each vector has."""
        assert self.column.length, "the config has not been through resolve_config"
        return self.column.length

    def design(self) -> "VectorFeature":
        """Returns the feature without what fitting has learnt."""
        return with_defaults(self, "mean", "spread")

    def fitted(self, pieces: Iterable[VectorMoments]) -> "VectorFeature":
        """Returns the feature with a scaler for the training rows, whose partitions have these moments."""
        pieces = list(pieces)
        rows = sum(piece.rows for piece in pieces)
        if self.scale == "none" or not rows:
            return self
        mean = np.sum([piece.mean * (piece.rows / rows) for piece in pieces], axis=0)
        squares = sum(piece.squares + piece.rows * np.square(piece.mean - mean).sum() for piece in pieces)
        deviation = float(np.sqrt(squares / rows / self.length))
        is_constant = deviation <= max(1e-6 * np.abs(mean).max(), 1e-30)  # such a column is only shifted
        return self.model_copy(
            update={"mean": tuple(mean.tolist()), "spread": 1.0 if is_constant else deviation}
        )

    def scaler(self) -> "VectorScaler":
        """Returns the fitted scaler, ready to apply to columns."""
        return VectorScaler(
            np.array(self.mean or 0, np.float32), self.spread, SCALED_LIMIT if self.mean else UNSCALED_LIMIT
        )


class VectorScaler(NamedTuple):
    """The scaler of a `VectorFeature`. A scaled number is (value - mean) / spread, clipped to the limit."""

    mean: np.ndarray  # [length] float32, or a single 0 if nothing is subtracted
    spread: float
    limit: float

    def many(self, cells: pa.Array) -> np.ndarray:
        """Returns the scaled vectors of a checked column, as [rows, length] float32."""
        with np.errstate(over="ignore"):  # an overflow gives infinity, which is then clipped
            scaled = ((as_matrix(cells) - self.mean) / np.float32(self.spread)).clip(-self.limit, self.limit)
        if cells.null_count:
            scaled[cells.is_null().to_numpy(zero_copy_only=False)] = 0
        return np.asarray(scaled)
