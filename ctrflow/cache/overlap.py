"""Sums that may share items. A bag finds those that it contains in a trie, and packs them greedily."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ctrflow.cache.bags import ItemSets
from ctrflow.cache.pairing import merge_pairs
from ctrflow.jit import jit
from ctrflow.threads import cores, in_threads

SURPLUS = 2  # this many times the budget is grown before pruning
PRUNING_SCHEDULE = (1.6, 1.35, 1.2, 1.1, 1.04, 1.0)  # multiples of the budget that each round keeps
USE_WEIGHT = 0.1  # a sum that others can stand in for is still worth this much for each use


class Overlap:
    """Sums that may share items, and the rewriting of bags to read them. Sum `n` has the id `rows + n`."""

    def __init__(self, rows: int, ids: np.ndarray, terms: np.ndarray) -> None:
        """`terms` [sums, width] holds each sum's items, padded with -1. `ids` are the items' rows."""
        terms = -np.sort(-terms, axis=1)  # the rarest first, so that few paths are open to a bag
        count, nodes, edges = len(ids), terms[:, 0].astype(np.int64), [np.empty(0, np.int64)]
        for column in terms.T[1:]:
            keys, found = np.unique((nodes * count + column)[column >= 0], return_inverse=True)
            nodes[column >= 0] = count + sum(map(len, edges)) + found
            edges.append(keys)
        parents, labels = np.divmod(np.concatenate(edges), max(count, 1))  # edge e leads to node count + e
        ends, distinct = np.unique(nodes, return_index=True)
        sum_at = np.full(count + len(labels), -1, np.int32)
        sum_at[ends] = np.arange(len(ends))
        self.rows, self.sums, self._ids, self._terms = rows, len(ends), ids, terms[distinct]
        self._sizes = (self._terms >= 0).sum(axis=1)
        first_edge = np.searchsorted(parents, np.arange(len(sum_at) + 1)).astype(np.int32)
        first_term = np.append(0, np.cumsum(self._sizes))
        self._trie = first_edge, labels.astype(np.int32), sum_at, first_term, self._terms[self._terms >= 0]
        self._item_of = np.full(rows, -1, np.int32)
        self._item_of[ids] = np.arange(count)

    @classmethod
    def grown(cls, sets: ItemSets, rows: int, sums: int) -> "Overlap":
        """Fit at most `sums` sums quickly, by merging the commonest pairs, with no pruning."""
        return cls(rows, sets.ids, merge_pairs(sets, sums, min_bags=1))

    @classmethod
    def pruned(cls, sets: ItemSets, rows: int, sums: int) -> "Overlap":
        """Grow too many sums, then drop, a few at a time, those whose loss costs the fewest reads."""
        overlap = cls.grown(sets, rows, SURPLUS * sums)
        for kept in (int(share * sums) for share in PRUNING_SCHEDULE):
            if overlap.sums > kept:
                best = np.argsort(-overlap._values(sets), kind="stable")[:kept]
                overlap = cls(rows, sets.ids, overlap._terms[best])
        return overlap

    def terms(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sums in groups of one size: their numbers [n], and the ids that they add [n, size]."""
        for size in np.unique(self._sizes):
            numbers = np.flatnonzero(self._sizes == size)
            yield numbers, self._ids[self._terms[numbers, :size]]

    def rewrite(self, indices: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewrite valid int32 bags to read sums where they can. Returns the new ids and offsets."""
        out, items = indices.copy(), self._item_of[indices]
        ends = _pack(items, offsets, *self._trie, self.rows, out, np.zeros(0, np.int64))
        return out[: ends[-1]], ends

    def _values(self, sets: ItemSets) -> np.ndarray:
        """[sums]: the reads that would be lost without each sum, plus USE_WEIGHT for each of its uses."""

        def of_part(ends: tuple[int, int]) -> np.ndarray:
            offsets, counts = sets.offsets[ends[0] : ends[1] + 1], np.zeros(2 * self.sums, np.int64)
            _pack(sets.items, offsets, *self._trie, self.rows, np.zeros(0, np.int32), counts)
            return counts

        parts = pairwise(np.linspace(0, len(sets.lengths), cores() + 1).astype(int).tolist())
        uses, losses = np.sum(list(in_threads(of_part, parts)), axis=0).reshape(2, -1)
        return np.asarray(losses + USE_WEIGHT * uses)


@jit(nogil=True)
def _pack(
    items: np.ndarray,
    offsets: np.ndarray,
    first_edge: np.ndarray,
    labels: np.ndarray,
    sum_at: np.ndarray,
    first_term: np.ndarray,
    terms: np.ndarray,
    rows: int,
    ids: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Choose disjoint sums for each bag, greedily: first those that block the fewest others per saved read.

    Given `ids`, this rewrites them in place, and returns their new offsets. Given `counts` [2 * sums], it
    adds up each sum's uses, and then the reads that would be lost without it. Pass the other array empty.
    """
    count, sums = len(sum_at) - len(labels), len(first_term) - 1
    seen, claims, taken = np.zeros(count, np.int32), np.empty(count, np.int32), np.zeros(count, np.int64)
    stack, found, chosen = np.empty(len(sum_at), np.int32), np.empty(sums, np.int64), np.empty(sums, np.int32)
    ends, turn = np.zeros(len(offsets), np.int64), 0
    for bag in range(len(offsets) - 1):
        depth = candidates = 0
        for at in range(offsets[bag], offsets[bag + 1]):
            item = items[at]
            if item >= 0 and seen[item] <= bag:
                seen[item], claims[item], stack[depth], depth = bag + 1, 0, item, depth + 1
        while depth:
            node, depth = stack[depth - 1], depth - 1
            if sum_at[node] >= 0:
                found[candidates], candidates = sum_at[node], candidates + 1
                for at in range(first_term[sum_at[node]], first_term[sum_at[node] + 1]):
                    claims[terms[at]] += 1
            for edge in range(np.uint32(first_edge[node]), np.uint32(first_edge[node + 1])):
                if seen[np.uint32(labels[edge])] > bag:
                    stack[depth], depth = count + edge, depth + 1
        for place in range(candidates):
            start, stop, blocked = first_term[found[place]], first_term[found[place] + 1], 0
            for at in range(start, stop):
                blocked += claims[terms[at]]
            found[place] |= min(256 * blocked // (stop - start - 1), 1 << 30) << 32
        found[:candidates].sort()

        packed = saved = 0
        for without in range(-1, candidates):  # the packing itself, then again without each of its sums
            if without >= (packed if len(counts) else 0):
                break
            turn, reads = turn + 1, 0
            for place in range(candidates):
                number = found[place] & 0xFFFFFFFF
                start, stop = first_term[number], first_term[number + 1]
                is_free = without < 0 or number != chosen[without]
                for at in range(np.uint64(start), np.uint64(stop)):
                    is_free &= taken[np.uint32(terms[at])] != turn
                if is_free:
                    for at in range(np.uint64(start), np.uint64(stop)):
                        taken[np.uint32(terms[at])] = turn
                    reads += stop - start - 1
                    if without < 0:
                        chosen[packed], packed, saved = number, packed + 1, reads
            if without >= 0:
                counts[chosen[without]] += 1
                counts[sums + chosen[without]] += saved - reads

        if len(ids):
            end = ends[bag]
            for at in range(offsets[bag], offsets[bag + 1]):
                if packed and items[at] >= 0 and taken[items[at]] == turn:
                    taken[items[at]] = 0  # a repeat is read by itself
                else:
                    ids[end], end = ids[at], end + 1
            for place in range(packed):
                ids[end + place] = rows + chosen[place]
            ends[bag + 1] = end + packed
    return ends
