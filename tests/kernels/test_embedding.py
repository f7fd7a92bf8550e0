"""The module among other PyTorch modules."""

import copy
import doctest
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.embedding import trainable
from tests.kernels.cases import (
    OPTIMIZERS,
    assert_close,
    assert_same,
    draw,
    flatten,
    quick_then_slow,
    snapshot,
)

TABLES = [Table(7, 8), Table(2, 8, "mean")]


@pytest.mark.parametrize("optimizer", quick_then_slow(OPTIMIZERS[-1:], OPTIMIZERS[:-1]))
def test_state_dict_resumes_bit_for_bit(optimizer, place):
    batches = [draw(np.random.default_rng(seed), TABLES, 3, 2, place["device"]) for seed in range(2)]
    options = {"weight_decay": 0.1, "dtype": torch.bfloat16, **place}
    first, second = (TableBatchedEmbedding(TABLES, optimizer, **options) for _ in range(2))
    first.lr = 0.3
    first(*batches[0]).square().sum().backward()
    second.load_state_dict(load(save(first.state_dict())))
    for tbe in (first, second):
        tbe(*batches[1]).square().sum().backward()
    assert_same(first.state_dict(), second.state_dict())
    assert second.lr == 0.3


def test_a_state_that_does_not_fit_is_refused_before_any_of_it_is_copied():
    tables = [Table(3, 4), Table(5, 4)]
    model = nn.Sequential(TableBatchedEmbedding(tables))
    before, other = snapshot(model), TableBatchedEmbedding(tables).state_dict()
    for state, message in [
        (TableBatchedEmbedding(tables[::-1]).state_dict(), r"has tables of \[\(5, 4\), \(3, 4\)\]"),
        (TableBatchedEmbedding(tables, "adagrad").state_dict(), "by adagrad .* by rowwise_adagrad"),
        (TableBatchedEmbedding(tables, weight_decay=1).state_dict(), "with weight decay, but"),
        (TableBatchedEmbedding(tables).quantize().state_dict(), "in int8"),
        (nn.EmbeddingBag(3, 4).state_dict(), "not saved by these tables"),
        (other | {"_format": other["_format"] + 1}, "format 2"),
        (other | {"_settings": other["_settings"].half()}, "_settings was cast"),
        (other | {"_weight": other["_weight"][1:]}, "_weight is missing or cut short"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_state_dict({f"0.{name}": tensor for name, tensor in state.items()}, strict=False)
        assert_same(snapshot(model), before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_built_on_the_meta_device_takes_a_state(assign, place):
    first = TableBatchedEmbedding(TABLES, weight_decay=0.1, **place)
    with torch.device("meta"):
        second = TableBatchedEmbedding(TABLES, weight_decay=0.1, backend=place["backend"])
    if not assign:
        second.to_empty(device=place["device"])
    second.load_state_dict(snapshot(first), assign=assign)
    for tbe in (first, second):
        tbe(*flatten([[[6]], [[0, 1]]], place["device"])).sum().backward()
    assert_same(first.weights(), second.weights())


def test_a_frozen_bag_stays_frozen_or_is_refused():
    bag = nn.EmbeddingBag.from_pretrained(torch.ones(3, 2))
    with pytest.raises(ValueError, match="frozen"):
        TableBatchedEmbedding.from_embedding_bags([bag])
    tbe = TableBatchedEmbedding.from_embedding_bags([bag], lr=0)
    tbe(*flatten([[[1]]], "cpu")).sum().backward()
    assert_same(tbe.weights(), [bag.weight.data])


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("gradient", [1.0, float("inf"), float("nan")])
def test_no_gradient_changes_a_frozen_table_or_its_state(place, deferred, gradient):
    tbe = TableBatchedEmbedding([Table(9, 4)], "adam", 0, weight_decay=0.1, deferred=deferred, **place)
    before = copy.deepcopy(tbe.state_dict())
    out = tbe(*flatten([[[1, 2], [3] * 70]], place["device"]))  # the second bag's run crosses chunks
    out.backward(torch.full_like(out, gradient))
    if deferred:
        assert bool(tbe.step()) == (
            gradient != 1
        )  # a loss scaler still learns of the overflow, and only of it
    torch.testing.assert_close(tbe.state_dict(), before, rtol=0, atol=0)


def test_it_takes_the_place_of_embedding_bags(place):
    device = place["device"]
    items, tags = nn.EmbeddingBag(9, 4, mode="sum").to(device), nn.EmbeddingBag(5, 6, mode="mean").to(device)
    tbe = TableBatchedEmbedding.from_embedding_bags(
        [items, tags, items], "sgd", 0.5, backend=place["backend"]
    )
    bags = [[[1, 2], [2]], [[], [0, 4, 4]], [[2], [8]]]
    inputs = [flatten([feature], device) for feature in bags]
    expected = torch.cat(
        [bag(i, o[:-1]) for bag, (i, o) in zip([items, tags, items], inputs, strict=True)], 1
    )
    out = tbe(*flatten(bags, device))
    assert_close(out, expected)
    (out.sin() + expected.sin()).sum().backward()
    assert_close(tbe.weights(), [bag.weight - 0.5 * bag.weight.grad for bag in (items, tags)])


@pytest.mark.parametrize(
    "options", [{"mode": "max"}, {"padding_idx": 0}, {"max_norm": 1}, {"scale_grad_by_freq": True}]
)
def test_a_bag_that_would_behave_differently_is_refused(options):
    with pytest.raises(ValueError, match="Bag 0"):
        TableBatchedEmbedding.from_embedding_bags([nn.EmbeddingBag(3, 2, **options)])


def compiler(place):
    """On a CPU, Inductor needs a C++ compiler. Without one, only the tracing is tested."""
    return "inductor" if place["device"] == "cuda" or shutil.which("g++") else "aot_eager"


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("second", [0, 1])
def test_the_compiler_neither_drops_nor_merges_the_steps_of_two_calls(second, deferred, place):
    tbe = TableBatchedEmbedding([Table(2, 1)], "sgd", 1.0, deferred=deferred, **place)
    weight = tbe.weights()[0].zero_()
    batches = [flatten([[[row]]], place["device"]) for row in range(2)]
    torch.compiler.reset()
    twice = torch.compile(lambda a, b: tbe(*a) + tbe(*b), fullgraph=True, backend=compiler(place))
    twice(batches[0], batches[second]).sum().backward()
    if deferred:
        tbe.step()
    assert weight[:, 0].tolist() == [second - 2, -second]


def test_export_is_refused():
    with pytest.raises(NotImplementedError, match="would not hold these tables"):
        torch.export.export(TableBatchedEmbedding(TABLES).quantize(), flatten([[[1]], [[0]]], "cpu"))


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("deferred", [False, True])
def test_it_compiles_into_one_graph_for_every_batch_size(deferred, place):
    eager = TableBatchedEmbedding(TABLES, deferred=deferred, **place)
    twin = copy.deepcopy(eager)
    torch.compiler.reset()

    def loss(tbe, *batch):
        return tbe(*batch).sin().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=compiler(place))
    for step, samples in enumerate([9, 14, 30]):
        batch = draw(np.random.default_rng(step), TABLES, samples, 3, place["device"])
        weights = torch.rand(len(batch[0]), device=place["device"])
        results = []
        for function, tbe in ((loss, eager), (compiled, twin)):
            leaf = weights.clone().requires_grad_()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                value = function(tbe, *batch, leaf)
            value.backward()
            if deferred:
                tbe.step()
            results.append([value, leaf.grad, *tbe.weights()])
        assert_close(*results)


@pytest.mark.slow_if_interpreted
def test_trains_under_autocast(place):
    device = place["device"]
    tbe = TableBatchedEmbedding([Table(8, 4)], lr=0.3, **place)
    batch, target = flatten([[[row] for row in range(8)]], device), torch.randn(8, 1, device=device)
    for _ in range(40):
        with torch.autocast(device, torch.bfloat16):
            loss = (tbe(*batch) @ torch.ones(4, 1, device=device) - target).square().mean()
        loss.backward()
    assert loss < 1e-3


def test_strided_arguments_and_two_calls_in_one_graph(place):
    tbe = TableBatchedEmbedding([Table(4, 2)], "sgd", 1.0, **place)
    before = tbe.weights()[0].clone()
    indices, offsets = (
        torch.tensor(v, device=place["device"])[1::2] for v in ([9, 1, 9, 3], [9, 0, 9, 1, 9, 2])
    )
    (tbe(indices, offsets) + tbe(indices[1:], offsets.clamp(max=1))).T.sum().backward()
    assert_close(before - tbe.weights()[0], torch.tensor([[0, 0], [1, 1], [0, 0], [2, 2]]))


@pytest.mark.parametrize("deferred", [False, True])
def test_a_batch_of_no_samples(deferred, place):
    tbe = TableBatchedEmbedding([Table(3, 2), Table(3, 5)], deferred=deferred, **place)
    out = tbe(*flatten([[], []], place["device"]))
    out.sum().backward()
    assert out.shape == (0, 7)
    assert not (deferred and tbe.step())


def test_casting_a_model_leaves_the_tables_as_they_are():
    tbe = TableBatchedEmbedding(TABLES, "adam")
    before = snapshot(tbe)
    nn.Sequential(tbe).half()
    assert_same(snapshot(tbe), before)


def test_the_backend_follows_the_device():
    tbe = TableBatchedEmbedding([Table(2, 2)])
    assert tbe.backend == "numba"
    if torch.cuda.is_available():
        assert tbe.cuda().backend == "triton"


def test_the_docstring_example():
    assert doctest.testmod(trainable) == (0, 5)
