"""Fitting clusters for a fast memory that holds some rows and sums."""

import numpy as np

from ctrflow.cache.annealing import Annealer
from ctrflow.cache.bags import ItemSets
from ctrflow.cache.bits import bit_sets
from ctrflow.cache.hot_sums import hot_gain


def sets_of(holds):
    """`holds` is [bags, ids] bool."""
    offsets = np.append(0, np.cumsum(holds.sum(axis=1)))
    return ItemSets.of(np.nonzero(holds)[1].astype(np.int32), offsets, holds.shape[1])


def fitted(holds, sums, hot):
    clusters = Annealer(sets_of(holds)).clusters(holds.shape[1], sums, hot=hot)
    return [some.tolist() for some in np.split(clusters.members, clusters.first_member[1:])]


def test_the_gain_is_the_bags_with_every_member_less_the_rent():
    holds = np.random.default_rng(0).random((1000, 5)) < [0.9, 0.8, 0.7, 0.6, 0.05]
    holds[100:400, 1] = holds[800:, 2] = False  # whole words are missing
    sets = sets_of(holds)
    bits, items = bit_sets(*sets.postings()), np.array([3, 0, 4, 1, 2], np.int32)
    for mask in range(1, 32):
        ids = sets.ids[items[mask >> np.arange(5) & 1 == 1]]
        assert hot_gain(bits, items, mask, 12.5) == max(holds[:, ids].all(axis=1).sum() - 12.5, 0)


def test_hot_rows_leave_the_sums_to_cold_ones():
    holds = np.random.default_rng(0).random((2000, 6)) < [0.7, 0.7, 0.2, 0, 0.05, 0.05]
    holds[:, 3] = holds[:, 2]
    holds[:200, 2:4] = False
    holds[:200:2, 2] = holds[1:200:2, 3] = True
    assert fitted(holds, sums=1, hot=0) == [[0, 1]]
    assert fitted(holds, sums=1, hot=2) == [[2, 3]]


def test_items_that_always_come_together_share_one_hot_sum():
    holds = np.random.default_rng(0).random((2000, 8)) < [0.6, 0, 0, 0.5, 0.5, 0.1, 0.1, 0.1]
    holds[:, 1] = holds[:, 2] = holds[:, 0]
    assert fitted(holds, sums=4, hot=3) == [[0, 1, 2]]
