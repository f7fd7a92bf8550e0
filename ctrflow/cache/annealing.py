"""Fitting disjoint clusters under a budget, by simulated annealing over the co-occurrence graph.

A bag reads one row for each cluster that it touches, so a cluster's reads are the union of its members' bags.
Each move is judged by the reads that it saves, counted exactly in bit sets, less a price for each sum that it
adds. The price rises and falls so that the budget is just spent.

Where a fast memory holds some rows, only the other reads count. A cluster then also gets its `hot_gain`, at a
rent that rises and falls so that the fast memory is just filled. So the search itself decides which items are
hot and alone, and they spend no sums.
"""

import math

import numpy as np

from ctrflow.cache.bags import ItemSets
from ctrflow.cache.bits import BitSets, bit_sets, count_bits
from ctrflow.cache.clusters import MAX_CLUSTER, Clusters
from ctrflow.cache.cooccurrence import neighbours
from ctrflow.cache.hot_sums import count_hot, hot_gain
from ctrflow.jit import jit
from ctrflow.pointers import pointer, prefetch

# Effort is counted in words of bit sets, not in seconds, so the same bags give the same clusters anywhere.
MIN_WORK, WORK_PER_ID, MAX_WORK, MAX_SWEEPS = 2e9, 1000, 1.6e10, 500
PROPOSALS = 4  # neighbouring clusters that an item looks at in one visit
MIN_PRICE = 0.3  # reads that a sum must save, however large the budget
SLACK = 0.02  # the share of the budget that is kept free, to leave room for moves
COOLED = 0.93  # the progress from which no losing move is made, and the slack is filled
_PRICE_INTERVAL = 32  # visits between two changes of the price
FIRST_RENT = 0.8  # as a share of the reads of the commonest item that the fast memory has no room for
_RENT_STEP = 0.005  # the progress between two changes of the rent
_STAY, _LEAVE, _JOIN, _SWAP, _REPLACE, _MERGE = range(6)


class Annealer:
    """Fits clusters to some bags. It builds their graph and bit sets once, for any number of budgets."""

    def __init__(self, sets: ItemSets) -> None:
        postings = sets.postings()
        self._ids, self._bags = sets.ids, len(sets.offsets) - 1
        self._graph = neighbours(sets, postings)
        self._bits = bit_sets(*postings)
        self._work = min(max(MIN_WORK, WORK_PER_ID * len(sets.items)), MAX_WORK)

    def clusters(self, rows: int, sums: int, effort: float = 1.0, hot: int = 0) -> Clusters:
        """Clusters that store at most `sums` sums, for a table of `rows` rows.

        `effort` scales the length of the search. `hot` is the number of rows and sums that a fast memory will
        hold, whose reads are free. Several threads may call this at once.
        """
        count, counts = len(self._ids), self._bits.counts
        members, sizes = np.zeros((count, MAX_CLUSTER), np.int32), np.ones(count, np.int64)
        members[:, 0] = np.arange(count)
        degrees = (self._graph >= 0).sum(axis=1)
        if sums and degrees.any():
            order = (rng := np.random.default_rng(0)).permutation(np.flatnonzero(degrees))
            price = max(counts[min(hot + min(sums, count - 1) // 2, count - 1)] / 4, MIN_PRICE)
            rent = FIRST_RENT * counts[min(hot, count - 1)] if hot else math.inf
            visits = max(MAX_SWEEPS * len(order), 20_000)
            scratch = np.zeros((self._bags // 64 + 1, 4), np.int64)
            graph, limits = (self._graph, degrees, order), (effort * self._work, effort * visits)
            _anneal(self._bits, *graph, sums, price, hot, rent, *limits, rng, scratch, members, sizes)
        # In the order of their ids, so that a sorted bag reads the sums in order too.
        ids = np.sort(np.where(np.arange(MAX_CLUSTER) < sizes[:, None], self._ids[members], rows)[sizes > 1])
        order = np.argsort(ids[:, 0])
        return Clusters(rows, ids[order][ids[order] < rows], sizes[sizes > 1][order])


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
    items: BitSets,
    graph: np.ndarray,
    degrees: np.ndarray,
    order: np.ndarray,
    budget: int,
    price: float,
    hot: int,
    rent: float,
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
    firsts, word_places, word_values, counts = items
    places, words = pointer(word_places.ctypes.data, np.int32), pointer(word_values.ctypes.data, np.int64)
    # Four full bit sets, interleaved: the bags of the item, of the rest of its cluster, and of at least one
    # and at least two members of the other cluster.
    mine, mates = pointer(scratch.ctypes.data, np.int64), pointer(scratch.ctypes.data + 8, np.int64)
    once, twice = pointer(scratch.ctypes.data + 16, np.int64), pointer(scratch.ctypes.data + 24, np.int64)
    cluster, empty = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    proposed = np.zeros(PROPOSALS, np.int64)
    # The members of the item's cluster, and from MAX_CLUSTER on those of the other. A cluster that a move
    # would make is a mask over them. Only a cluster of busy members, whose reads exceed the rent, can be hot.
    both = np.zeros(2 * MAX_CLUSTER, np.int32)

    def gain(mask: int, busy: int) -> float:
        return hot_gain(items, both, mask, rent) if mask and mask & busy == mask else 0.0

    for item in range(len(sizes)):
        cluster[item] = item
    used = work = visits = empties = 0
    progress = rent_set = 0.0
    while progress < 1:
        item = order[visits % len(order)]
        visits, work = visits + 1, work + 10
        if visits % _PRICE_INTERVAL == 0:
            before, progress = progress, max(work / max_work, visits / max_visits)
            slack = SLACK * budget if progress < COOLED else 0.0
            excess = min(max((used - budget + slack) / (SLACK * budget), -1.0), 1.0)
            price = max(price * math.exp(20 * excess * (progress - before)), MIN_PRICE)
            if hot and progress > rent_set + _RENT_STEP:
                excess = min(10 * (count_hot(items, members, sizes, rent) / hot - 1), 1.0)
                rent, rent_set = rent * math.exp(20 * max(excess, -1.0) * (progress - rent_set)), progress
        own, size = cluster[item], sizes[cluster[item]]
        if size == 1 and counts[item] <= price:
            continue
        for number in range(PROPOSALS):
            proposed[number] = cluster[graph[item, int(degrees[item] * rng.random() ** 2)]]
            for at in range(sizes[proposed[number]]):
                first = firsts[members[proposed[number], at]]
                prefetch(word_places.ctypes.data + 4 * first)
                prefetch(word_values.ctypes.data + 8 * first)

        me = rest = own_busy = 0  # masks over `both`: the item, its mates, and the busy among them all
        for at in range(size):
            both[at] = member = members[own, at]
            me, rest = (1 << at, rest) if member == item else (me, rest | 1 << at)
            own_busy |= (counts[member] > rent) << at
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
        own_gain, rest_gain = gain(me | rest, own_busy), gain(rest, own_busy)
        reads = gain(me, own_busy) + rest_gain - own_gain - saved
        if size > 1 and reads + price * freed > best:
            best, move, added = reads + price * freed, _LEAVE, -freed

        for number in range(PROPOSALS):
            other, joined, merged = proposed[number], 0, 0
            work += 30
            if other == own:
                continue
            theirs, busy = sizes[other], own_busy
            for at in range(theirs):
                both[MAX_CLUSTER + at] = member = members[other, at]
                busy |= (counts[member] > rent) << (MAX_CLUSTER + at)
                for word in range(firsts[member], firsts[member + 1]):
                    place, bits = 4 * places[word], words[word]
                    new = bits & ~once[place]
                    twice[place] |= bits ^ new
                    once[place] |= new
                    joined += count_bits(new & mine[place])
                    merged += count_bits(new & (mine[place] | mates[place]))
                work += 4 * (firsts[member + 1] - firsts[member])
            them = ((1 << theirs) - 1) << MAX_CLUSTER
            present = own_gain + gain(them, busy)
            by_joining = joined - saved + rest_gain + gain(them | me, busy) - present
            by_merging = merged + gain(them | me | rest, busy) - present
            for kind, reads, grown in ((_JOIN, by_joining, 1), (_MERGE, by_merging, size)):
                more = _sums(theirs + grown) - _sums(theirs) + _sums(size - grown) - _sums(size)
                if theirs + grown <= MAX_CLUSTER and used + more <= budget and reads - price * more > best:
                    best, move, partner, added = reads - price * more, kind, members[other, 0], more
            for at in range(theirs if theirs + size > 2 else 0):
                member, lost, swapped = members[other, at], 0, 0
                for word in range(firsts[member], firsts[member + 1]):
                    place = 4 * places[word]
                    lost += count_bits(words[word] & (mine[place] | twice[place]))
                    swapped += count_bits(words[word] & mates[place])
                it = 1 << (MAX_CLUSTER + at)
                # The reads that are saved with the item in this member's place.
                reads = joined - saved - lost + gain(them ^ it | me, busy) - present
                by_swapping = reads + swapped + gain(rest | it, busy)
                if by_swapping > best:
                    best, move, partner, added = by_swapping, _SWAP, member, 0
                by_replacing = reads + rest_gain + gain(it, busy) + price * freed
                if size > 1 and by_replacing > best:
                    best, move, partner, added = by_replacing, _REPLACE, member, -freed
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
