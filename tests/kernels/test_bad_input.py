import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from tests.kernels.cases import assert_same, draw, flatten, quick_then_slow, snapshot


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize(
    ("indices", "offsets", "error", "message"),
    [
        ([4, 0], [0, 1, 2], IndexError, r"indices\[0\].*table 0 has rows 0 to 3"),
        ([0, -1], [0, 1, 2], IndexError, r"indices\[1\].*table 1 has rows 0 to 8"),
        ([0, 2**32], [0, 1, 2], IndexError, r"indices\[1\].*feature 1"),
        ([0] * 200 + [9], [0, 1, 201], IndexError, r"indices\[200\]"),
        ([0, 1], [0, 2, 1, 2, 2], ValueError, r"offsets\[1:3\]"),
        ([0, 1], [0, 1, 900], ValueError, r"offsets\[1:3\]"),
        ([0, 1], [0, 1, 2**32 + 2], ValueError, r"offsets\[1:3\]"),
        ([0, 1], [1, 1, 2], ValueError, r"offsets\[0:2\]"),
        ([0, 1], [0, -5, 2], ValueError, r"offsets\[1:3\]"),
        ([], [0, 1, 1], ValueError, r"offsets\[1:3\]"),
        ([0, 1], [0], ValueError, "no samples"),
        ([0, 1], [0, 2], ValueError, "2 features need"),
    ],
)
def test_a_bad_batch_is_reported_and_changes_nothing(indices, offsets, error, message, pooling, place):
    tbe = TableBatchedEmbedding([Table(4, 2, pooling), Table(9, 2, pooling)], "adam", weight_decay=1, **place)
    before = snapshot(tbe)
    batch = [torch.tensor(values, dtype=torch.int64, device=place["device"]) for values in (indices, offsets)]
    with pytest.raises(error, match=message):
        tbe(*batch).sum().backward()
        tbe.check()
    tbe.check()
    assert_same(snapshot(tbe), before)


@pytest.mark.parametrize("seed", quick_then_slow(range(4), range(4, 12)))
def test_damaged_batches_get_the_same_report_from_every_back_end(seed, on_triton):
    rng = np.random.default_rng(seed)
    tables = [Table(rows, 8, "none" if seed % 3 == 0 else "mean") for rows in (5, 700, 30)]
    batch = draw(rng, tables, 20, [1, 12][seed % 2], "cpu")
    damaged = batch[seed % 4 < 2]
    damaged[rng.integers(len(damaged), size=3)] = torch.tensor(
        rng.choice([-1, -(2**40), 2**31, 2**62, 900], 3)
    )
    messages = []
    for place in (on_triton, *({"device": "cpu", "backend": name} for name in ("numba", "torch"))):
        tbe = TableBatchedEmbedding(tables, **place)
        before, weights = snapshot(tbe), torch.ones(len(batch[0]), device=place["device"], requires_grad=True)
        tbe(*(tensor.to(place["device"]) for tensor in batch), weights).sum().backward()
        assert_same(snapshot(tbe), before)
        with pytest.raises((IndexError, ValueError)) as raised:
            tbe.weights()
        messages.append(str(raised.value))
    assert messages[0] == messages[1] == messages[2]


def test_a_bad_id_reads_no_neighbour_and_later_batches_train(place):
    tbe = TableBatchedEmbedding([Table(2, 4), Table(2, 4)], "sgd", 1.0, **place)
    first, second = (weight.fill_(value) for weight, value in zip(tbe.weights(), (1, 100), strict=True))
    out = tbe(*flatten([[[0, 2]], [[-1]]], place["device"]))
    assert out.tolist() == [[1] * 4 + [0] * 4]
    out.sum().backward()
    tbe(*flatten([[[0]], [[1]]], place["device"])).sum().backward()
    assert (first[:, 0].tolist(), second[:, 0].tolist()) == ([0, 1], [100, 99])
    with pytest.raises(IndexError):
        tbe.check()


def test_triton_without_a_gpu_is_explained(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs a GPU"):
        TableBatchedEmbedding(ONE, backend="triton")(IDS, OFFSETS)


ONE = [Table(2, 2)]
IDS, OFFSETS = torch.tensor([0]), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Table(2, 2, "max"), "Pooling is one of"),
        (lambda: Table(2, 5000), "dim from 1 to 4096"),
        (lambda: TableBatchedEmbedding([]), "at least one table"),
        (lambda: TableBatchedEmbedding([*ONE, Table(2, 2, "none")]), "use two modules"),
        (lambda: TableBatchedEmbedding(ONE, "lamb"), "optimizer is one of"),
        (lambda: TableBatchedEmbedding(ONE, lr=float("nan")), "lr must be"),
        (lambda: TableBatchedEmbedding(ONE, betas=(0.9, 1)), "betas must be"),
        (lambda: TableBatchedEmbedding(ONE, lr=0.5, weight_decay=2), "below 1 / lr"),
        (lambda: TableBatchedEmbedding(ONE, dtype=torch.int8), "see quantize"),
        (lambda: TableBatchedEmbedding(ONE, output_dtype=torch.float64), "output_dtype is one of"),
        (lambda: TableBatchedEmbedding(ONE, features=[0, 1]), "table 1 is not there"),
        (lambda: TableBatchedEmbedding(ONE * 2, features=[1]), "table 0 is left out"),
        (lambda: setattr(TableBatchedEmbedding(ONE), "lr", -1), "lr must be"),
        (lambda: setattr(TableBatchedEmbedding(ONE, weight_decay=0.5), "lr", 3), "below 1 / lr"),
        (lambda: setattr(TableBatchedEmbedding(ONE), "eps", 1), "Only lr can be set"),
        (lambda: TableBatchedEmbedding(ONE, lr="1e-3"), "lr must be"),
        (lambda: TableBatchedEmbedding([(2, 2)]), r"as Table\(rows, dim\)"),
        (lambda: TableBatchedEmbedding(ONE * 2, features=[0, 2]), "table 2 is not there"),
        (
            lambda: TableBatchedEmbedding.from_embedding_bags([torch.nn.Embedding(2, 2)]),
            "item 0 is Embedding",
        ),
        (lambda: TableBatchedEmbedding(ONE)(IDS.numpy(), OFFSETS), "must be a tensor, not ndarray"),
        (lambda: TableBatchedEmbedding(ONE)(IDS, None), "offsets must be a tensor"),
        (lambda: TableBatchedEmbedding(ONE)(torch.zeros(1), OFFSETS), "int32 or int64"),
        (lambda: TableBatchedEmbedding(ONE)(IDS, OFFSETS, torch.ones(2)), "shape of indices"),
        (lambda: TableBatchedEmbedding(ONE)(IDS.to("meta"), OFFSETS), "indices are on meta"),
        (lambda: TableBatchedEmbedding(ONE)(IDS.expand(2**31), OFFSETS), "too large"),
        (lambda: TableBatchedEmbedding(ONE).add_gradients(IDS, torch.ones(1, 3)), r"\[slots, 2\] values"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        call()
