"""Fitting disjoint clusters under a budget, by simulated annealing over the co-occurrence graph.

A bag reads one row for each cluster that it touches, so a cluster's reads are the union of its members' bags.
Each move is judged by the reads that it saves, counted exactly in bit sets, less a price for each sum that it
adds. The price rises and falls so that the budget is just spent.
"""

import math

import numpy as np

from ctrflow.cache.bags import ItemSets
from ctrflow.cache.bits import count_bits
from ctrflow.cache.clusters import MAX_CLUSTER, Clusters
from ctrflow.cache.cooccurrence import neighbours
from ctrflow.jit import jit
from ctrflow.pointers import pointer, prefetch

# Effort is counted in words of bit sets, not in seconds, so the same bags give the same clusters anywhere.
MIN_WORK, WORK_PER_ID, MAX_WORK, MAX_SWEEPS = 2e9, 1000, 1.6e10, 500
PROPOSALS = 4  # neighbouring clusters that an item looks at in one visit
MIN_PRICE = 0.3  # reads that a sum must save, however large the budget
SLACK = 0.02  # the share of the budget that is kept free, to leave room for moves
COOLED = 0.93  # the progress from which no losing move is made, and the slack is filled
_PRICE_INTERVAL = 32  # visits between two changes of the price
_STAY, _LEAVE, _JOIN, _SWAP, _REPLACE, _MERGE = range(6)


class Annealer:
    """Fits clusters to some bags. It builds their graph and bit sets once, for any number of budgets."""

    def __init__(self, sets: ItemSets) -> None:
        postings = sets.postings()
        self._ids, self._counts, self._bags = sets.ids, np.diff(postings.starts), len(sets.offsets) - 1
        self._graph = neighbours(sets, postings)
        self._words = _as_words(*postings)
        self._work = min(max(MIN_WORK, WORK_PER_ID * len(sets.items)), MAX_WORK)

    def clusters(self, rows: int, sums: int, effort: float = 1.0) -> Clusters:
        """Clusters that store at most `sums` sums, for a table of `rows` rows.

        `effort` scales the length of the search. Several threads may call this at once.
        """
        count = len(self._ids)
        members, sizes = np.zeros((count, MAX_CLUSTER), np.int32), np.ones(count, np.int64)
        members[:, 0] = np.arange(count)
        degrees = (self._graph >= 0).sum(axis=1)
        if sums and degrees.any():
            order = (rng := np.random.default_rng(0)).permutation(np.flatnonzero(degrees))
            price = max(self._counts[min(sums, count - 1) // 2] / 4, MIN_PRICE)
            visits = max(MAX_SWEEPS * len(order), 20_000)
            scratch = np.zeros((self._bags // 64 + 1, 4), np.int64)
            graph, limits = (self._graph, degrees, self._counts), (effort * self._work, effort * visits)
            _anneal(*self._words, *graph, order, sums, price, *limits, rng, scratch, members, sizes)
        # In the order of their ids, so that a sorted bag reads the sums in order too.
        ids = np.sort(np.where(np.arange(MAX_CLUSTER) < sizes[:, None], self._ids[members], rows)[sizes > 1])
        order = np.argsort(ids[:, 0])
        return Clusters(rows, ids[order][ids[order] < rows], sizes[sizes > 1][order])


@jit(nogil=True)
def _as_words(bags: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each item's bags as a sparse bit set of 64-bit words.

    Item `i` has the words `words[firsts[i] : firsts[i + 1]]`, and `places` gives each word's index in the
    full bit set. Returns `firsts`, `places` and `words`.
    """
    firsts = np.zeros(len(starts), np.int64)
    places, words, used = np.zeros(len(bags), np.int32), np.zeros(len(bags), np.int64), 0
    for item in range(len(starts) - 1):
        for at in range(starts[item], starts[item + 1]):
            if at == starts[item] or bags[at] >> 6 != places[used - 1]:
                places[used] = bags[at] >> 6
                used += 1
            words[used - 1] |= 1 << (bags[at] & 63)
        firsts[item + 1] = used
    return firsts, places, words


@jit(inline="always")
def _sums(size: int) -> int:
    """The number of sums that a cluster of `size` items stores."""
    return (1 << size) - 1 - size


@jit
def _move(item: int, to: int, cluster: np.ndarray, members: np.ndarray, sizes: np.ndarray) -> None:
    """Move `item` from its cluster into the cluster `to`."""
    old = cluster[item]
    sizes[old] -= 1
    for at in range(sizes[old]):
        if members[old, at] == item:
            members[old, at] = members[old, sizes[old]]
    members[to, sizes[to]], cluster[item] = item, to
    sizes[to] += 1


@jit(nogil=True)
def _anneal(
    firsts: np.ndarray,
    word_places: np.ndarray,
    word_values: np.ndarray,
    graph: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    order: np.ndarray,
    budget: int,
    price: float,
    max_work: float,
    max_visits: float,
    rng: np.random.Generator,
    scratch: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Anneal `members` [clusters, MAX_CLUSTER] and `sizes` in place, from one cluster for each item.

    Items are visited in `order`. An item may leave its cluster, or make one of four moves into each of
    PROPOSALS neighbours' clusters: join it, swap with a member, replace a member, who is then alone, or merge
    the two clusters. The best move is made if its gain beats a random threshold, which is negative and rises
    to 0 as the search cools.
    """
    places, words = pointer(word_places.ctypes.data, np.int32), pointer(word_values.ctypes.data, np.int64)
    # Four full bit sets, interleaved: the bags of the item, of the rest of its cluster, and of at least one
    # and at least two members of the other cluster.
    mine, mates = pointer(scratch.ctypes.data, np.int64), pointer(scratch.ctypes.data + 8, np.int64)
    once, twice = pointer(scratch.ctypes.data + 16, np.int64), pointer(scratch.ctypes.data + 24, np.int64)
    cluster, empty = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    proposed = np.zeros(PROPOSALS, np.int64)
    for item in range(len(sizes)):
        cluster[item] = item
    used = work = visits = empties = 0
    progress = 0.0
    while progress < 1:
        item = order[visits % len(order)]
        visits, work = visits + 1, work + 10
        if visits % _PRICE_INTERVAL == 0:
            before, progress = progress, max(work / max_work, visits / max_visits)
            slack = SLACK * budget if progress < COOLED else 0.0
            excess = min(max((used - budget + slack) / (SLACK * budget), -1.0), 1.0)
            price = max(price * math.exp(20 * excess * (progress - before)), MIN_PRICE)
        own, size = cluster[item], sizes[cluster[item]]
        if size == 1 and counts[item] <= price:
            continue
        for number in range(PROPOSALS):
            proposed[number] = cluster[graph[item, int(degrees[item] * rng.random() ** 2)]]
            for at in range(sizes[proposed[number]]):
                first = firsts[members[proposed[number], at]]
                prefetch(word_places.ctypes.data + 4 * first)
                prefetch(word_values.ctypes.data + 8 * first)

        for at in range(size):
            member = members[own, at]
            target = mine if member == item else mates
            for word in range(firsts[member], firsts[member + 1]):
                target[4 * places[word]] |= words[word]
            work += 2 * (firsts[member + 1] - firsts[member])
        saved = 0  # reads that the item saves in its present cluster
        for word in range(firsts[item], firsts[item + 1]):
            saved += count_bits(words[word] & mates[4 * places[word]])
        freed = _sums(size) - _sums(size - 1)
        best = price * max(1 - progress / COOLED, 0.0) * math.log(1 - rng.random())
        move, partner, added = _STAY, item, 0
        if size > 1 and price * freed - saved > best:
            best, move, added = price * freed - saved, _LEAVE, -freed

        for number in range(PROPOSALS):
            other, joined, merged = proposed[number], 0, 0
            work += 30
            if other == own:
                continue
            theirs = sizes[other]
            for at in range(theirs):
                member = members[other, at]
                for word in range(firsts[member], firsts[member + 1]):
                    place, bits = 4 * places[word], words[word]
                    new = bits & ~once[place]
                    twice[place] |= bits ^ new
                    once[place] |= new
                    joined += count_bits(new & mine[place])
                    merged += count_bits(new & (mine[place] | mates[place]))
                work += 4 * (firsts[member + 1] - firsts[member])
            for kind, reads, grown in ((_JOIN, joined - saved, 1), (_MERGE, merged, size)):
                more = _sums(theirs + grown) - _sums(theirs) + _sums(size - grown) - _sums(size)
                if theirs + grown <= MAX_CLUSTER and used + more <= budget and reads - price * more > best:
                    best, move, partner, added = reads - price * more, kind, members[other, 0], more
            for at in range(theirs if theirs + size > 2 else 0):
                member, lost, swapped = members[other, at], 0, 0
                for word in range(firsts[member], firsts[member + 1]):
                    place = 4 * places[word]
                    lost += count_bits(words[word] & (mine[place] | twice[place]))
                    swapped += count_bits(words[word] & mates[place])
                reads = joined - saved - lost  # with the item in this member's place
                if reads + swapped > best:
                    best, move, partner, added = reads + swapped, _SWAP, member, 0
                if size > 1 and reads + price * freed > best:
                    best, move, partner, added = reads + price * freed, _REPLACE, member, -freed
            for at in range(theirs):
                for word in range(firsts[members[other, at]], firsts[members[other, at] + 1]):
                    once[4 * places[word]] = twice[4 * places[word]] = 0
        for at in range(size):
            for word in range(firsts[members[own, at]], firsts[members[own, at] + 1]):
                mine[4 * places[word]] = mates[4 * places[word]] = 0

        used, other = used + added, cluster[partner]
        if move == _SWAP:
            for at in range(MAX_CLUSTER):
                members[own, at] = partner if members[own, at] == item else members[own, at]
                members[other, at] = item if members[other, at] == partner else members[other, at]
            cluster[item], cluster[partner] = other, own
            continue
        if move in (_LEAVE, _REPLACE):
            empties -= 1
            _move(partner, empty[empties], cluster, members, sizes)
        if move in (_JOIN, _REPLACE):
            _move(item, other, cluster, members, sizes)
        while move == _MERGE and sizes[own]:
            _move(members[own, 0], other, cluster, members, sizes)
        if sizes[own] == 0:
            empty[empties] = own
            empties += 1
