"""The check that a bundle scores as the trained model does."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import CtrflowError
from ctrflow.features.inputs import Bags, Inputs
from ctrflow.training.network import Network

TOLERANCE = 1e-5
MAX_ROWS = 4096


def check_parity(network: Network, bundle: Bundle, raw: pa.Table, encoded: Inputs) -> None:
    """`raw` and `encoded` are the same rows, before and after the engine. Torch takes the engine's side and
    the bundle takes the raw side, so this also holds the encoder to the engine.
    """
    for count in (1, 7, MAX_ROWS):
        rows = np.arange(min(count, len(raw)))
        expected = network.score(encoded.take(rows))
        _compare(
            expected, bundle._score_table(raw.take(rows)), f"ONNX Runtime and torch, on {len(rows)} raw rows,"
        )
    for bags, inputs in _with_other_bags(encoded.take(rows)):
        cached, uncached = bundle._score(inputs), bundle._score(inputs, use_cache=False)
        _compare(network.score(inputs), uncached, f"ONNX Runtime and torch, on {bags} bags,")
        _compare(uncached, cached, f"scores with and without the cache, on {bags} bags,")


def _with_other_bags(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    if inputs.bags:
        yield "real", inputs
        for name, times in (("empty", 0), ("doubled", 2)):
            bags = tuple(Bags(np.repeat(b.indices, times), b.offsets * times) for b in inputs.bags)
            yield name, replace(inputs, bags=bags)


def _compare(expected: np.ndarray, actual: np.ndarray, what: str) -> None:
    if not (difference := np.abs(expected - actual).max()) <= TOLERANCE:
        raise CtrflowError(
            f"The bundle was discarded: {what} differ by {difference:.1e}, over {TOLERANCE:.0e}."
        )
