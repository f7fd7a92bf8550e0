"""The Triton lookup with sums and hot rows, and the CPU's, against float64."""

import numpy as np
import pytest
import torch

from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.cpu.pooling import PooledFeature, Pooling
from ctrflow.bundle.format.tables import write_table
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.placement import Placement, reads_on_gpu
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import PADDING

ROWS = 90
CASES = [("fp32", 128), ("fp32", 19), ("fp16", 24), ("int8", 10), ("fp32", 1)]


def case(folder, kind, dim, lengths):
    rng = np.random.default_rng(dim)
    sizes = np.array([8, 2, 3, 5, 2, 4, 7, 6, 2])
    clusters = Clusters(ROWS, 1 + rng.permutation(ROWS - 1)[: sizes.sum()], sizes)
    np.save(folder / "trained.npy", rng.normal(size=(ROWS, dim)).astype(np.float32))
    table = write_table(folder, 0, folder / "trained.npy", kind).with_sums(clusters)
    weight = table.values(np.arange(ROWS))
    bags = [rng.integers(1, ROWS, size=n) for n in lengths] + [
        clusters.members[:8][::-1],
        rng.permutation(ROWS - 1) + 1,
    ]
    expected = np.array([weight[bag].sum(0, dtype=np.float64) for bag in bags])
    return clusters, table, Bags.from_lengths(np.concatenate(bags), np.array(list(map(len, bags)))), expected


@pytest.mark.parametrize(("kind", "dim"), [*CASES, ("fp32", 383)])  # which has strips of every width
def test_the_cpu_pools_rewritten_bags_exactly(tmp_path, kind, dim):
    clusters, table, bags, expected = case(tmp_path, kind, dim, [*range(12), 0, 0, 1023, 1024, 1025, 5000])
    reads = len(clusters.rewrite(*bags)[0])
    clusters.rewrite_in_place(*bags, PADDING)
    assert np.count_nonzero(bags.indices) == reads < len(bags.indices)
    pooling, batch = (
        Pooling([PooledFeature(0, table, False), PooledFeature(0, table, True)]),
        RequestBatch.of([Inputs.stack(len(expected), [], [], [bags])]),
    )
    sums, means = np.hsplit(
        pooling.prepare(batch).fill(np.full((len(expected), 2 * dim), np.nan, "f4"), 0), 2
    )
    np.testing.assert_allclose(sums, expected, rtol=5e-5, atol=2e-3)
    np.testing.assert_allclose(means, expected / np.maximum(bags.lengths, 1)[:, None], atol=1e-5)


@pytest.mark.parametrize("bad", [-1, 10_000])
def test_the_cpu_reads_nothing_outside_a_table(tmp_path, bad):
    _, table, bags, expected = case(tmp_path, "fp32", 16, [9])
    bags.indices[5] = bad
    with pytest.raises(IndexError, match="outside its table"):
        pooled = Pooling([PooledFeature(0, table, False)]).prepare(
            RequestBatch.of([Inputs.stack(3, [], [], [bags])])
        )
        pooled.fill(np.empty_like(expected, "f4"), 0)


@pytest.mark.parametrize("has_hot_rows", [False, True])
@pytest.mark.parametrize(
    ("kind", "dim"),
    [pytest.param(*case, marks=[] if case == ("int8", 10) else pytest.mark.slow) for case in CASES],
)
def test_the_kernels_rewrite_and_pool_exactly(tmp_path, on_triton, monkeypatch, kind, dim, has_hot_rows):
    from ctrflow.bundle.gpu.tiered import ColdTier, TableLookup, TieredTables
    from ctrflow.kernels.tiered import pooling

    if not has_hot_rows:  # the interpreter would take every table for one in host memory
        monkeypatch.setattr(pooling, "HOST_TILE", pooling.DEVICE_TILE)

    device = torch.device(on_triton["device"])
    lengths = [0, 1, 2, 0, 0, 5, 31, 33, 128, 129, 256, 257, 700, 0] + [20_000, 1, 1000] * (
        device.type == "cuda"
    )
    clusters, table, bags, expected = case(tmp_path, kind, dim, lengths)
    rng, count = np.random.default_rng(1), len(expected)
    placements = [
        Placement(rng.random(ROWS + clusters.sums) < 0.5 * has_hot_rows, clusters.places),
        Placement(rng.random(ROWS) < 0.5 * has_hot_rows, None),
    ]
    cold = ColdTier([table, table.with_sums(None)], device, is_on_host=has_hot_rows)
    readers = [
        TableLookup(0, False, False),
        TableLookup(0, True, False),
        TableLookup(1, True, False),
        TableLookup(0, True, True),
    ]
    tables = TieredTables(cold, readers, placements)
    ones = Bags.from_lengths(rng.integers(ROWS, size=count), np.ones(count, int))
    indices, offsets = (
        torch.tensor(a, dtype=torch.int32, device=device) for a in Bags.join([ones, *[bags] * 3])
    )
    out = tables(torch.cat([indices, indices[:40]]), offsets)  # ids past the last offset are not read

    one_hot, cached, plain, means = np.hsplit(out.cpu().numpy(), 4)
    np.testing.assert_allclose(one_hot, table.values(ones.indices), atol=1e-6)
    np.testing.assert_allclose([cached, plain], [expected] * 2, rtol=1e-5, atol=2e-3)
    np.testing.assert_allclose(means, expected / np.maximum(bags.lengths, 1)[:, None], atol=2e-6)
    saved = len(bags.indices) - len(reads_on_gpu(clusters, *bags))
    assert tables.saved.tolist() == [0, saved, 0, saved]
    if device.type == "cuda":
        assert torch.equal(out, tables(indices, offsets))


@pytest.mark.parametrize(("kind", "dim"), [("fp32", 19), ("int8", 10)])
def test_a_sequences_rows_are_read_from_either_tier_and_no_further(tmp_path, on_triton, kind, dim):
    from ctrflow.bundle.gpu.tiered import ColdTier, TableLookup, TieredTables

    device, rng = torch.device(on_triton["device"]), np.random.default_rng(1)
    table = case(tmp_path, kind, dim, [])[1].with_sums(None)
    cold, placement = ColdTier([table], device, is_on_host=True), Placement(rng.random(ROWS) < 0.5, None)
    tables = TieredTables(cold, [TableLookup(0, False, False)], [placement], sequence_tables=[0])
    ids = rng.integers(ROWS, size=300, dtype=np.int32)
    found = tables.items(0, torch.tensor(ids, device=device), torch.tensor(277, device=device)).cpu().numpy()
    np.testing.assert_allclose(found[:277], table.values(ids[:277]), atol=1e-6)
    assert found.shape == (300, dim) and not found[277:].any()
