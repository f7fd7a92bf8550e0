"""Both back ends against float64. Triton runs compiled on a GPU, and in its interpreter elsewhere."""

import doctest

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding, embedding
from tests.kernels.reference import Reference

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
both_optimizers = pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])


@pytest.fixture(params=["triton", "torch"])
def place(request):
    if request.param == "triton":
        pytest.importorskip("triton", reason="Triton is built for Linux only")
    return {"backend": request.param, "device": "cuda" if GPU and request.param == "triton" else "cpu"}


def flatten(bags, device, dtype=torch.int64):
    flat = [bag for table_bags in bags for bag in table_bags]
    indices = torch.tensor([row for bag in flat for row in bag], dtype=dtype, device=device)
    return indices, torch.tensor(np.cumsum([0, *map(len, flat)]), dtype=dtype, device=device)


def draw_bags(rng, tables, batch, longest):
    return [
        [rng.integers(t.rows, size=rng.integers(longest + 1)).tolist() for _ in range(batch)] for t in tables
    ]


def assert_follows_reference(tables, batches, optimizer, place, dtype=torch.int64):
    torch.manual_seed(0)
    tbe = TableBatchedEmbedding(tables, optimizer, lr=0.1, **place)
    for weight in tbe.weights():
        weight.normal_()
    reference = Reference(tables, tbe.weights(), optimizer, lr=0.1)
    for bags in batches:
        out = tbe(*flatten(bags, place["device"], dtype))
        np.testing.assert_allclose(out.detach().cpu(), reference.forward(bags), rtol=1e-5, atol=2e-5)
        grad = torch.randn(out.shape)
        out.backward(grad.to(out.device))
        reference.backward(bags, grad.numpy())
        for ours, expected in zip(tbe.weights(), reference.weights, strict=True):
            np.testing.assert_allclose(ours.cpu(), expected, rtol=1e-5, atol=2e-5)


@both_optimizers
@pytest.mark.parametrize("seed", range(10))
def test_random_tables_and_bags(seed, optimizer, place):
    rng = np.random.default_rng(seed)
    tables = [
        Table(
            int(rng.choice([1, 3, 50, 1000])),
            int(rng.choice([1, 3, 16, 16, 33, 128])),
            rng.choice(["sum", "mean"]),
        )
        for _ in range(rng.integers(1, 5))
    ]
    batches = [draw_bags(rng, tables, rng.integers(1, 80), rng.choice([1, 6])) for _ in range(3)]
    assert_follows_reference(tables, batches, optimizer, place, [torch.int32, torch.int64][seed % 2])


@both_optimizers
@pytest.mark.parametrize("dim", [8, 200])
@pytest.mark.parametrize(("before", "run"), [(0, 63), (0, 64), (0, 128), (1, 64), (63, 65), (5, 400)])
def test_runs_of_one_row_around_piece_boundaries(before, run, dim, optimizer, place):
    bags = [[[0]] * before + [[1]] * run + [[2]] * 3]
    assert_follows_reference([Table(4, dim)], [bags], optimizer, place)


@both_optimizers
def test_empty_repeated_and_long_bags(optimizer, place):
    tables = [Table(5, 4, "mean"), Table(5, 4, "sum"), Table(5, 2, "mean")]
    mixed = [[1], [], [2, 2], [0, 1, 2, 3, 4] * 30]
    batches = [[mixed, mixed, [[]] * 4], [[[], []]] * 3]
    assert_follows_reference(tables, batches, optimizer, place)


def test_the_widest_table(place):
    assert_follows_reference([Table(3, 4096)], [[[[0, 2], [2]]]], "rowwise_adagrad", place)


def test_a_batch_of_no_samples(place):
    out = TableBatchedEmbedding([Table(3, 2), Table(3, 5)], **place)(*flatten([[], []], place["device"]))
    out.sum().backward()
    assert out.shape == (0, 7)


@pytest.mark.parametrize(
    ("indices", "offsets", "error", "message"),
    [
        ([4, 0], [0, 1, 2], IndexError, "Table 0 has 4 rows"),
        ([0, -1], [0, 1, 2], IndexError, "Table 1 has 9 rows"),
        ([0, 2**32], [0, 1, 2], IndexError, "Table 1 has 9 rows"),
        ([0, 1], [0, 2, 1, 2, 2], ValueError, "never fall"),
        ([0, 1], [0, 1, 900], ValueError, "end at the number"),
        ([0, 1], [0, 1, 1], ValueError, "end at the number"),
        ([0, 1], [1, 1, 2], ValueError, "start at 0"),
        ([0, 1], [0, -5, 2], ValueError, "never fall"),
        ([0, 1], [0], ValueError, "end at the number"),
        ([0, 1], [0, 2], ValueError, "2 tables need"),
        ([0] * 200 + [9], [0, 200, 201], IndexError, "Table 1 has 9 rows"),
    ],
)
def test_a_bad_batch_is_reported_and_changes_nothing(indices, offsets, error, message, place):
    tbe = TableBatchedEmbedding([Table(4, 2), Table(9, 2)], **place)
    before = {name: tensor.clone() for name, tensor in tbe.state_dict().items()}
    with pytest.raises(error, match=message):
        tbe(*(torch.tensor(values, device=place["device"]) for values in (indices, offsets))).sum().backward()
        tbe.check()
    tbe.check()
    torch.testing.assert_close(tbe.state_dict(), before, rtol=0, atol=0)


def test_state_dict_resumes_bit_for_bit(place):
    tables = [Table(7, 8), Table(2, 8, "mean")]
    batch = flatten(draw_bags(np.random.default_rng(0), tables, 100, 4), place["device"])
    first, second = (TableBatchedEmbedding(tables, **place) for _ in range(2))
    first(*batch).square().sum().backward()
    second.load_state_dict(first.state_dict())
    for tbe in (first, second):
        tbe(*batch).square().sum().backward()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_trains_under_autocast(place):
    torch.manual_seed(0)
    device = place["device"]
    tbe = TableBatchedEmbedding([Table(8, 4)], lr=0.3, **place)
    batch, target = flatten([[[row] for row in range(8)]], device), torch.randn(8, 1, device=device)
    for _ in range(40):
        with torch.autocast(device, torch.bfloat16):
            loss = (tbe(*batch) @ torch.ones(4, 1, device=device) - target).square().mean()
        loss.backward()
    assert loss < 1e-3
    assert tbe.weights()[0].dtype == torch.float32


def test_the_backend_follows_the_device():
    tbe = TableBatchedEmbedding([Table(2, 2)])
    assert tbe.backend == "torch"
    if GPU:
        assert tbe.cuda().backend == "triton"


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="Pooling"):
        Table(2, 2, "max")
    with pytest.raises(ValueError, match="dim from 1 to 4096"):
        Table(2, 5000)
    with pytest.raises(ValueError, match="optimizer"):
        TableBatchedEmbedding([Table(2, 2)], "adam")
    with pytest.raises(TypeError, match="int32 or int64"):
        TableBatchedEmbedding([Table(2, 2)])(torch.zeros(1), torch.tensor([0, 1]))
    with pytest.raises(TypeError, match="float32"):
        TableBatchedEmbedding([Table(2, 2)]).half()(torch.tensor([0]), torch.tensor([0, 1]))


def test_the_docstring_example():
    assert doctest.testmod(embedding) == (0, 5)


@needs_gpu
@both_optimizers
def test_a_large_skewed_batch_matches_the_cpu_and_repeats(optimizer):
    torch.manual_seed(0)
    tables = [Table(100_000, 64), Table(3, 64, "mean"), Table(5000, 1)]
    lengths = torch.randint(0, 9, (3, 8192))
    indices = torch.cat(
        [(torch.rand(int(n.sum())) ** 6 * t.rows).int() for t, n in zip(tables, lengths, strict=True)]
    )
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.flatten().cumsum(0)])
    grad = torch.randn(8192, 129)
    start = TableBatchedEmbedding(tables, optimizer).state_dict()
    results = []
    for device in ("cpu", "cuda", "cuda"):
        tbe = TableBatchedEmbedding(tables, optimizer, device=device)
        tbe.load_state_dict(start)
        out = tbe(indices.to(device), offsets.to(device))
        out.backward(grad.to(device))
        results.append([tensor.detach().cpu() for tensor in (out, *tbe.weights())])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


@needs_gpu
def test_rows_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of GPU memory")
    rows = 2**24 + 8
    tbe = TableBatchedEmbedding([Table(rows, 128)], "sgd", lr=1, device="cuda")
    before = tbe.weights()[0][-1].clone()
    out = tbe(*flatten([[[rows - 1]]], "cuda", torch.int32))
    out.sum().backward()
    torch.testing.assert_close(out[0], before)
    torch.testing.assert_close(tbe.weights()[0][-1], before - 1)
