"""What a cluster gains from a fast memory, as the annealer reckons it.

A cluster may keep the sum of all its members in the fast memory, for a rent that is counted in reads. The
bags that hold every member then read nothing slow. For an item that is alone, this sum is its own row, so hot
rows and hot sums follow one rule. A cluster's other sums are taken to be cold.
"""

import numpy as np

from ctrflow.cache.bits import BitSets, count_bits
from ctrflow.jit import jit


@jit
def hot_gain(bits: BitSets, items: np.ndarray, mask: int, rent: float) -> float:
    """The slow reads that a cluster saves by keeping its full sum hot, less the rent, or 0 if that loses.

    The cluster's members are those of `items` whose positions are set in `mask`, which must not be 0.
    """
    firsts, places, words, counts = bits
    lowest = count_bits((mask & -mask) - 1)
    if mask == 1 << lowest:
        return max(counts[items[lowest]] - rent, 0.0)
    cursors, shared = firsts[items], 0
    for word in range(firsts[items[lowest]], firsts[items[lowest] + 1]):
        common = words[word]
        for at in range(lowest + 1, len(items)):
            if common and mask >> at & 1:
                cursor, stop = cursors[at], firsts[items[at] + 1]
                while cursor < stop and places[cursor] < places[word]:
                    cursor += 1
                cursors[at] = cursor
                common &= words[cursor] if cursor < stop and places[cursor] == places[word] else 0
        shared += count_bits(common)
    return max(shared - rent, 0.0)


@jit
def count_hot(bits: BitSets, members: np.ndarray, sizes: np.ndarray, rent: float) -> int:
    """The number of clusters, lone items included, that gain by paying the rent."""
    count = 0
    for cluster in range(len(sizes)):
        is_busy = sizes[cluster] > 0
        for at in range(sizes[cluster]):
            is_busy = is_busy and bits.counts[members[cluster, at]] > rent
        if is_busy:
            count += hot_gain(bits, members[cluster, : sizes[cluster]], (1 << sizes[cluster]) - 1, rent) > 0
    return count
