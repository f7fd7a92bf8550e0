"""Clustering items that share bags, by greedy merging.

A cluster of k items stores 2^k - 1 - k sums, and lets a bag read one row for all of its members. Merging
clusters of a and b items therefore costs (2^a - 1)(2^b - 1) rows, and saves one read in every bag that
touches both. That count is the edge between them in the co-occurrence graph. The graph is never stored:
a cluster's edges are counted from its posting list when they are needed.
"""

import heapq

import numba
import numpy as np

MAX_CLUSTER = 8
MIN_SAVING = 2  # items that met once have shown no habit


@numba.njit(cache=True)
def merge_clusters(indices: np.ndarray, offsets: np.ndarray, rows: int, spare_rows: int) -> np.ndarray:
    """Each item's cluster, named by one of its members. Bags must hold no repeats."""
    bags = _posting_lists(indices, offsets, rows)
    cluster = np.arange(rows).astype(np.int32)
    next_member = np.full(rows, -1, np.int32)
    size = np.ones(rows, np.int64)
    counted_in, shared = np.full(rows, -1, np.int64), np.zeros(rows, np.int64)
    scratch = (counted_in, shared, np.empty(rows, np.int32), np.zeros(1, np.int64))

    # Entries are (-saving per row, cluster, its size, partner, partner's size). A merge never raises another
    # cluster's best ratio, so a stale entry is an upper bound and can wait until it reaches the top.
    # Each item starts with the bound that its own count gives, and no partner.
    heap = [(-float(len(bags[item])), item, 1, item, -1) for item in range(rows)]
    heapq.heapify(heap)
    while heap and spare_rows > 0:
        _, a, size_a, b, size_b = heapq.heappop(heap)
        if size[a] != size_a or len(bags[a]) < MIN_SAVING:
            continue
        if size[b] == size_b and _cost(size_a, size_b) <= spare_rows:
            spare_rows -= _cost(size_a, size_b)
            member = b
            while member >= 0:
                cluster[member], last, member = a, member, next_member[member]
            next_member[last], next_member[a] = next_member[a], b
            size[a], size[b] = size_a + size_b, 0
            bags[a], bags[b] = np.unique(np.concatenate((bags[a], bags[b]))), np.empty(0, np.int64)
        ratio, b = _best_partner(a, bags[a], indices, offsets, cluster, size, spare_rows, scratch)
        if b >= 0:
            heapq.heappush(heap, (-ratio, a, size[a], b, size[b]))
    return cluster


@numba.njit(cache=True)
def _cost(a: int, b: int) -> int:
    return ((1 << a) - 1) * ((1 << b) - 1)


@numba.njit(cache=True)
def _best_partner(
    a: int,
    bags: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
    cluster: np.ndarray,
    size: np.ndarray,
    spare_rows: int,
    scratch: tuple[np.ndarray, ...],
) -> tuple[float, int]:
    counted_in, shared, neighbours, visit = scratch
    found = 0
    for bag in bags:
        visit[0] += 1
        for at in range(offsets[bag], offsets[bag + 1]):
            other = cluster[indices[at]]
            if counted_in[other] != visit[0]:  # a bag counts once, however many members it holds
                counted_in[other] = visit[0]
                if shared[other] == 0:
                    neighbours[found] = other
                    found += 1
                shared[other] += 1
    best_ratio, best = 0.0, -1
    for other in neighbours[:found]:
        cost = _cost(size[a], size[other])
        fits = other != a and size[a] + size[other] <= MAX_CLUSTER and cost <= spare_rows
        if fits and shared[other] >= MIN_SAVING and shared[other] / cost > best_ratio:
            best_ratio, best = shared[other] / cost, other
        shared[other] = 0
    return best_ratio, best


@numba.njit(cache=True)
def _posting_lists(indices: np.ndarray, offsets: np.ndarray, rows: int) -> list[np.ndarray]:
    starts = np.zeros(rows + 1, np.int64)
    for item in indices:
        starts[item + 1] += 1
    starts = np.cumsum(starts)
    filled, postings = starts.copy(), np.empty(len(indices), np.int64)
    for bag in range(len(offsets) - 1):
        for item in indices[offsets[bag] : offsets[bag + 1]]:
            postings[filled[item]] = bag
            filled[item] += 1
    return [postings[starts[item] : starts[item + 1]] for item in range(rows)]
