"""Scaling a dense column, in this order: fill, clip, take the logarithm, and standardise.

The arithmetic is written once, in `scale_value`. Every engine and the encoder of requests runs that function.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.config.features import Scale
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.gathering import number_matrix
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit
from ctrflow.records import Record, with_defaults

SCALED_LIMIT = 10.0  # keeps one wild value from overflowing a model
UNSCALED_LIMIT = 60_000.0  # within float16
BLOCK_COLUMNS = 16  # this many columns are scaled in one call
_LOOKED_UP = 4096  # see `_scale_values`
# A DenseFeature as a record for compiled code. `fill` is NaN if there is none, and `log` is 0 or 1.
SCALER = np.dtype(
    [(name, np.float64) for name in ("fill", "low", "high", "log", "shift", "spread", "null", "limit")]
)


class Moments(NamedTuple):
    """The statistics of a column's values after filling, clipping and the logarithm. Nulls do not count."""

    rows: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of the squared differences from the mean
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Returns the moments of float64 values, in which nulls are NaN."""
        return cls._make(_moments(_input(values)))

    def merge(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets of values together."""
        if not other.rows:
            return self
        rows, step = self.rows + other.rows, other.mean - self.mean
        squares = self.squares + other.squares + step * step * self.rows * other.rows / rows
        mean = self.mean + step * (other.rows / rows)
        return Moments(rows, mean, squares, min(self.low, other.low), max(self.high, other.high))


class DenseFeature(Record):
    """A column of numbers, with its options and the scaler that was fitted to it."""

    column: Column
    fill: float | None  # the raw value that stands for a null. None fills with the mean
    clip: tuple[float | None, float | None]
    log: bool
    scale: Scale
    shift: float = 0.0  # a scaled value is (value - shift) / spread
    spread: float = 1.0
    null: float = 0.0  # the result for a null, if there is no fill

    @property
    def limit(self) -> float:
        """The largest magnitude of a scaled value."""
        return UNSCALED_LIMIT if self.scale == "none" else SCALED_LIMIT

    @property
    def scaler(self) -> tuple[float, ...]:
        """The feature's settings, in the order of SCALER's fields."""
        low, high = self.clip
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        fill = math.nan if self.fill is None else self.fill
        return fill, *bounds, self.log, self.shift, self.spread, self.null, self.limit

    @property
    def preparer(self) -> tuple[float, ...]:
        """The `scaler` that only fills, clips and takes the logarithm, and leaves a null as NaN."""
        return *self.scaler[:4], 0, 1, math.nan, math.inf

    def design(self) -> "DenseFeature":
        """Returns the feature without what fitting has learnt."""
        return with_defaults(self, "shift", "spread", "null")

    def fitted(self, moments: Moments) -> "DenseFeature":
        """Returns the feature with a scaler for training values that have these moments."""
        if not moments.rows:
            return self
        mean, deviation = moments.mean, math.sqrt(moments.squares / max(moments.rows - 1, 1))
        scales = {"standard": (mean, deviation), "minmax": (moments.low, moments.high - moments.low)}
        shift, spread = scales.get(self.scale, (0, 1))
        if deviation <= max(1e-12 * abs(mean), 1e-30):  # a constant column is only shifted
            spread = 1
        null = float(np.clip((mean - shift) / spread, -self.limit, self.limit))
        return self.model_copy(update={"shift": float(shift), "spread": float(spread), "null": null})

    def prepared(self, values: np.ndarray) -> np.ndarray:
        """Returns [rows] float64 after filling, clipping and the logarithm. The scaler is fitted to these.

        A null is NaN, both in `values` and in the result.
        """
        return _scale_values(np.array([self.preparer], SCALER), _input(values)[None])[0]

    def many(self, values: np.ndarray) -> np.ndarray:
        """Returns the [rows] float64 scaled values, from float64 values in which nulls are NaN."""
        return _scale_values(np.array([self.scaler], SCALER), _input(values)[None])[0]


def moments_of(features: Sequence[DenseFeature], table: pa.Table) -> list[Moments]:
    """Returns the moments of each feature's `prepared` values in a checked table, which may be narrowed."""
    blocks = _scaled_blocks(features, [feature.preparer for feature in features], table)
    return [Moments(int(rows), *rest) for block in blocks for rows, *rest in _all_moments(block).tolist()]


def scaled_columns(features: Sequence[DenseFeature], table: pa.Table) -> list[np.ndarray]:
    """Returns each feature's scaled values in a checked table, as [rows, some features] float32 blocks."""
    blocks = _scaled_blocks(features, [feature.scaler for feature in features], table)
    return [block.astype(np.float32).T for block in blocks]


def _scaled_blocks(
    features: Sequence[DenseFeature], scalers: Sequence[tuple[float, ...]], table: pa.Table
) -> Iterator[np.ndarray]:
    """Yields [some features, rows] float64. A call for each column would mostly wait for the GIL."""
    for start in range(0, len(features), BLOCK_COLUMNS):
        block = slice(start, start + BLOCK_COLUMNS)
        values = number_matrix([whole(table[feature.column.key]) for feature in features[block]])
        yield _scale_values(np.array(scalers[block], SCALER), _input(values))


@jit(inline="always")
def scale_value(scaler: np.void, value: float) -> float:
    """Scales one raw value, which is NaN for a null. `scaler` is one SCALER record.

    The logarithm is log(1 + x), mirrored for x < 0.
    """
    value = scaler["fill"] if value != value else value
    scaled = scaler["null"]
    if value == value:
        value = min(max(value, scaler["low"]), scaler["high"])
        value = math.copysign(math.log1p(abs(value)), value) if scaler["log"] else value
        scaled = min(max((value - scaler["shift"]) / scaler["spread"], -scaler["limit"]), scaler["limit"])
    return scaled


@jit(nogil=True)
def _scale_values(scalers: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scales [features, rows] float64 values, with one SCALER record for each feature.

    Most dense columns are counts, so the results for small whole numbers are computed once, and looked up.
    """
    scaled, small = np.empty(values.shape), np.empty(min(values.shape[1] // 8, _LOOKED_UP) + 1)
    for feature in range(len(scalers)):
        scaler, null = scalers[feature], len(small) - 1
        for number in range(len(small)):
            small[number] = scale_value(scaler, np.nan if number == null else float(number))
        for row in range(values.shape[1]):
            value = values[feature, row]
            place = int(value if 0 <= value < null else null)
            is_small = (np.float64(place).view(np.int64) == np.float64(value).view(np.int64)) & (place < null)
            scaled[feature, row] = small[place] if is_small | (value != value) else scale_value(scaler, value)
    return scaled


@jit(nogil=True)
def _moments(values: np.ndarray) -> tuple[int, float, float, float, float]:
    """Returns the fields of `Moments` for [rows] values."""
    rows, total, squares, low, high = 0, 0.0, 0.0, math.inf, -math.inf
    for row in range(len(values)):
        value = values[row]
        rows, total = rows + (value == value), total + (value if value == value else 0.0)
        low, high = value if value < low else low, value if value > high else high
    # Rounding errors add up in a long sum. They must not give a constant column a deviation.
    mean = min(max(total / rows, low), high) if rows else 0.0
    for row in range(len(values)):
        squares += (values[row] - mean) ** 2 if values[row] == values[row] else 0.0
    return rows, mean, squares, low, high


@jit(nogil=True)
def _all_moments(values: np.ndarray) -> np.ndarray:
    """Returns [features, 5]: the `_moments` of each row of [features, rows] values."""
    found = np.empty((len(values), 5))
    for feature in range(len(values)):
        rows, mean, squares, low, high = _moments(values[feature])
        found[feature] = np.array([rows, mean, squares, low, high])
    return found


def _input(values: np.ndarray) -> np.ndarray:
    """Returns a read-only float64 view, so that Numba compiles `_scale_values` for one type of array."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view
