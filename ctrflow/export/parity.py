"""The check that a bundle scores as the trained model does.

It scores 1, 7 and up to MAX_ROWS raw test rows, and then the same rows with their bags emptied and doubled.
The bundle reads any cache that is on and the whole ONNX graph reads none, so both ways are checked.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrflow.bundle.cpu.onnx_session import whole_graph, whole_graph_inputs
from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import CtrflowError
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.state import FittedFeatures

# The allowed difference in scores is TOLERANCE, or up to MAX_TOLERANCE where torch itself rounds coarsely.
TOLERANCE, MAX_TOLERANCE = 1e-5, 1e-3
# The most rows to compare, and the most ids after padding that the whole ONNX graph is given.
MAX_ROWS, MAX_PADDED_IDS = 4096, 1 << 19


def check_parity(
    network: TrainedNetwork, bundle: Bundle, raw: pa.Table, encoded: Inputs
) -> tuple[float, float]:
    """Compares the bundle with torch, and raises CtrflowError if their scores differ too much.

    Returns the largest difference in scores, and the largest that was allowed. `raw` and `encoded` are the
    same rows, before and after the engine encoded them. Torch scores `encoded` and the bundle scores `raw`,
    so this also checks the bundle's encoder against the engine.
    """
    found = list(_comparisons(network, bundle, raw, encoded.take(np.arange(min(MAX_ROWS, len(raw))))))
    return max(difference for difference, _ in found), max(tolerance for _, tolerance in found)


def _comparisons(
    network: TrainedNetwork, bundle: Bundle, raw: pa.Table, encoded: Inputs
) -> Iterator[tuple[float, float]]:
    """Yields the difference and the tolerance of each comparison, for the bundle and for its whole graph."""
    graph = whole_graph(bundle.folder, threads=1)
    expected = network.score(encoded)
    tolerance = _tolerance(network, encoded, expected, bundle.features)
    for count in (1, 7, len(encoded)):
        actual = bundle.score_table(bundle.as_requests(raw[: min(count, len(encoded))]))
        what = f"the bundle and torch, on {len(actual)} raw rows,"
        yield _compare(expected[:count], actual, tolerance, what)
    for bags, inputs in _with_other_bags(encoded, bundle.features):
        if inputs is not encoded:  # the first inputs are `encoded`, which was scored above
            expected = network.score(inputs)
            tolerance = _tolerance(network, inputs, expected, bundle.features)
        copies = [Bags(some.indices.copy(), some.offsets) for some in inputs.bags]
        actual = bundle.score(replace(inputs, bags=bundle.encoder.rewritten(copies)))
        yield _compare(expected, actual, tolerance, f"the bundle and torch, on {bags},")
        longest = sum(some.lengths.max() for some in inputs.bags) + 1
        rows = np.arange(np.clip(MAX_PADDED_IDS // longest, 1, len(inputs)))
        outputs = bundle.signature.output_tasks
        actual = np.stack(graph.run(list(outputs), whole_graph_inputs(bundle.features, inputs.take(rows))), 1)
        expected = expected[rows][:, list(outputs.values())]
        yield _compare(expected, actual, tolerance, f"the whole ONNX graph and torch, on {bags},")


def _tolerance(
    network: TrainedNetwork, inputs: Inputs, scores: np.ndarray, features: FittedFeatures
) -> float:
    """Returns the difference to allow on these inputs, for which torch gave `scores`.

    Sums of long bags round so coarsely in float32 that torch disagrees with itself when it reads the bags
    backwards. No other runtime can be expected to come closer than that.
    """
    if not inputs.bags:
        return TOLERANCE
    rows = np.arange(len(inputs))[::-1]
    backwards = _with_plain_bags(
        inputs, features, lambda bags: Bags.from_lengths(bags.indices[::-1], bags.lengths[::-1]).take(rows)
    )
    noise = np.abs(scores - network.score(backwards)).max()
    return float(np.clip(10 * noise, TOLERANCE, MAX_TOLERANCE))


def _with_other_bags(inputs: Inputs, features: FittedFeatures) -> Iterator[tuple[str, Inputs]]:
    """Yields the inputs as they are, with empty bags, and with every id doubled. Each comes with a name."""
    yield "encoded rows", inputs
    if inputs.bags:
        yield (
            "empty bags",
            replace(inputs, bags=tuple(Bags(b.indices[:0], 0 * b.offsets) for b in inputs.bags)),
        )
        yield (
            "doubled bags",
            _with_plain_bags(inputs, features, lambda b: Bags(b.indices.repeat(2), 2 * b.offsets)),
        )


def _with_plain_bags(inputs: Inputs, features: FittedFeatures, change: Callable[[Bags], Bags]) -> Inputs:
    """Returns the inputs with each plain bag changed. A sequence keeps its order and its length."""
    pairs = zip(features.bag_features, inputs.bags, strict=True)
    return replace(
        inputs, bags=tuple(change(bags) if features.sparse[n].is_plain_bag else bags for n, bags in pairs)
    )


def _compare(expected: np.ndarray, actual: np.ndarray, tolerance: float, what: str) -> tuple[float, float]:
    if not (difference := np.abs(expected - actual).max()) <= tolerance:
        advice = " If long bags have pooling: sum, try mean." if tolerance > TOLERANCE else ""
        raise CtrflowError(
            f"The bundle was discarded: {what} differ by {difference:.1e}, over {tolerance:.1e}.{advice}"
        )
    return float(difference), tolerance
