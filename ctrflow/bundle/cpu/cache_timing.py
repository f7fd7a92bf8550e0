"""Timing lookups with and without a cache. Reading fewer rows saves time only where a read is slow."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, groupby, islice
from typing import Self

import numpy as np

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.pooling import PooledFeature, Pooling
from ctrflow.cache.clusters import Clusters
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.records import Record

ROUNDS, BATCH_ROWS = 8, 512
MARGIN = 1.1  # the cache must be this much faster, so that noise does not turn it on


class Timing(Record):
    """The time of lookups without and with a cache, in nanoseconds for each id of the held-out bags."""

    without: float
    with_cache: float  # includes rewriting the bags
    is_faster: bool  # whether the cache won clearly enough to be switched on

    @classmethod
    def of(cls, without: Sequence[float], with_cache: Sequence[float], ids: int) -> Self:
        """Builds a timing from the seconds of each round, in which `ids` ids were pooled.

        The cache counts as faster if its median wins by MARGIN, and it loses at most one round.
        """
        plain, cached = (float(np.median(some)) * 1e9 / max(ids, 1) for some in (without, with_cache))
        is_steady = np.greater_equal(with_cache, without).sum() <= 1
        return cls(
            without=plain, with_cache=cached, is_faster=bool(ids and plain > MARGIN * cached and is_steady)
        )

    @property
    def speed(self) -> float:
        """How many times as fast lookups are with the cache."""
        return self.without / self.with_cache


def seconds(work: Callable[[], object]) -> float:
    """Calls `work`, and returns the seconds that the call took."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(
    prepare: Callable[[bool], Callable[[], object]], is_slow_to_switch: bool = False
) -> tuple[list[float], list[float]]:
    """Times ROUNDS rounds of some work without the cache and with it. Returns their seconds, in that order.

    `prepare(is_cached)` returns one way's work. The ways take turns in the order with, without, without,
    with, so a machine that speeds up or slows down favours neither. A turn is one round, or half of a way's
    rounds if it `is_slow_to_switch`. After each switch, one call is not timed. It compiles the code, raises
    the clocks, and replaces the rows that the other way left in the processor's caches.
    """
    order = np.repeat([True, False, False, True], ROUNDS // 2 if is_slow_to_switch else 1).tolist()
    rounds: tuple[list[float], list[float]] = [], []
    for is_cached, turn in groupby(islice(cycle(order), 2 * ROUNDS)):
        work = prepare(is_cached)
        work()
        for _ in turn:
            rounds[is_cached].append(seconds(work))
        del work  # the two ways may not fit in memory together
    return rounds


def in_batches(bags: Sequence[Bags]) -> list[RequestBatch]:
    """Cuts several features' bags, all of the same rows, into batches of BATCH_ROWS rows."""
    rows = len(bags[0].lengths)
    whole = RequestBatch.of([Inputs.stack(rows, [], [], bags)])
    return [whole.part(start, start + BATCH_ROWS) for start in range(0, rows, BATCH_ROWS)]


def time_on_cpu(clusters: Clusters, lookups: Sequence[PooledFeature], held_out: Mapping[int, Bags]) -> Timing:
    """Times the pooling of held-out bags with and without one coder's cache.

    `lookups` read that coder's tables, which must have their sums. `held_out` has the bags, by sparse
    feature.
    """
    lookups = [lookup for lookup in lookups if lookup.feature in held_out]
    features = sorted({lookup.feature for lookup in lookups})
    pooling = Pooling([lookup._replace(feature=features.index(lookup.feature)) for lookup in lookups])
    batches = in_batches([held_out[n] for n in features])
    out = np.empty((BATCH_ROWS, pooling.width), np.float32)

    def pool(is_cached: bool) -> None:
        for batch in batches:
            bags = tuple(Bags(indices.copy(), offsets) for indices, offsets in batch.bags)
            for some in bags if is_cached else ():
                clusters.rewrite_in_place(*some, PADDING)
            pooling.prepare(batch._replace(bags=bags)).fill(out, 0)

    without, with_cache = in_turns(lambda is_cached: partial(pool, is_cached))
    return Timing.of(without, with_cache, sum(len(held_out[feature].indices) for feature in features))
