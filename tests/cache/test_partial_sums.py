import doctest
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow.cache import PartialSumCache, partial_sums
from ctrflow.cache.bags import ItemSets, check_bags
from ctrflow.cache.blending import blend
from ctrflow.cache.overlap import Overlap

ROWS = 14
bag_lists = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=20), max_size=25)


def csr(bags):
    return np.array([item for bag in bags for item in bag], np.int32), np.cumsum([0, *map(len, bags)])


def split(indices, offsets):
    return np.split(indices, offsets[1:-1]) if len(offsets) > 1 else []


def schemes(train, budget):
    """Both kinds, whichever `fit` would have chosen."""
    sets, sums = ItemSets.of(*check_bags(*csr(train), ROWS), ROWS), int(budget * ROWS)
    yield PartialSumCache.fit(*csr(train), rows=ROWS, budget=budget)
    yield PartialSumCache(Overlap.pruned(blend(sets, 3), ROWS, sums))


@settings(max_examples=150)
@given(bag_lists, bag_lists, st.sampled_from([0, 0.1, 0.5, 1, 50]))
def test_rewritten_bags_hold_exactly_the_same_items(train, new, budget):
    """They may be empty, unsorted, and hold repeats and ids that the fit never saw."""
    for cache in schemes(train * 3, budget):
        table = cache.extend(np.eye(ROWS))  # a sum of these rows counts each item
        assert len(table) == ROWS + cache.extra_rows <= ROWS + budget * ROWS
        for bag, rewritten in zip(new + train, split(*cache.rewrite(*csr(new + train))), strict=True):
            assert len(rewritten) <= len(bag)
            np.testing.assert_array_equal(table[rewritten].sum(0), np.bincount(bag, minlength=ROWS))


def test_planted_groups_are_read_as_one_row():
    groups = [[0, 5, 9], [1, 2], [3, 4, 6, 7]]
    cache = PartialSumCache.fit(*csr(groups * 10), rows=16, budget=1.0)
    assert cache.extra_rows == 4 + 1 + 11
    assert np.diff(cache.rewrite(*csr([*groups, [9, 2, 0, 1, 15]]))[1]).tolist() == [1, 1, 1, 3]


def test_the_largest_cluster():
    cache = PartialSumCache.fit(*csr([range(8)] * 200), rows=8, budget=100)
    indices, _ = cache.rewrite(*csr([range(8)]))
    assert cache.extend(np.ones((8, 1), np.float32))[indices].tolist() == [[8]]


def partitions(items):
    if not items:
        yield []
    for rest in partitions(items[1:]) if items else ():
        yield [{items[0]}, *rest]
        yield from ([*rest[:n], rest[n] | {items[0]}, *rest[n + 1 :]] for n in range(len(rest)))


@pytest.mark.parametrize("seed", range(6))
def test_clusters_are_nearly_the_best_of_all_partitions(seed):
    rng = np.random.default_rng(seed)
    present = rng.random((400, 8)) < rng.random((4, 8))[rng.integers(4, size=400)] ** 2
    best = min(
        sum(present[:, list(cluster)].any(axis=1).sum() for cluster in clusters)
        for clusters in partitions(list(range(8)))
        if sum(2 ** len(cluster) - 1 - len(cluster) for cluster in clusters) <= 12
    )
    bags = csr(list(map(np.flatnonzero, present)))
    reads = len(PartialSumCache.fit(*bags, 8, 1.5, overlap=False).rewrite(*bags)[0])
    assert present.sum() - reads >= 0.93 * (present.sum() - best)
    assert reads >= best


def hubs_and_leaves(seed):
    """Each bag is one of 3 hubs with one of its 100 leaves. A cluster can hold only a few of those."""
    leaves = np.random.default_rng(seed).integers(300, size=3000)
    return csr([[300 + leaf % 3, leaf] for leaf in leaves])


def test_sums_overlap_where_that_reads_fewer_rows():
    reads = [
        len(PartialSumCache.fit(*hubs_and_leaves(0), 303, overlap=overlap).rewrite(*hubs_and_leaves(1))[0])
        for overlap in (True, False)
    ]
    assert reads[0] == 3000
    assert reads[1] > 5700


def test_sums_do_not_overlap_where_clusters_do_as_well():
    rng = np.random.default_rng(0)
    bags = [
        [n for n in range(60) if n // 3 in groups and rng.random() < 0.7]
        for groups in rng.integers(20, size=(2000, 4))
    ]
    cache = PartialSumCache.fit(*csr(bags), 60, 4 / 3)
    assert sorted(cache._scheme.members.reshape(-1, 3).tolist()) == np.arange(60).reshape(-1, 3).tolist()


def test_a_fit_repeats_exactly():
    bags = csr(np.random.default_rng(0).zipf(1.3, (300, 9)) % 200)
    for overlap in (True, False):
        one, two = (PartialSumCache.fit(*bags, 200, overlap=overlap).rewrite(*bags)[0] for _ in range(2))
        np.testing.assert_array_equal(one, two)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("full", range(8))
def test_bags_that_are_nearly_all_empty(full):
    bags = csr([[0, 1, 2] * (number == full) for number in range(64)])
    assert len(PartialSumCache.fit(*bags, rows=3).rewrite(*bags)[0]) < 3


def test_a_fit_leaves_numbas_own_generator_alone():
    draw, drawn = numba.njit(lambda: np.random.random()), set()
    for _ in range(3):
        PartialSumCache.fit(*csr([[0, 1]] * 9), rows=2)
        drawn.add(draw())
    assert len(drawn) == 3


def test_very_long_bags():
    """Far longer than the graph's window."""
    bags = [np.arange(20_000)] * 2
    cache = PartialSumCache.fit(*csr(bags), rows=20_000, budget=0.01)
    indices, _ = cache.rewrite(*csr(bags[:1]))
    assert len(indices) < 19_850
    assert cache.extend(np.arange(20_000.0)[:, None])[indices].sum() == np.arange(20_000).sum()


def test_a_blend_keeps_each_items_count_and_each_bags_length():
    sets = ItemSets.of(*check_bags(*csr(np.random.default_rng(0).zipf(1.3, (300, 9)) % 200), 200), 200)
    real, copy = np.split((both := blend(sets, 2)).items, 2)
    assert (real != copy).mean() > 0.2
    np.testing.assert_array_equal(np.sort(real), np.sort(copy))
    assert [len(set(bag)) for bag in split(both.items, both.offsets)] == 2 * sets.lengths.tolist()


def test_weighted_bags_bypass_the_cache():
    cache = PartialSumCache.fit(*csr([[0, 1]] * 9), rows=2)
    assert cache.rewrite([1, 0], [0, 2])[0].tolist() == [2]
    assert [a.tolist() for a in cache.rewrite([1, 0], [0, 2], per_sample_weights=[0.5, 2])] == [
        [1, 0],
        [0, 2],
    ]
    with pytest.raises(ValueError, match="1 weights for 2 indices"):
        cache.rewrite([1, 0], [0, 2], [0.5])


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "int8"])
def test_sums_are_never_quantised(kind):
    weight = torch.tensor([[127], [1 if kind == "int8" else 2**-6]], dtype=getattr(torch, kind))
    cache = PartialSumCache.fit(*csr([[0, 1]] * 9), rows=2)
    for some in (weight, *([weight.numpy()] if kind != "bfloat16" else [])):
        assert float(cache.extend(some)[2, 0]) == weight.double().sum()


def test_threads_can_share_a_cache():
    bags = csr(np.random.default_rng(0).integers(30, size=(3000, 12)))
    cache = PartialSumCache.fit(*bags, 30, overlap=False)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: cache.rewrite(*bags)[0], range(40)))
    np.testing.assert_array_equal(found, [cache.rewrite(*bags)[0]] * 40)


@pytest.mark.parametrize(
    ("indices", "offsets", "error"),
    [
        ([4], [0, 1], IndexError),
        ([-1], [0, 1], IndexError),
        ([2**32], [0, 1], IndexError),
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
