"""What is particular to a CPU: threads, huge pages, and the choice of a library for matrix products."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.embedding.arguments import SummedGradients
from ctrflow.kernels.embedding.numba import backend, threads
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding
from ctrflow.kernels.optim.rules import RULES
from ctrflow.models import layers
from tests.kernels.cases import (
    MOMENTA,
    OPTIMIZERS,
    assert_close,
    assert_follows,
    assert_same,
    backward_both,
    draw,
    flatten,
    pair,
    snapshot,
)

NUMBA = {"backend": "numba", "device": "cpu"}
TABLES, FEATURES = [Table(70_000, 48), Table(3, 130, "mean"), Table(900, 1)], [0, 1, 0, 2]


def large_batches():
    """Two batches that are large enough for seven threads."""
    rng = np.random.default_rng(0)
    return [draw(rng, [TABLES[table] for table in FEATURES], 700, 9, "cpu", skew=4) for _ in range(2)]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_any_number_of_threads_gives_the_same_bits(optimizer, set_threads):
    torch.manual_seed(0)
    first, reference = pair(TABLES, optimizer, NUMBA, features=FEATURES, weight_decay=0.1, eps=1.0)
    batches, states = large_batches(), []
    for count in (1, 2, 3, 7):
        set_threads(count)
        assert threads.thread_count(len(batches[0][0]) * 130) == count
        tbe = copy.deepcopy(first)
        for batch in batches:
            tbe(*batch).backward(torch.ones(700, 227).cumsum(0) % 7)
        states.append(snapshot(tbe))
        assert_same(states[-1], states[0])
    assert_follows(first, reference, batches, weighted=True, tolerance=3e-4)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *MOMENTA])
def test_a_deferred_step_gives_the_fused_steps_bits_in_any_number_of_threads(optimizer, set_threads):
    options = {"features": FEATURES, "weight_decay": 0.1, **NUMBA}
    fused = TableBatchedEmbedding(TABLES, optimizer, **options)
    start, grad, norms = snapshot(fused), torch.randn(700, 227), []
    for batch in large_batches():
        fused(*batch).backward(grad)
    deferred = TableBatchedEmbedding(TABLES, optimizer, deferred=True, **options)
    for count in (1, 2, 3, 7):
        set_threads(count)
        deferred.load_state_dict(start)
        for batch in large_batches():
            deferred(*batch).backward(grad)
            keys = deferred._pending.merged(deferred._store()).keys
            assert (keys.diff() > 0).all() and keys[0] >= 0
            assert threads.thread_count(len(keys) * 130) == count
            norms.append(deferred.grad_norm())
            assert not deferred.step()
        assert_same(snapshot(deferred), snapshot(fused))
        assert_same(norms[-2:], norms[:2])


@pytest.mark.parametrize("calls", [1, 2])
def test_clipped_gradients_in_several_threads_match_float64(calls, set_threads, monkeypatch):
    for name in ("backward", "apply_gradients"):  # a fall back to PyTorch would fail
        monkeypatch.delattr(backend.pytorch, name)
    set_threads(3)
    torch.manual_seed(0)
    tbe, reference = pair(TABLES, "adam", NUMBA, features=FEATURES, weight_decay=0.1, deferred=True)
    for weighted in (False, True):
        for batch in large_batches()[:calls]:
            backward_both(tbe, reference, *batch, weighted, tolerance=3e-4)
        assert_close(tbe.grad_norm(), reference.grad_norm())
        assert not tbe.step(scale=10 / tbe.grad_norm())
        reference.step(10 / reference.grad_norm())
    assert_close(tbe.weights(), reference.weights)


def test_gradients_that_replicas_sum_as_a_dense_tensor_step_alike(set_threads):
    set_threads(3)
    direct = TrainerEmbedding(TABLES, features=FEATURES, optimizer="adam", deferred=True, **NUMBA)
    dense, grad = copy.deepcopy(direct), torch.randn(700, 227)
    for batch in large_batches():
        for module in (direct, dense):
            module(*batch).backward(grad)
        dense.add_dense_gradients(dense.take_dense_gradients())
        assert not (direct.step(0.5) or dense.step(0.5))
    assert_same(snapshot(dense), snapshot(direct))


def test_slots_may_come_in_any_order_and_keys_that_name_no_row_are_passed_over():
    tbe = TrainerEmbedding([Table(2, 2), Table(2, 1)], optimizer="sgd", lr=1.0, **NUMBA)
    keys = torch.tensor([2**32 + 1, -1, 2, 0, 2**32 + 2, 2 * 2**32, -(2**63), 2**32 - 1, 2**32, 2**63 - 1])
    summed = SummedGradients(keys, torch.arange(20.0).view(2, 10).T, torch.zeros(10))
    scalars = torch.tensor(-2.0), torch.tensor(False)
    backend.apply_gradients(tbe._layout, tbe._store(), RULES["sgd"], summed, *scalars)
    assert [weight.tolist() for weight in tbe.weights()] == [[[6, 26], [0, 0]], [[16], [0]]]
    assert tbe._weight.count_nonzero() == 3


def test_a_deferred_batch_of_empty_bags_changes_no_row():
    tbe = TableBatchedEmbedding([Table(2, 4)], deferred=True, **NUMBA)
    before = snapshot(tbe)
    tbe(*flatten([[[], []]], "cpu")).sum().backward()
    assert tbe.grad_norm() == 0 and not tbe.step()
    assert_same(snapshot(tbe), before)


def test_every_thread_works_and_an_error_in_one_reaches_the_caller():
    assert threads.in_torch_threads(3, lambda taken, value: value, 5) == [5, 5, 5]
    turns = iter(range(3))

    def work(taken):
        if next(turns) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.in_torch_threads(3, work)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_large_tables_ask_for_huge_pages():
    (weight,) = TableBatchedEmbedding([Table(1 << 17, 16)]).weights()
    middle, maps = weight[1 << 16].data_ptr(), Path("/proc/self/smaps").read_text()
    found = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    (flags,) = [flags for start, stop, flags in found if int(start, 16) <= middle < int(stop, 16)]
    assert "hg" in flags.split()


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_as_a_convolution_matches_float64(has_bias, monkeypatch, set_threads):
    monkeypatch.setattr(layers, "convolves_faster", lambda: True)
    set_threads(2)  # with one, torch does not use oneDNN
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in [(301, 310), (99, 304), (99,)]]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    grad, results = torch.randn(301, 99), []
    for x, weight, bias in (ours, exact):
        with torch.profiler.profile() as profile:
            out = layers.product(x[:, 3:303], weight[:, :300], bias if has_bias else None)
        assert ("aten::conv2d" in [event.name for event in profile.events()]) == (x.dtype == torch.float32)
        out.backward(grad.to(out.dtype))
        results.append([out, x.grad, weight.grad, *[bias.grad] * has_bias])
    assert_close(*results, tolerance=1e-4)


@pytest.mark.slow
def test_optimizers_that_other_processes_compiled_stay_apart(tmp_path):
    code = """
import sys, torch
from tests.kernels.test_optimizers import train_two_steps
for name in sys.argv[1:]:
    ours, plain = (train_two_steps(name, {"device": "cpu", "backend": way}) for way in ("numba", "torch"))
    torch.testing.assert_close(ours, plain)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for names in (["sgd"], ["momentum"], ["nesterov"], ["momentum", "nesterov", "sgd"]):
        done = subprocess.run(
            [sys.executable, "-c", code, *names], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("changed", [[0, 2, 2], [0, 1, 10**9]])
def test_offsets_that_change_behind_autograds_back_are_refused(changed, deferred):
    offsets = np.array([0, 1, 2])
    out = TableBatchedEmbedding([Table(2, 4), Table(900, 4)], deferred=deferred)(
        torch.tensor([0, 899]), torch.from_numpy(offsets)
    )
    offsets[:] = changed
    with pytest.raises(ValueError, match="changed between forward and backward"):
        out.sum().backward()


def test_the_callers_tensors_can_still_be_resized():
    batch, grad = [torch.tensor([1]), torch.tensor([0, 1]), torch.ones(1)], torch.ones(1, 4)
    out = TableBatchedEmbedding([Table(2, 4)])(*batch)
    out.backward(grad)
    assert [tensor.detach().resize_(99).numel() for tensor in (*batch, grad)] == [99] * 4


def test_weights_with_strides_can_be_assigned(place):
    tbe = TableBatchedEmbedding([Table(2, 4)], **place)
    state = tbe.state_dict() | {"_weight": torch.arange(16.0, device=place["device"])[::2]}
    tbe.load_state_dict(state, assign=True)
    assert tbe(*flatten([[[1]]], place["device"])).tolist() == [[8, 10, 12, 14]]


def test_a_large_dense_layer_compiles_whole():
    layer, x = layers.Dense(304, 99, relu=True), torch.randn(301, 304)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
