"""Choosing between disjoint clusters and overlapping sums, by a quick trial of each on held-out bags."""

from collections.abc import Callable

import numpy as np

from ctrflow.cache.annealing import Annealer
from ctrflow.cache.bags import ItemSets
from ctrflow.cache.blending import blend
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.overlap import Overlap
from ctrflow.threads import in_threads

HELD_OUT, MIN_TRIAL_BAGS = 0.125, 64
TRIAL_EFFORT = 0.25
ADVANTAGE = 1.03  # overlapping sums are slower to rewrite with, so they must save this much more
# Their fit is quadratic in a bag's length, so long bags are cut to LONGEST, and many are sampled to MAX_COST.
LONGEST, MAX_COST = 256, 6e8
# A small set of bags is augmented by `blend`, up to these limits.
MAX_COPIES, BLENDED_IDS, BLENDED_COST = 32, 2e6, 1e8


def fit_best_scheme(sets: ItemSets, rows: int, sums: int) -> Clusters | Overlap:
    """Fit at most `sums` sums to all the bags, by the scheme that saves more reads on held-out bags."""
    is_held_out = np.random.default_rng(0).random(len(sets.lengths)) < HELD_OUT
    if len(is_held_out) < MIN_TRIAL_BAGS or not sums or not sets.lengths[~is_held_out].any():
        return Annealer(sets).clusters(rows, sums)
    copies = _best_copies(sets.where(~is_held_out), sets.where(is_held_out), rows, sums)
    if copies is None:
        return Annealer(sets).clusters(rows, sums)
    return Overlap.pruned(_for_overlap(sets, copies), rows, sums)


def _best_copies(train: ItemSets, held_out: ItemSets, rows: int, sums: int) -> int | None:
    """The number of blended copies with which overlapping sums do best, or None if clusters do better."""
    room = min(BLENDED_IDS / max(len(train.items), 1), BLENDED_COST / _overlap_cost(train), MAX_COPIES)
    trials: dict[int | None, Callable[[], Clusters | Overlap]] = {
        None: lambda: Annealer(train).clusters(rows, sums, TRIAL_EFFORT),
        1: lambda: Overlap.grown(_for_overlap(train, 1), rows, sums),
    }
    if room >= 2:
        trials[int(room)] = lambda: Overlap.grown(_for_overlap(train, int(room)), rows, sums)
    indices = held_out.ids[held_out.items]

    def saved(copies: int | None) -> float:
        reads = len(trials[copies]().rewrite(indices, held_out.offsets)[0])
        return (len(indices) - reads) * (1 if copies else ADVANTAGE)

    savings = dict(zip(trials, in_threads(saved, trials), strict=True))
    return max(savings, key=savings.__getitem__)


def _for_overlap(sets: ItemSets, copies: int) -> ItemSets:
    """The bags to fit overlapping sums on: cut short, and then sampled if many or blended if few."""
    sets = sets.cut(LONGEST)
    if (share := MAX_COST / _overlap_cost(sets)) < 1:
        return sets.where(np.random.default_rng(1).random(len(sets.lengths)) < share)
    return blend(sets, copies) if copies > 1 else sets


def _overlap_cost(sets: ItemSets) -> float:
    """The work of fitting overlapping sums: the bags' squared lengths, plus 30 for each id's cache miss."""
    return float(sets.lengths @ (np.minimum(sets.lengths, LONGEST) + 30)) + 1
