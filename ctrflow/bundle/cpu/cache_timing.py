"""Timing lookups with and without a cache. Fewer rows is not less time unless rows are dear."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.pooling import PooledFeature, Pooling
from ctrflow.cache.clusters import Clusters
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.records import Record

ROUNDS, BATCH_ROWS = 7, 512
MARGIN = 1.1  # the cache must be this much faster, so that noise does not turn it on


class Timing(Record):
    """Nanoseconds for each id of the held-out bags, with rewriting counted."""

    without: float
    with_cache: float
    is_faster: bool

    @classmethod
    def of(cls, without: Sequence[float], with_cache: Sequence[float], ids: int) -> Self:
        """From the seconds of each round. The cache must win by the margin, and lose at most one round."""
        plain, cached = (float(np.median(some)) * 1e9 / max(ids, 1) for some in (without, with_cache))
        is_steady = np.greater_equal(with_cache, without).sum() <= 1
        return cls(
            without=plain, with_cache=cached, is_faster=bool(ids and plain > MARGIN * cached and is_steady)
        )

    @property
    def speed(self) -> float:
        return self.without / self.with_cache


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_batches(bags: Sequence[Bags]) -> list[RequestBatch]:
    rows = len(bags[0].lengths)
    whole = RequestBatch.of([Inputs.stack(rows, [], [], bags)])
    return [whole.part(start, start + BATCH_ROWS) for start in range(0, rows, BATCH_ROWS)]


def time_on_cpu(clusters: Clusters, lookups: Sequence[PooledFeature], held_out: Mapping[int, Bags]) -> Timing:
    """`lookups` are those of one coder's tables, with their sums. `held_out` is by feature."""
    lookups = [lookup for lookup in lookups if lookup.feature in held_out]
    features = sorted({lookup.feature for lookup in lookups})
    pooling = Pooling([lookup._replace(feature=features.index(lookup.feature)) for lookup in lookups])
    batches, out = in_batches([held_out[n] for n in features]), np.empty((BATCH_ROWS, pooling.width), "f4")

    def pool(is_cached: bool) -> None:
        for batch in batches:
            bags = tuple(Bags(indices.copy(), offsets) for indices, offsets in batch.bags)
            for some in bags if is_cached else ():
                clusters.rewrite_in_place(*some, PADDING)
            pooling.prepare(batch._replace(bags=bags)).fill(out, 0)

    # The first round compiles, and maps the pages.
    rounds = [(seconds(lambda: pool(False)), seconds(lambda: pool(True))) for _ in range(1 + ROUNDS)][1:]
    without, with_cache = zip(*rounds, strict=True)
    return Timing.of(without, with_cache, sum(len(held_out[feature].indices) for feature in features))
