"""The check that a bundle scores as the trained model does."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import CtrflowError
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.training.network import Network

TOLERANCE, MAX_TOLERANCE = 1e-5, 1e-3
MAX_ROWS = 4096


def check_parity(network: Network, bundle: Bundle, raw: pa.Table, encoded: Inputs) -> tuple[float, float]:
    """The largest difference in scores, and the largest that was allowed.

    `raw` and `encoded` are the same rows, before and after the engine. Torch takes the engine's side and
    the bundle takes the raw side, so this also holds the encoder to the engine.
    """
    found = list(_comparisons(network, bundle, raw, encoded.take(np.arange(min(MAX_ROWS, len(raw))))))
    return max(difference for difference, _ in found), max(tolerance for _, tolerance in found)


def _comparisons(
    network: Network, bundle: Bundle, raw: pa.Table, encoded: Inputs
) -> Iterator[tuple[float, float]]:
    tolerance = _tolerance(network, encoded, network.score(encoded))
    for count in (1, 7, MAX_ROWS):
        rows = np.arange(min(count, len(raw)))
        expected, actual = network.score(encoded.take(rows)), bundle._score_table(raw[: len(rows)])
        yield _compare(expected, actual, tolerance, f"ONNX Runtime and torch, on {len(rows)} raw rows,")
    for bags, inputs in _with_other_bags(encoded):
        expected = network.score(inputs)
        tolerance = _tolerance(network, inputs, expected)
        cached, uncached = bundle._score(inputs), bundle._score(inputs, use_cache=False)
        yield _compare(expected, uncached, tolerance, f"ONNX Runtime and torch, on {bags} bags,")
        yield _compare(uncached, cached, tolerance, f"scores with and without the cache, on {bags} bags,")


def _tolerance(network: Network, inputs: Inputs, scores: np.ndarray) -> float:
    """Sums of long bags round so coarsely in float32 that torch disagrees with itself when it reads the
    bags backwards. No other runtime can then be held closer to it than that.
    """
    rows = np.arange(len(inputs))[::-1]
    backwards = tuple(Bags.from_lengths(b.indices[::-1], b.lengths[::-1]).take(rows) for b in inputs.bags)
    noise = np.abs(scores - network.score(replace(inputs, bags=backwards))).max()
    return float(np.clip(10 * noise, TOLERANCE, MAX_TOLERANCE))


def _with_other_bags(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    if inputs.bags:
        yield "real", inputs
        for name, times in (("empty", 0), ("doubled", 2)):
            bags = tuple(Bags(np.repeat(b.indices, times), b.offsets * times) for b in inputs.bags)
            yield name, replace(inputs, bags=bags)


def _compare(expected: np.ndarray, actual: np.ndarray, tolerance: float, what: str) -> tuple[float, float]:
    if not (difference := np.abs(expected - actual).max()) <= tolerance:
        advice = " If long bags have pooling: sum, try mean." if tolerance > TOLERANCE else ""
        raise CtrflowError(
            f"The bundle was discarded: {what} differ by {difference:.1e}, over {tolerance:.1e}.{advice}"
        )
    return float(difference), tolerance
