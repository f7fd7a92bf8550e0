"""What is particular to a CPU: threads, huge pages, and the choice of a library for matrix products."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.embedding.numba import threads
from ctrflow.models import layers
from tests.kernels.cases import assert_close, assert_follows, assert_same, draw, pair, snapshot

NUMBA = {"backend": "numba", "device": "cpu"}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_any_number_of_threads_gives_the_same_bits(optimizer, set_threads):
    torch.manual_seed(0)
    tables, features = [Table(70_000, 48), Table(3, 130, "mean"), Table(900, 1)], [0, 1, 0, 2]
    first, reference = pair(tables, optimizer, NUMBA, features=features, weight_decay=0.1, eps=1.0)
    rng, states = np.random.default_rng(0), []
    batches = [draw(rng, [tables[table] for table in features], 700, 9, "cpu", skew=4) for _ in range(2)]
    for count in (1, 2, 3, 7):
        set_threads(count)
        assert threads.thread_count(len(batches[0][0]) * 130) == count
        tbe = copy.deepcopy(first)
        for batch in batches:
            tbe(*batch).backward(torch.ones(700, 227).cumsum(0) % 7)
        states.append(snapshot(tbe))
        assert_same(states[-1], states[0])
    assert_follows(first, reference, batches, weighted=True, tolerance=3e-4)


def test_every_thread_works_and_an_error_in_one_reaches_the_caller():
    assert threads.in_threads(3, lambda taken, value: value, 5) == [5, 5, 5]
    turns = iter(range(3))

    def work(taken):
        if next(turns) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.in_threads(3, work)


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
