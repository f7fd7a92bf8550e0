"""Tables and outputs of 16 bits, and int8 tables."""

import numpy as np
import pytest
import torch

from ctrflow.kernels import QuantizedEmbedding, Table, TableBatchedEmbedding
from tests.kernels.cases import (
    OPTIMIZERS,
    assert_close,
    assert_same,
    backward_both,
    draw,
    flatten,
    pair,
    quick_then_slow,
)
from tests.kernels.reference import Reference

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@halves
@pytest.mark.parametrize("optimizer", quick_then_slow(OPTIMIZERS[-1:], OPTIMIZERS[:-1]))
def test_a_16_bit_row_lands_beside_its_exact_value(optimizer, dtype, place):
    tables = [Table(30, 16), Table(7, 12, "mean")]
    tbe, reference = pair(tables, optimizer, place, dtype=dtype, weight_decay=0.1 * (optimizer == "adam"))
    backward_both(tbe, reference, *draw(np.random.default_rng(0), tables, 20, 3, place["device"]))
    reference.step()
    for ours, exact in zip(tbe.weights(), reference.weights, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(
            ours.cpu().double(), exact.detach(), rtol=torch.finfo(dtype).eps, atol=2e-5
        )


@pytest.mark.slow_if_interpreted
@halves
@pytest.mark.parametrize(("start", "last_bit"), [(1.5, None), (-1.5, None), (2e-6, 2.0**-24)])
def test_steps_below_the_last_bit_add_up(start, last_bit, dtype, place):
    """Rounding to nearest would leave every weight as it was."""
    step, steps = (last_bit or torch.finfo(dtype).eps) / 10, 5
    tbe = TableBatchedEmbedding([Table(32, 128)], "sgd", step, dtype=dtype, **place)
    before = tbe.weights()[0].fill_(start).double()
    for _ in range(steps):
        tbe(*flatten([[list(range(32))]], place["device"])).sum().backward()
    moved = (before - tbe.weights()[0].double()) / (step * steps)
    assert moved.mean().item() == pytest.approx(1, abs=0.08)
    assert (moved.mean(0) - 1).abs().max() < 1.2 and (moved.mean(1) - 1).abs().max() < 0.6


@halves
def test_both_back_ends_round_alike(dtype, on_triton):
    modules = [TableBatchedEmbedding([Table(9, 32)], "sgd", 2**-7, dtype=dtype, **p) for p in (on_triton, {})]
    modules[0].load_state_dict(modules[1].state_dict())
    for grad in torch.randn(3, 9, 32):
        for tbe, device in zip(modules, (on_triton["device"], "cpu"), strict=True):
            tbe(*flatten([[[row] for row in range(9)]], device)).backward(grad.to(device))
    assert_same(modules[0].weights()[0].cpu(), modules[1].weights()[0])


@halves
def test_a_16_bit_output_is_summed_in_32_bits(dtype, place):
    tables = [Table(30, 16), Table(7, 4, "mean")]
    tbe, reference = pair(tables, "sgd", place, output_dtype=dtype)
    batch = draw(np.random.default_rng(0), tables, 6, 50, place["device"])
    assert tbe(*batch).dtype == dtype
    backward_both(tbe, reference, *batch, tolerance=torch.finfo(dtype).eps)
    reference.step()
    assert_close(tbe.weights(), reference.weights)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_int8_rows_are_within_half_a_step_and_pool_exactly(pooling, place):
    tables, features, device = [Table(20, 16, pooling), Table(6, 5, pooling)], [1, 0, 1], place["device"]
    tbe, _ = pair(tables, "sgd", place, features=features, weight_decay=1.0)
    tbe.weights()[0][3] = 0.25  # a row with no range
    batch = draw(np.random.default_rng(0), [tables[t] for t in features], 9, 4, device)
    tbe(*batch).sum().backward()  # leaves decay owing
    small = QuantizedEmbedding(tables, features=features, **place)
    small.load_state_dict(tbe.quantize().state_dict())

    rounded = []
    for weight in tbe.weights():
        lowest, highest = weight.cpu().double().aminmax(dim=1, keepdim=True)
        step = ((highest - lowest) / 255).clamp(min=1e-30)
        rounded.append(((weight.cpu() - lowest) / step).round() * step + lowest)
    weights = torch.randn(len(batch[0]), device=device, requires_grad=True)
    out = small(*batch, weights)
    assert_close(out, Reference(tables, rounded, "sgd", 0, features)(*batch, weights))
    assert not out.requires_grad
    assert small.state_dict()["_weight"].element_size() == 1


def test_a_row_that_is_not_finite_is_not_quantised():
    tbe = TableBatchedEmbedding([Table(3, 4), Table(5, 4)])
    tbe.weights()[1][2, 1] = float("nan")
    with pytest.raises(ValueError, match="Table 1, row 2"):
        tbe.quantize()
