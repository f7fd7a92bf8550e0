"""The co-occurrence graph: for each item, the items that most typically share its bags."""

import numpy as np

from ctrflow.cache.bags import ItemSets, Postings
from ctrflow.jit import jit
from ctrflow.threads import in_threads

NEIGHBOURS = 32
MAX_BAGS = 4096  # of one item. A commoner item's edges are counted in an even sample of its bags
# In a long bag an item meets only those nearest to it in frequency, which are its likely partners. This
# keeps the work linear. The window narrows as the data grows.
MIN_WINDOW, MAX_WINDOW, MEETINGS = 64, 1024, 3_000_000_000
_PARTS = 8  # the items are divided into this many tasks for threads


def neighbours(sets: ItemSets, postings: Postings) -> np.ndarray:
    """[items, NEIGHBOURS] int32: each item's neighbours by falling cosine similarity, padded with -1."""
    window = min(max(MEETINGS // max(len(sets.items), 1), MIN_WINDOW), MAX_WINDOW)
    weights = np.maximum(np.diff(postings.starts), 1).astype(np.float32) ** -0.5
    found = np.full((len(sets.ids), NEIGHBOURS), -1, np.int32)

    def fill(part: int) -> None:
        _find(sets.items, sets.offsets, *postings, weights, window, part, found)

    list(in_threads(fill, range(_PARTS)))
    return found


@jit(nogil=True)
def _find(
    items: np.ndarray,
    offsets: np.ndarray,
    bags: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    window: int,
    part: int,
    found: np.ndarray,
) -> None:
    """Fill the rows of `found` for every _PARTS-th item from `part`. `weights` is 1 / sqrt(item count)."""
    shared, met = np.zeros(len(found), np.int32), np.zeros(len(found) + 1, np.int32)
    scores = np.zeros(NEIGHBOURS, np.float32)
    for item in range(part, len(found), _PARTS):
        count = 0
        for at in range(starts[item], starts[item + 1], (starts[item + 1] - starts[item]) // MAX_BAGS + 1):
            start, stop = offsets[bags[at]], offsets[bags[at] + 1]
            if stop - start > window:
                low, high = start, stop
                while high - low > 1:
                    middle = (low + high) >> 1
                    low, high = (middle, high) if items[middle] <= item else (low, middle)
                start = min(max(low - window // 2, start), stop - window)
                stop = start + window
            for place in range(np.uint64(start), np.uint64(stop)):
                other = np.uint32(items[place])
                met[np.uint64(count)] = other
                count += shared[other] == 0
                shared[other] += 1
        for rank in range(NEIGHBOURS):
            scores[rank] = 0
        for place in range(count):
            other = met[place]
            score = (shared[other] - 0.5) * weights[other]  # discounted, as one meeting may be chance
            shared[other], rank = 0, NEIGHBOURS - 1
            if other != item and score > scores[rank]:
                while rank and score > scores[rank - 1]:
                    scores[rank], found[item, rank] = scores[rank - 1], found[item, rank - 1]
                    rank -= 1
                scores[rank], found[item, rank] = score, other
