"""Batches, and a module beside its reference."""

import numpy as np
import pytest
import torch

from ctrflow.kernels import TableBatchedEmbedding
from tests.kernels.reference import Reference

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
MOMENTA = ["momentum", "nesterov"]  # their state is a part of Adam's, so fewer tests take them
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def quick_then_slow(quick, slow):
    """Parameters for a test. Where Triton is interpreted, `make test` takes only the `quick` ones."""
    cases = (case if isinstance(case, tuple) else (case,) for case in slow)
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow_if_interpreted) for case in cases)]


def flatten(bags, device, dtype=torch.int64):
    """`bags[feature][sample]` is a list of ids."""
    flat = [bag for feature_bags in bags for bag in feature_bags]
    indices = torch.tensor([row for bag in flat for row in bag], dtype=dtype, device=device)
    return indices, torch.tensor(np.cumsum([0, *map(len, flat)]), dtype=dtype, device=device)


def draw(rng, tables, samples, longest, device, dtype=torch.int64, skew=1):
    """One feature for each of `tables`. Lengths are uniform from 0, and a higher `skew` favours low ids."""
    lengths = rng.integers(longest + 1, size=(len(tables), samples))
    ids = [rng.random(n.sum()) ** skew * table.rows for table, n in zip(tables, lengths, strict=True)]
    arrays = np.concatenate(ids).astype(np.int64), np.cumsum([0, *lengths.flat])
    return tuple(torch.from_numpy(array).to(device, dtype) for array in arrays)


def pair(tables, optimizer, place, lr=0.1, eps=1e-2, **options):
    """This eps keeps the adaptive steps from magnifying the rounding of a sum that is nearly zero."""
    tbe = TableBatchedEmbedding(tables, optimizer, lr, eps=eps, **options, **place)
    for weight in tbe.weights():
        weight.normal_()
    shared = {name: options[name] for name in ("features", "betas", "weight_decay") if name in options}
    return tbe, Reference(tables, tbe.weights(), optimizer, lr, eps=eps, **shared)


def assert_close(ours, expected, tolerance=3e-5):
    if isinstance(ours, list):
        ours, expected = (torch.cat([part.flatten() for part in parts]) for parts in (ours, expected))
    torch.testing.assert_close(
        ours.detach().cpu().double(), expected.detach().cpu().double(), rtol=tolerance, atol=tolerance
    )


def backward_both(tbe, reference, indices, offsets, weighted=False, tolerance=3e-5):
    """Checks the output, and the gradients of per-sample weights."""
    ours = theirs = None
    if weighted:
        theirs = torch.randn(len(indices), requires_grad=True)
        ours = theirs.detach().to(indices.device).requires_grad_()
    out, expected = tbe(indices, offsets, ours), reference(indices, offsets, theirs)
    assert_close(out, expected, tolerance)
    grad = torch.randn(out.shape).to(out.dtype)
    out.backward(grad.to(out.device))
    expected.backward(grad.double())
    if weighted:
        assert_close(ours.grad, theirs.grad, tolerance)


def assert_follows(tbe, reference, batches, weighted=False, tolerance=3e-5):
    for batch in batches:
        backward_both(tbe, reference, *batch, weighted, tolerance)
        reference.step()
    assert_close(tbe.weights(), reference.weights, tolerance)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
