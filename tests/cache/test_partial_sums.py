import doctest
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow.cache import PartialSumCache, partial_sums

ROWS = 14
bag_lists = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=20), max_size=25)


def csr(bags):
    return np.array([item for bag in bags for item in bag], np.int32), np.cumsum([0, *map(len, bags)])


def split(indices, offsets):
    return np.split(indices, offsets[1:-1]) if len(offsets) > 1 else []


@settings(max_examples=200)
@given(bag_lists, bag_lists, st.sampled_from([0, 0.1, 0.5, 1, 50]))
def test_rewritten_bags_hold_exactly_the_same_items(train, new, budget):
    cache = PartialSumCache.fit(*csr(train * 2), rows=ROWS, budget=budget)
    table = cache.extend(np.eye(ROWS))  # a sum of these rows counts each item
    assert len(table) == ROWS + cache.extra_rows <= ROWS + budget * ROWS
    for bag, rewritten in zip(new, split(*cache.rewrite(*csr(new))), strict=True):
        assert len(rewritten) <= len(bag)
        np.testing.assert_array_equal(table[rewritten].sum(0), np.bincount(bag, minlength=ROWS))


def test_planted_groups_are_read_as_one_row():
    groups = [[0, 5, 9], [1, 2], [3, 4, 6, 7]]
    cache = PartialSumCache.fit(*csr(groups * 10), rows=16, budget=1.0)
    assert cache.extra_rows == 4 + 1 + 11
    assert np.diff(cache.rewrite(*csr([*groups, [9, 2, 0, 1, 15]]))[1]).tolist() == [1, 1, 1, 3]


def test_the_largest_cluster():
    cache = PartialSumCache.fit(*csr([range(8)] * 2), rows=8, budget=100)
    indices, _ = cache.rewrite(*csr([range(8)]))
    assert cache.extend(np.ones((8, 1), np.float32))[indices].tolist() == [[8]]


def greedy_reads(bags, rows, spare):
    """Merge by brute force. None if a tie leaves the result open."""
    clusters = [frozenset([item]) for item in range(rows)]
    while True:
        options = []
        for a, b in combinations(clusters, 2):
            saving, cost = (
                sum(bool(a & bag and b & bag) for bag in bags),
                (2 ** len(a) - 1) * (2 ** len(b) - 1),
            )
            if saving >= 2 and cost <= spare:
                options.append((saving / cost, cost, a, b))
        if not options:
            return sum(bool(cluster & bag) for cluster in clusters for bag in bags)
        options.sort(key=lambda option: -option[0])
        if len(options) > 1 and options[0][0] == options[1][0]:
            return None
        _, cost, a, b = options[0]
        clusters, spare = [c for c in clusters if c not in (a, b)] + [a | b], spare - cost


def test_the_lazy_heap_takes_the_same_merges_as_brute_force():
    compared = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        bags = [set(np.flatnonzero(row)) for row in rng.random((800, 10)) < rng.random(10) * 0.7]
        if (expected := greedy_reads(bags, 10, 25)) is not None:
            assert len(PartialSumCache.fit(*csr(bags), 10, 2.5).rewrite(*csr(bags))[0]) == expected
            compared += 1
    assert compared >= 8


def test_a_bag_longer_than_the_fitted_length():
    bags = [np.arange(5000)] * 2
    cache = PartialSumCache.fit(*csr(bags), rows=5000, budget=0.01)
    indices, _ = cache.rewrite(*csr(bags[:1]))
    assert len(indices) == 4950
    assert cache.extend(np.arange(5000.0)[:, None])[indices].sum() == np.arange(5000).sum()


@pytest.mark.parametrize(
    ("indices", "offsets", "error"),
    [
        ([4], [0, 1], IndexError),
        ([-1], [0, 1], IndexError),
        ([0, 1], [0, 2, 1, 2], ValueError),
        ([0], [0, 5], ValueError),
        ([0.5], [0, 1], TypeError),
    ],
)
def test_bad_bags_are_refused(indices, offsets, error):
    with pytest.raises(error):
        PartialSumCache.fit(indices, offsets, rows=4)
    with pytest.raises(error):
        PartialSumCache.fit([0, 1, 0, 1], [0, 2, 4], rows=4).rewrite(indices, offsets)


def test_weights_of_another_table_are_refused():
    with pytest.raises(ValueError, match="table of 4 rows"):
        PartialSumCache.fit([0], [0, 1], rows=4).extend(np.ones((5, 2)))


def test_the_docstring_example():
    assert doctest.testmod(partial_sums) == (0, 4)
