"""Scaling a dense column, in this order: fill, clip, take the logarithm, and standardise.

The arithmetic is written once, in `scale_value`. Every engine and the encoder of requests runs that function.
"""

import math
from typing import NamedTuple

import numpy as np

from ctrflow.config.features import Scale
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit
from ctrflow.records import Record, with_defaults

SCALED_LIMIT = 10.0  # keeps one wild value from overflowing a model
UNSCALED_LIMIT = 60_000.0  # within float16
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
        values = values[~np.isnan(values)]
        if not len(values):
            return cls()
        mean = float(values.mean())
        return cls(
            len(values), mean, float(np.square(values - mean).sum()), float(values.min()), float(values.max())
        )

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
        return _scale_values(np.array([(*self.scaler[:4], 0, 1, math.nan, math.inf)], SCALER), _input(values))

    def many(self, values: np.ndarray) -> np.ndarray:
        """Returns the [rows] float64 scaled values, from float64 values in which nulls are NaN."""
        return _scale_values(np.array([self.scaler], SCALER), _input(values))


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
    """Scales [rows] float64 values. `scalers` is an array of exactly one SCALER record."""
    scaled, scaler = np.empty(len(values)), scalers[0]
    for row in range(len(values)):
        scaled[row] = scale_value(scaler, values[row])
    return scaled


def _input(values: np.ndarray) -> np.ndarray:
    """Returns a read-only float64 view, so that Numba compiles `_scale_values` for one type of array."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view
