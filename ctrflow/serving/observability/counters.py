"""Counters that each process keeps in a memory-mapped file of its own, and that any process can add up.

prometheus_client's own mode for several processes takes a lock for each value, and a batch has hundreds.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from prometheus_client.utils import floatToGoString


class Counters:
    """Named float64 arrays, of the given `sizes`, in the file KIND.SLOT of `folder`.

    `own` holds this process's arrays, which it changes in place. A process that takes over a slot goes on
    from the counts that are there.
    """

    def __init__(self, folder: Path, kind: str, slot: int, sizes: Mapping[str, int]) -> None:
        self._folder, self._kind = folder, kind
        starts = list(accumulate(sizes.values(), initial=0))
        self._places = {name: slice(*starts[n : n + 2]) for n, name in enumerate(sizes)}
        if not (path := folder / f"{kind}.{slot}").exists():
            np.zeros(starts[-1]).tofile(draft := folder / f".draft.{slot}")
            draft.rename(path)
        self.own = self._by_name(np.asarray(np.memmap(path, np.float64, "r+")))

    def totals(self) -> dict[str, np.ndarray]:
        """Sum each array over all processes."""
        return self._by_name(np.sum([np.fromfile(p) for p in self._folder.glob(f"{self._kind}.*")], axis=0))

    def _by_name(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[place] for name, place in self._places.items()}


class SharedHistogram:
    """The layout of a histogram in an array of `Counters`, which needs `size` numbers.

    The array holds a count for each bound, a count for values above the last bound, and the sum of values.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.size = list(bounds), len(bounds) + 2

    def add(self, numbers: "memoryview[float]", value: float) -> None:
        """Count `value` in the array `numbers`."""
        numbers[bisect_left(self.bounds, value)] += 1
        numbers[-1] += value

    def read(self, numbers: np.ndarray) -> tuple[list[tuple[str, float]], float]:
        """Return the cumulative buckets and the sum, as `HistogramMetricFamily` takes them."""
        names = map(floatToGoString, [*self.bounds, np.inf])
        return list(zip(names, numbers[:-1].cumsum().tolist(), strict=True)), float(numbers[-1])
