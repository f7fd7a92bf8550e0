"""Candidates for overlapping sums, in the manner of byte-pair encoding.

The two tokens that share the most bags become one token in those bags, again and again. A token is an item
or a pair of tokens. Each pair is found from its rarer side, so the commonest items are seldom scanned.
"""

import heapq

import numpy as np

from ctrflow.cache.bags import ItemSets
from ctrflow.jit import jit

MAX_TERMS = 12  # in one sum
NEARLY = 0.8  # a pair this close to the best that is possible is taken without looking further
MAX_WORK = 4e9  # the search stops after scanning this many tokens


def merge_pairs(sets: ItemSets, most: int, min_bags: int) -> np.ndarray:
    """Make up to `most` new tokens, each from a pair that shares at least `min_bags` bags.

    Returns [new tokens, MAX_TERMS] int32: the items of each, padded with -1.
    """
    bags, starts = sets.postings()
    count, most = len(sets.ids), min(most, len(sets.items))
    terms = np.full((count + most, MAX_TERMS), -1, np.int32)
    terms[:count, 0] = np.arange(count)
    spans = np.zeros((count + most, 2), np.int64)
    spans[:count] = np.stack([starts[:-1], starts[1:]], axis=1)
    room = np.zeros(2 * len(bags), np.int32)  # a new token's bag takes two tokens' place, so this is enough
    room[: len(bags)] = bags
    del bags
    tokens = _merge_pairs(
        sets.items.copy(), sets.offsets, sets.offsets[1:].copy(), room, spans, count, min_bags, terms
    )
    return terms[count:tokens]


@jit(nogil=True)
def _merge_pairs(
    items: np.ndarray,
    offsets: np.ndarray,
    ends: np.ndarray,
    bags: np.ndarray,
    spans: np.ndarray,
    tokens: int,
    min_bags: int,
    terms: np.ndarray,
) -> int:
    """Append new tokens to `terms`, from row `tokens` on. Returns the number of tokens in all.

    `bags[slice(*spans[token])]` are the bags that hold a token. The list may be stale after a merge, and is
    corrected when the token is next scanned.
    """
    shared, met = np.zeros(len(spans), np.int32), np.zeros(len(spans) + 1, np.int32)
    sizes, ranks = np.zeros(len(spans), np.int32), np.zeros(len(spans), np.int64)
    # An entry is -(upper bound on the token's best pair << 32 | token). A merge never raises such a bound.
    heap = [0]
    for token in range(tokens):
        sizes[token], ranks[token] = 1, (spans[token, 1] - spans[token, 0]) << 32 | token
        heapq.heappush(heap, -ranks[token])
    filled, work = len(items), 0
    while tokens < len(spans) and -heap[0] >> 32 >= min_bags and work < MAX_WORK:
        token, count = -heapq.heappop(heap) & 0xFFFFFFFF, 0
        kept = spans[token, 0]
        for at in range(spans[token, 0], spans[token, 1]):
            start, stop, is_there = np.uint64(offsets[bags[at]]), np.uint64(ends[bags[at]]), False
            work += 30 + ends[bags[at]] - offsets[bags[at]]
            for place in range(start, stop):
                is_there |= items[place] == token
            if is_there:
                bags[kept], kept = bags[at], kept + 1
                for place in range(start, stop):
                    other = np.uint32(items[place])
                    met[np.uint64(count)] = other
                    count += shared[other] == 0
                    shared[other] += 1
        spans[token, 1], partner, best, second = kept, token, 0, 0
        for at in range(count):
            other, times = met[at], shared[met[at]]
            shared[other] = 0
            if times >= second and ranks[other] > ranks[token] and sizes[other] + sizes[token] <= MAX_TERMS:
                if times > best or (times == best and ranks[other] > ranks[partner]):
                    partner, best, second = other, times, best
                else:
                    second = times
        if best < max(min_bags, NEARLY * (-heap[0] >> 32)):
            heapq.heappush(heap, -(best << 32 | token))
            continue

        spans[tokens, 0] = filled
        for at in range(spans[token, 0], kept):
            bag, mine, theirs = bags[at], -1, -1
            for place in range(offsets[bag], ends[bag]):
                mine = place if items[place] == token else mine
                theirs = place if items[place] == partner else theirs
            if theirs >= 0:
                items[mine], ends[bag], bags[filled] = tokens, ends[bag] - 1, bag
                items[theirs], filled = items[ends[bag]], filled + 1
        spans[tokens, 1], ranks[tokens] = filled, best << 32 | tokens
        for part in (token, np.int64(partner)):
            for at in range(sizes[part]):
                terms[tokens, sizes[tokens] + at] = terms[part, at]
            sizes[tokens] += sizes[part]
        heapq.heappush(heap, -ranks[tokens])
        heapq.heappush(heap, -(second << 32 | token))
        tokens += 1
    return tokens
