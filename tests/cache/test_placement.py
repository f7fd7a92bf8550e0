import numpy as np

from ctrflow.cache.clusters import UNCLUSTERED, Clusters
from ctrflow.cache.placement import Placement, RowDemand, cold_reads, place, reads_on_gpu


def hot(placement):
    return np.flatnonzero(placement.is_hot).tolist()


def test_the_most_read_rows_of_all_tables_fill_the_room():
    counts = np.random.default_rng(0).permutation(300).astype(np.uint16)
    found = place([RowDemand(some, None, 256, 256) for some in np.split(counts, [100])], 256 * 40 + 255)
    np.testing.assert_array_equal(np.concatenate([one.is_hot for one in found]), counts >= 260)


def test_a_narrow_row_is_worth_its_little_room():
    narrow, wide = place(
        [RowDemand(np.full(64, 9), None, 4, 4), RowDemand(np.full(9, 50), None, 256, 256)], 256
    )
    assert (len(hot(narrow)), hot(wide)) == (64, [])


def test_rows_that_were_never_read_fill_what_is_left_by_id():
    (found,) = place([RowDemand(np.array([0, 0, 0, 0, 5, 0]), None, 64, 64)], 3 * 64)
    assert hot(found) == [0, 1, 4]


def test_no_room_holds_nothing():
    assert hot(*place([RowDemand(np.arange(9), None, 64, 64)], -5)) == []


def test_a_cluster_holds_its_useful_sum_or_else_its_members():
    clusters = Clusters(7, np.arange(6), np.array([3, 3]))
    together, scattered = [0, 0, 0, 900], [100] * 4  # the reads of each cluster's four sums
    reads = np.array([1, 1, 1, 100, 100, 100, 150, *together, *scattered])
    (found,) = place([RowDemand(reads, clusters, 64, 64)], 4 * 64)
    assert hot(found) == [3, 4, 5, 7 + 3]
    assert (found.places != UNCLUSTERED).tolist() == [True] * 3 + [False] * 4


def test_reads_are_counted_as_a_gpu_makes_them():
    clusters, indices = Clusters(4, np.arange(3), np.array([3])), np.array([0, 1, 2, 1, 3, 1, 0], np.int32)
    both, outer = 4 + 0, 4 + 1  # the sums of ids 0 and 1, and of 0 and 2
    assert sorted(reads_on_gpu(clusters, indices, np.array([0, 5, 7]))) == [1, 1, 3, both, outer]


def test_cold_reads_leave_out_hot_sums_and_dissolved_clusters():
    clusters, bag = Clusters(7, np.arange(6), np.array([2, 2, 2])), np.arange(7, dtype=np.int32)
    is_hot, places = np.isin(np.arange(10), [0, 1, 7 + 1]), clusters.places.copy()
    places[:2] = UNCLUSTERED
    assert cold_reads(Placement(is_hot, places), clusters, bag, np.array([0, 7])) == 2  # a sum, and id 6
    assert cold_reads(Placement(is_hot, None), None, bag, np.array([0, 7])) == 5
