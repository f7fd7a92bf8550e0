"""Each embedding optimiser is one class and one line in a table."""

import subprocess
import sys
from math import sqrt
from typing import get_args

import pytest
import torch

from ctrflow.config.train import EmbeddingOptimizer
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.optim.base import Rule
from ctrflow.kernels.optim.rules import RULES
from tests.kernels.cases import assert_close, flatten


class RowwiseRMSProp(Rule):
    """Unlike any built-in rule, it needs the count of steps and keeps no moments."""

    squares = "row"
    reads = ("eps", "beta2", "steps")

    @staticmethod
    def update(settings, grad, squared, moments, squares):
        squares = squares + (squared - squares) * settings.one_minus_beta2
        return (
            settings.lr * grad / (sqrt(squares * settings.inverse_bias_correction2) + settings.eps),
            moments,
            squares,
        )


@pytest.mark.parametrize("deferred", [False, True])
def test_a_new_optimizer_trains_in_every_back_end(deferred, place, monkeypatch):
    monkeypatch.setitem(RULES, "rmsprop", RowwiseRMSProp())
    options = {"eps": 0.01, "betas": (0.9, 0.5), "deferred": deferred}
    tbe = TableBatchedEmbedding([Table(4, 3)], "rmsprop", 0.1, **options, **place)
    expected, squares = tbe.weights()[0].cpu().double(), torch.zeros(4, 1, dtype=torch.float64)
    for step, rows in enumerate([[0, 2], [2, 3]], start=1):
        grad = torch.randn(2, 3)
        tbe(*flatten([[[row] for row in rows]], place["device"])).backward(grad.to(place["device"]))
        if deferred:
            tbe.step()
        squares[rows] = (squares[rows] + grad.square().mean(1, keepdim=True)) / 2
        expected[rows] -= 0.1 * grad / ((squares[rows] / (1 - 0.5**step)).sqrt() + 0.01)
    assert_close(tbe.weights()[0], expected)
    with pytest.raises(ValueError, match="trained by rowwise_adagrad or rmsprop"):
        TableBatchedEmbedding([Table(4, 3)], "adam").load_state_dict(tbe.state_dict())


def train_two_steps(name, place, eps=0.1, beta1=0.9, beta2=0.8):
    tbe = TableBatchedEmbedding([Table(1, 3)], name, 0.1, eps=eps, betas=(beta1, beta2), **place)
    tbe.weights()[0].zero_()
    for grad in ([[1.0, -2.0, 0.5]], [[3.0, 1.0, 0.0]]):
        tbe(*flatten([[[0]]], place["device"])).backward(torch.tensor(grad, device=place["device"]))
    return tbe.weights()[0]


@pytest.mark.parametrize("name", RULES)
def test_the_back_ends_agree_on_each_rule(name, on_triton):
    for place in (on_triton, {"device": "cpu", "backend": "numba"}):
        assert_close(
            train_two_steps(name, place), train_two_steps(name, {"device": "cpu", "backend": "torch"})
        )


@pytest.mark.parametrize("name", RULES)
def test_a_rule_depends_on_the_options_that_it_declares_and_no_others(name):
    cpu = {"device": "cpu"}
    for option in ("eps", "beta1", "beta2"):
        is_same = torch.equal(train_two_steps(name, cpu), train_two_steps(name, cpu, **{option: 0.5}))
        assert is_same != (option in RULES[name].reads), option


def test_the_config_offers_every_optimizer_in_the_table():
    assert set(get_args(EmbeddingOptimizer)) == set(RULES)


@pytest.mark.parametrize(("missing", "backend"), [(["triton"], "numba"), (["triton", "numba"], "torch")])
def test_a_config_needs_no_torch_and_a_cpu_neither_triton_nor_numba(missing, backend):
    code = f"""
import sys
import ctrflow.config.loading
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys({missing}))  # so that importing them fails
import torch
from ctrflow.kernels import Table, TableBatchedEmbedding
tbe = TableBatchedEmbedding([Table(1, 1)], "adam", 1.0)
weight = tbe.weights()[0].zero_()
tbe(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
assert weight.item() < -0.99 and tbe.backend == {backend!r}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
