"""Choosing the rows and sums that a small, fast memory holds, so that the fewest reads go to the slow one.

A byte of fast memory has one price for all tables, found by bisection. A row or a sum is held there, or is
hot, if its reads pay that price. A busy cluster spreads its reads over many sums, so it may be cheaper to
dissolve the cluster and hold its members.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.cache.clusters import UNCLUSTERED, Clusters
from ctrflow.jit import jit

LEAST_READ_BYTES = 64  # a narrower row costs as much to fetch
_STEPS = 24


class RowDemand(NamedTuple):
    """How one table is read, and what its rows cost to hold."""

    reads: np.ndarray  # how often each row is read, and then each sum
    clusters: Clusters | None
    hot_bytes: int  # of a row in the fast memory
    cold_bytes: int  # of a row in the slow memory


class Placement(NamedTuple):
    """What the fast memory holds of one table."""

    is_hot: np.ndarray  # for each row, and then each sum
    places: np.ndarray | None  # `Clusters.places`, with the dissolved clusters' members UNCLUSTERED


def reads_on_gpu(clusters: Clusters, indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The ids of the rows and sums that the GPU kernels read for these bags, in no particular order.

    Unlike `Clusters.rewrite`, the kernels leave every copy of a repeated id out of its cluster's sum.
    """
    is_repeated = _repeats(indices, offsets, np.zeros(clusters.rows, np.int32))
    ends = np.append(0, np.cumsum(~is_repeated))[offsets]
    return np.append(clusters.rewrite(indices[~is_repeated], ends)[0], indices[is_repeated])


def cold_reads(
    placement: Placement, clusters: Clusters | None, indices: np.ndarray, offsets: np.ndarray
) -> int:
    """The number of rows and sums that the GPU kernels read from the slow memory, to pool these bags."""
    if clusters:
        placed = Clusters(clusters.rows, clusters.members, clusters.sizes)
        placed.places[:] = placement.places
        indices = reads_on_gpu(placed, indices, offsets)
    return int(np.count_nonzero(~placement.is_hot[indices]))


@jit(nogil=True)
def _repeats(indices: np.ndarray, offsets: np.ndarray, latest: np.ndarray) -> np.ndarray:
    """[ids] bool: whether each id occurs more than once in its bag. `latest` is [rows] of zeros."""
    is_repeated = np.zeros(len(indices), np.bool_)
    for bag in range(len(offsets) - 1):
        for at in range(offsets[bag], offsets[bag + 1]):
            if latest[indices[at]] > offsets[bag]:
                is_repeated[at] = is_repeated[latest[indices[at]] - 1] = True
            latest[indices[at]] = at + 1
    return is_repeated


def place(demands: Sequence[RowDemand], room: float) -> list[Placement]:
    """Choose each table's hot rows and sums, which together take at most `room` bytes."""
    tables = [_Table(demand) for demand in demands]
    low, high = 1e-3, 2.0 * max(table.highest for table in tables)
    for _ in range(_STEPS):
        price = (low * high) ** 0.5
        fits = sum(np.count_nonzero(t.choose(price)[0]) * t.demand.hot_bytes for t in tables) <= room
        low, high = (low, price) if fits else (price, high)
    return [table.placement(high) for table in tables]


class _Table:
    """One table's value of holding each row and sum, for each byte of fast memory."""

    def __init__(self, demand: RowDemand) -> None:
        self.demand, clusters = demand, demand.clusters
        # Among equals the lower id wins, which in a vocabulary is the commoner. Unread sums come last.
        self._values = demand.reads + np.linspace(0.5, 0.1, len(demand.reads), dtype=np.float32)
        if clusters:
            self._values[clusters.rows :] -= 0.09
        self._values *= max(demand.cold_bytes, LEAST_READ_BYTES) / demand.hot_bytes
        self.highest = 256 * float(self._values.max())  # no cluster has more rows and sums

    def choose(self, price: float) -> tuple[np.ndarray, np.ndarray]:
        """At this price, the mask of hot rows and sums, and the members of the dissolved clusters."""
        is_hot, clusters = self._values > price, self.demand.clusters
        if not clusters:
            return is_hot, np.empty(0, np.int32)
        cost = np.minimum(self._values, price)  # of holding it, or of reading it where it is
        as_cluster = np.add.reduceat(cost[clusters.members], clusters.first_member)
        as_cluster += np.add.reduceat(cost[clusters.rows :], clusters.first_sum)
        is_dissolved = clusters.sizes * price < as_cluster * 0.999
        is_hot[clusters.rows :] &= ~is_dissolved.repeat(2**clusters.sizes - 1 - clusters.sizes)
        is_hot[freed := clusters.members[is_dissolved.repeat(clusters.sizes)]] = True
        return is_hot, freed

    def placement(self, price: float) -> Placement:
        is_hot, freed = self.choose(price)
        if not self.demand.clusters:
            return Placement(is_hot, None)
        places = self.demand.clusters.places.copy()
        places[freed] = UNCLUSTERED
        return Placement(is_hot, places)
