"""Each embedding optimiser is one class and one line in a table."""

from __future__ import annotations

import subprocess
import sys
from typing import get_args

import pytest
import torch

from ctrflow.config.train import EmbeddingOptimizer
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.optim.base import Rule, tl
from ctrflow.kernels.optim.rules import RULES
from tests.kernels.cases import assert_close, flatten


class RowwiseRMSProp(Rule):
    """Unlike any built-in rule, it needs the count of steps and keeps no moments."""

    squares = "row"
    reads = ("eps", "beta2", "steps")

    @staticmethod
    def in_torch(settings, grad, squares):
        squares.lerp_(grad.square().mean(1), 1 - settings.beta2)
        root = (squares / (1 - settings.beta2**settings.steps)).sqrt()
        return -settings.lr * grad / (root[:, None] + settings.eps)

    @staticmethod
    def in_triton(settings, grad, moments, squares, dim):
        squares += (tl.sum(grad * grad, 1, keep_dims=True) / dim - squares) * settings.one_minus_beta2
        root = tl.sqrt(squares / settings.bias_correction2)
        return settings.lr * grad / (root + settings.eps), moments, squares


@pytest.mark.parametrize("deferred", [False, True])
def test_a_new_optimizer_trains_in_both_back_ends(deferred, place, monkeypatch):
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
def test_a_rules_two_updates_agree(name, on_triton):
    assert_close(train_two_steps(name, on_triton), train_two_steps(name, {"device": "cpu"}))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_depends_on_the_options_that_it_declares_and_no_others(name):
    cpu = {"device": "cpu"}
    for option in ("eps", "beta1", "beta2"):
        is_same = torch.equal(train_two_steps(name, cpu), train_two_steps(name, cpu, **{option: 0.5}))
        assert is_same != (option in RULES[name].reads), option


def test_the_config_offers_every_optimizer_in_the_table():
    assert set(get_args(EmbeddingOptimizer)) == set(RULES)


def test_a_config_needs_no_torch_and_the_cpu_back_end_no_triton():
    code = """
import sys
import ctrflow.config.loading
assert "torch" not in sys.modules
sys.modules["triton"] = None  # so that importing it fails
import torch
from ctrflow.kernels import Table, TableBatchedEmbedding
tbe = TableBatchedEmbedding([Table(1, 1)], "adam", 1.0)
weight = tbe.weights()[0].zero_()
tbe(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
assert weight.item() < -0.99
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
