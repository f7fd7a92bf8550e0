"""Data augmentation for bags, so that a fit on few of them does not overfit.

Two similar bags keep the items that they share, and deal out the rest at random. This is the curveball trade
of graph randomisation. Each item stays as common as it was, and each bag as long.
"""

import numpy as np

from ctrflow.cache.bags import ItemSets
from ctrflow.jit import jit

TRADES = 2  # rounds of trading that make one copy from the real bags
CANDIDATES = 4  # a bag trades with the most similar of this many, each of which shares an item with it


def blend(sets: ItemSets, copies: int) -> ItemSets:
    """The real bags, followed by `copies - 1` copies in which similar bags have traded items."""
    parts, bags = [sets.items], len(sets.lengths)
    rarity = np.log(bags / np.maximum(np.diff(sets.postings().starts), 1))
    norms = np.sqrt(np.diff(np.append(0, np.cumsum(rarity[sets.items]))[sets.offsets]).clip(1e-9))
    rng = np.random.default_rng(0)
    for _ in range(copies - 1):
        copy = sets._replace(items=sets.items.copy())
        for _ in range(TRADES):
            order = rng.permutation(np.flatnonzero(sets.lengths))
            _trade(copy.items, copy.offsets, *copy.postings(), rarity, norms, order, rng)
        parts.append(copy.items)
    return ItemSets(np.concatenate(parts), np.append(0, np.cumsum(np.tile(sets.lengths, copies))), sets.ids)


@jit(nogil=True)
def _trade(
    items: np.ndarray,
    offsets: np.ndarray,
    bags: np.ndarray,
    starts: np.ndarray,
    rarity: np.ndarray,
    norms: np.ndarray,
    order: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Let each bag trade at most once, in place.

    Two bags' similarity is the summed `rarity` (inverse document frequency) of their shared items, divided by
    the candidate's norm.
    """
    has_traded, owner = np.zeros(len(norms), np.int32), np.zeros(len(rarity), np.int64)
    pool = np.zeros(len(items), np.int64)  # the places of the items that are dealt out
    for bag in order:
        if has_traded[bag]:
            continue
        start, stop, own, shared = offsets[bag], offsets[bag + 1], 2 * bag + 1, 2 * bag + 2
        for at in range(start, stop):
            owner[items[at]] = own
        partner, best, seen = -1, -1.0, 0
        for _ in range(4 * CANDIDATES):
            item = items[start + int(rng.random() * (stop - start))]
            candidate = bags[starts[item] + int(rng.random() * (starts[item + 1] - starts[item]))]
            if candidate != bag and not has_traded[candidate] and seen < CANDIDATES:
                similarity, seen = 0.0, seen + 1
                for at in range(offsets[candidate], offsets[candidate + 1]):
                    similarity += rarity[items[at]] * (owner[items[at]] == own)
                if similarity / norms[candidate] > best:
                    partner, best = candidate, similarity / norms[candidate]
        if partner < 0:
            continue
        has_traded[bag], has_traded[partner], count = 1, 1, 0
        for at in range(offsets[partner], offsets[partner + 1]):
            if owner[items[at]] == own:
                owner[items[at]] = shared
            else:
                pool[count], count = at, count + 1
        for at in range(start, stop):
            if owner[items[at]] == own:
                pool[count], count = at, count + 1
        for last in range(1, count):
            here, there = pool[last], pool[int(rng.random() * (last + 1))]
            items[here], items[there] = items[there], items[here]
