"""Backward keeps the gradients, and `step()` applies them."""

import copy

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from tests.kernels.cases import assert_close, assert_same, backward_both, draw, flatten, pair, snapshot

TABLES = [Table(12, 16), Table(40, 3, "mean")]


def batch(seed, place):
    return draw(np.random.default_rng(seed), TABLES, 10, 3, place["device"])


def test_accumulated_and_clipped_gradients(place):
    tbe, reference = pair(TABLES, "adam", place, deferred=True, weight_decay=0.1)
    for step in range(2):
        before = snapshot(tbe)
        for part in range(3):
            backward_both(tbe, reference, *batch(3 * step + part, place))
        assert_same(snapshot(tbe), before)
        assert_close(tbe.grad_norm(), reference.grad_norm())
        assert not tbe.step(scale=0.5 / tbe.grad_norm())
        reference.step(0.5 / reference.grad_norm())
    assert_close(tbe.weights(), reference.weights)


@pytest.mark.parametrize(
    ("value", "options"), [(np.inf, {}), (np.nan, {}), (1, {"skip": True}), (1, {"scale": np.nan})]
)
def test_a_skipped_step_changes_nothing(value, options, place):
    tbe, reference = pair(TABLES, "adam", place, deferred=True, weight_decay=0.1, output_dtype=torch.float16)
    before = snapshot(tbe)
    out = tbe(*flatten([[[1], [2]], [[3], [4]]], place["device"]))
    grad = torch.ones_like(out)
    grad[1, -1] = value
    out.backward(grad)
    assert tbe.step(**options)
    assert_same(snapshot(tbe), before)

    backward_both(tbe, reference, *batch(0, place), tolerance=1e-3)
    tbe.step(scale=1 / 8)
    reference.step(1 / 8)
    assert_close(tbe.weights(), reference.weights)


def test_a_bad_batch_or_learning_rate_skips_the_whole_step(place):
    tbe = TableBatchedEmbedding(TABLES, "adam", weight_decay=1, deferred=True, **place)
    before = snapshot(tbe)
    for row in (12, 0):
        tbe(*flatten([[[row]], [[1]]], place["device"])).sum().backward()
    assert tbe.step()
    tbe.lr = torch.tensor(np.nan)
    tbe(*batch(0, place)).sum().backward()
    assert tbe.step()
    tbe.lr = 0.01
    assert_same(snapshot(tbe), before)


@pytest.mark.parametrize(
    "forget", [lambda tbe: tbe.zero_grad(), lambda tbe: tbe.load_state_dict(snapshot(tbe))]
)
def test_waiting_gradients_are_forgotten(forget):
    tbe = TableBatchedEmbedding([Table(1, 1)], deferred=True)
    tbe(*flatten([[[0]]], "cpu")).sum().backward()
    forget(tbe)
    tbe(*flatten([[[0]]], "cpu")).sum().backward()
    assert tbe.grad_norm() == 1


def test_replicas_that_share_gradients_stay_equal(place):
    first, reference = pair(TABLES, "rowwise_adagrad", place, deferred=True)
    replicas = [first, copy.deepcopy(first)]
    for step in range(2):
        for rank, replica in enumerate(replicas):
            backward_both(replica, reference, *batch(2 * step + rank, place))
        keys, values = map(torch.cat, zip(*(replica.take_gradients() for replica in replicas), strict=True))
        for replica in replicas:
            replica.add_gradients(keys, values)
            replica.step(scale=0.5)
        reference.step(0.5)
    assert_same(snapshot(replicas[0]), snapshot(replicas[1]))
    assert_close(first.weights(), reference.weights)


def test_taken_gradients_have_one_slot_for_each_index(place):
    tbe = TableBatchedEmbedding([Table(9, 2), Table(9, 1)], deferred=True, **place)
    tbe(*flatten([[[7, 2, 7]], [[5]]], place["device"])).sum().backward()
    keys, values = tbe.take_gradients()
    assert keys.tolist() == [2, 7, 2**32 + 5, -1]
    assert values.tolist() == [[1, 1], [2, 2], [1, 0], [0, 0]]
    with pytest.raises(RuntimeError, match="No gradients are waiting"):
        tbe.step()


@pytest.mark.parametrize("key", [12, 2 * 2**32, -2, 2**31])
def test_a_key_that_is_no_row_is_reported(key, place):
    tbe = TableBatchedEmbedding(TABLES, "adam", weight_decay=1, deferred=True, **place)
    before = snapshot(tbe)
    tbe.add_gradients(
        torch.tensor([3, key], device=place["device"]), torch.ones(2, 16, device=place["device"])
    )
    tbe.step()
    with pytest.raises(IndexError, match="in slot 1"):
        tbe.check()
    assert_same(snapshot(tbe), before)
