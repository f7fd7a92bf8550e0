"""What the interpreter cannot show: real sizes, CUDA graphs, and that nothing waits for the GPU."""

import copy

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from tests.kernels.cases import (
    assert_close,
    assert_follows,
    assert_same,
    draw,
    flatten,
    needs_gpu,
    pair,
    snapshot,
)

pytestmark = needs_gpu
CUDA = {"device": "cuda"}
TABLES = [Table(5_000_000, 4), Table(100_000, 128), Table(3, 64, "mean"), Table(3000, 1)]


@pytest.mark.parametrize(
    ("samples", "longest", "skew"), [(65536, 1, 30), (8192, 9, 6), (300, 700, 1), (4096, 150, 9)]
)
def test_large_batches_follow_the_reference_and_repeat(samples, longest, skew):
    torch.manual_seed(0)
    features = [1, 0, 2, 1, 3]
    tbe, reference = pair(TABLES, "rowwise_adagrad", CUDA, features=features, eps=1.0)
    twin = copy.deepcopy(tbe)
    batch = draw(np.random.default_rng(0), [TABLES[t] for t in features], samples, longest, "cuda", skew=skew)
    assert_follows(copy.deepcopy(tbe), reference, [batch], tolerance=3e-4)
    for module in (tbe, twin):
        for _ in range(3):
            module(*batch).sin().sum().backward()
    assert_same(snapshot(tbe), snapshot(twin))


@pytest.mark.parametrize("deferred", [False, True])
def test_one_captured_graph_serves_any_lookups_and_learning_rate(deferred):
    eager = TableBatchedEmbedding(TABLES[1:], "adam", weight_decay=0.1, deferred=deferred, **CUDA)
    captured = copy.deepcopy(eager)
    indices, offsets = (
        torch.zeros(50_000, dtype=torch.int64, **CUDA),
        torch.zeros(1501, dtype=torch.int64, **CUDA),
    )
    lr = torch.zeros((), **CUDA)

    def step(tbe):
        tbe.lr = lr
        out = tbe(indices, offsets)
        out.sin().sum().backward()
        if deferred:
            tbe.step(scale=(1 / tbe.grad_norm()).clamp(max=1))
        return out.detach()

    step(eager), step(captured)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(captured)
    for seed, longest in enumerate([50, 1, 0, 20]):
        ids, bounds = draw(np.random.default_rng(seed), TABLES[1:], 500, longest, "cuda", skew=3)
        indices[: len(ids)], offsets[:], before = ids, bounds, [w.clone() for w in captured.weights()]
        eager.weights()  # flushes its decay too
        lr.fill_(0.1 * (seed != 1))
        graph.replay()
        assert_same(out, step(eager))
        assert_same(snapshot(captured), snapshot(eager))
        assert all(map(torch.equal, copy.deepcopy(captured).weights(), before)) == (seed == 1)
    indices[0] = -1
    graph.replay()
    with pytest.raises(IndexError, match=r"indices\[0\]"):
        captured.check()


def test_an_output_that_was_kept_from_an_eager_step_does_not_break_a_capture():
    tbe = TableBatchedEmbedding(TABLES[1:], "sgd", 1.0, **CUDA)
    batch = flatten([[[0]], [[0]], [[0]]], "cuda")
    (kept := tbe(*batch)).sum().backward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tbe(*batch).sum().backward()
    graph.replay()
    assert_close(tbe(*batch), kept - 2)


@pytest.mark.parametrize("deferred", [False, True])
def test_the_compilers_own_graphs_train_too(deferred):
    eager = TableBatchedEmbedding(TABLES[1:], "sgd", deferred=deferred, **CUDA)
    twin = copy.deepcopy(eager)
    batch = draw(np.random.default_rng(0), TABLES[1:], 64, 3, "cuda")
    torch.compiler.reset()
    compiled = torch.compile(lambda *batch: twin(*batch).sin().sum(), fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        compiled(*batch).backward()
        eager(*batch).sin().sum().backward()
        if deferred:
            eager.step(), twin.step()
    assert_close(twin.weights(), eager.weights())


@pytest.mark.parametrize("deferred", [False, True])
def test_nothing_waits_for_the_gpu(deferred):
    tbe = TableBatchedEmbedding(TABLES[1:], "adam", weight_decay=0.1, deferred=deferred, **CUDA)
    batch = draw(np.random.default_rng(0), TABLES[1:], 500, 5, "cuda")
    before = snapshot(tbe)["_weight"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        tbe.lr = 0.1
        for _ in range(2):
            tbe(*batch).sum().backward()
        if deferred:
            tbe.add_gradients(*tbe.take_gradients())
            tbe.step(scale=0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(snapshot(tbe)["_weight"], before)


@pytest.mark.parametrize("deferred", [False, True])
def test_scratch_memory_does_not_follow_the_tables(deferred):
    peaks = []
    for rows in (2**21, 2**22 - 1):
        tbe = TableBatchedEmbedding([Table(rows, 16)], deferred=deferred, **CUDA)
        batch = draw(np.random.default_rng(0), [Table(rows, 16)], 1000, 9, "cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        tbe(*batch).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] == peaks[1] < 2**20


def test_rows_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB of GPU memory")
    rows = 2**24 + 8
    tbe = TableBatchedEmbedding([Table(rows, 128), Table(2, 128)], "adagrad", lr=1, **CUDA)
    before = torch.cat([weight[-1] for weight in tbe.weights()])
    out = tbe(*flatten([[[rows - 1]], [[1]]], "cuda", torch.int32))
    out.sum().backward()
    assert_same(out[0], before)
    assert_close(torch.cat([weight[-1] for weight in tbe.weights()]), before - 1)
