"""A dense column, in this order: filled, clipped, logged and scaled."""

import math
from typing import NamedTuple

import numpy as np

from ctrflow.config.features import Scale
from ctrflow.data.values.columns import Column
from ctrflow.records import Record

SCALED_LIMIT = 10.0  # keeps one wild value from overflowing a model
UNSCALED_LIMIT = 60_000.0  # within float16


class Moments(NamedTuple):
    """Of a column's values after filling, clipping and the logarithm. Nulls do not count."""

    rows: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the differences from the mean
    low: float = math.inf
    high: float = -math.inf

    def merge(self, other: "Moments") -> "Moments":
        if not other.rows:
            return self
        rows, step = self.rows + other.rows, other.mean - self.mean
        squares = self.squares + other.squares + step * step * self.rows * other.rows / rows
        mean = self.mean + step * (other.rows / rows)
        return Moments(rows, mean, squares, min(self.low, other.low), max(self.high, other.high))


class DenseFeature(Record):
    column: Column
    fill: float | None  # None fills with the mean
    clip: tuple[float | None, float | None]
    log: bool
    scale: Scale
    shift: float = 0.0
    spread: float = 1.0
    null: float = 0.0  # the result for a null, if there is no fill

    @property
    def limit(self) -> float:
        return UNSCALED_LIMIT if self.scale == "none" else SCALED_LIMIT

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.clip
        return -math.inf if low is None else low, math.inf if high is None else high

    def fitted(self, moments: Moments) -> "DenseFeature":
        if not moments.rows:
            return self
        mean, deviation = moments.mean, math.sqrt(moments.squares / max(moments.rows - 1, 1))
        scales = {"standard": (mean, deviation), "minmax": (moments.low, moments.high - moments.low)}
        shift, spread = scales.get(self.scale, (0, 1))
        if deviation <= max(1e-12 * abs(mean), 1e-30):  # a constant column is only shifted
            spread = 1
        null = float(np.clip((mean - shift) / spread, -self.limit, self.limit))
        return self.model_copy(update={"shift": float(shift), "spread": float(spread), "null": null})

    def many(self, values: np.ndarray) -> np.ndarray:
        """Nulls are NaN."""
        if self.fill is not None:
            values = np.where(np.isnan(values), self.fill, values)
        values = values.clip(*self.bounds)
        scaled = ((signed_log(values) if self.log else values) - self.shift) / self.spread
        return np.where(np.isnan(scaled), self.null, scaled.clip(-self.limit, self.limit))


def signed_log(values: np.ndarray) -> np.ndarray:
    """log(1 + x), mirrored for negative x. NVTabular's LogOp gives NaN there, and rounds to float32."""
    return np.sign(values) * np.log1p(np.abs(values))
