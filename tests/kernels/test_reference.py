"""Every back end against float64. Triton runs compiled on a GPU, and in its interpreter elsewhere."""

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table
from tests.kernels.cases import (
    MOMENTA,
    OPTIMIZERS,
    assert_close,
    assert_follows,
    backward_both,
    draw,
    flatten,
    pair,
    quick_then_slow,
)


@pytest.mark.parametrize("seed", quick_then_slow(range(3), range(3, 32)))
def test_random_modules_and_batches(seed, place):
    rng = np.random.default_rng(seed)
    poolings = ["none"] if seed % 5 == 0 else ["sum", "sum", "mean"]
    tables = [
        Table(
            rng.choice([1, 3, 63, 64, 1000, 5000]),
            rng.choice([1, 3, 8, 16, 16, 33, 128]),
            rng.choice(poolings),
        )
        for _ in range(rng.integers(1, 4))
    ]
    features = rng.permutation(
        [*range(len(tables)), *rng.integers(len(tables), size=rng.integers(3))]
    ).tolist()
    deferred, weighted, padded = (bool(flag) for flag in rng.random(3) < 0.35)
    options = {"features": features, "weight_decay": rng.choice([0, 0.5]), "deferred": deferred}
    tbe, reference = pair(tables, (OPTIMIZERS + MOMENTA)[seed % 6], place, **options)
    dtype = [torch.int32, torch.int64][rng.integers(2)]
    for _ in range(2):
        shape = [(70, 1), (40, 6), (5, 70), (1, 3)][rng.integers(4)]
        indices, offsets = draw(rng, [tables[t] for t in features], *shape, place["device"], dtype, skew=3)
        if padded:
            indices = torch.cat([indices, indices.new_full((rng.integers(200),), -7)])
        backward_both(tbe, reference, indices, offsets, weighted)
        if deferred:
            assert_close(tbe.grad_norm(), reference.grad_norm())
            tbe.step()
        reference.step()
    assert_close(tbe.weights(), reference.weights)


@pytest.mark.parametrize("dim", quick_then_slow([8], [200]))
@pytest.mark.parametrize(
    ("before", "run", "after"),
    quick_then_slow(
        [(0, 63, 3), (0, 64, 3), (0, 128, 0), (1, 64, 3), (63, 65, 3), (31, 2, 0), (5, 700, 3)],
        [(0, 2048, 0)],
    ),
)
def test_runs_of_one_row_around_the_ends_of_chunks_and_tiles(before, run, after, dim, place):
    """The second table starts with the row on which the first ends, and the two must not be summed."""
    ids = [0] * before + [1] * run + [2] * after
    bags = [[ids[start::4] for start in range(4)], [[ids[-1]], [], [3], [ids[-1]]]]
    tbe, reference = pair([Table(4, dim), Table(4, dim)], "rowwise_adagrad", place)
    assert_follows(tbe, reference, [flatten(bags, place["device"])], tolerance=2e-4)


@pytest.mark.parametrize("optimizer", quick_then_slow(OPTIMIZERS[-1:], OPTIMIZERS[:-1]))
def test_empty_repeated_and_long_bags(optimizer, place):
    tables = [Table(5, 4, "mean"), Table(5, 4, "sum"), Table(5, 2, "mean")]
    mixed = [[1], [], [2, 2], [0, 1, 2, 3, 4] * 30]
    batches = [[mixed, mixed, [[]] * 4], [[[], []]] * 3, [mixed] * 3]
    tbe, reference = pair(tables, optimizer, place, weight_decay=0.1)
    assert_follows(tbe, reference, [flatten(bags, place["device"]) for bags in batches])


@pytest.mark.parametrize(
    ("dims", "weighted"), quick_then_slow([((4, 6), True)], [((128, 20), False), ((600, 1), True)])
)
def test_a_few_very_long_bags_among_short_ones(dims, weighted, place):
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, size=(3, 30))
    lengths[0, 0], lengths[0, 3], lengths[1, 29], lengths[2, 7] = 300, 257, 700, 290
    bags = [[rng.integers(50, size=length).tolist() for length in some] for some in lengths]
    tables = [Table(50, dims[0], "mean"), Table(50, dims[1])]
    tbe, reference = pair(tables, "sgd", place, features=[1, 0, 1], weight_decay=0.1)
    assert_follows(tbe, reference, [flatten(bags, place["device"])] * 2, weighted, tolerance=2e-4)
    bags[1][29][650] = 50
    tbe(*flatten(bags, place["device"]))
    with pytest.raises(IndexError, match=rf"indices\[{lengths[:2].sum() - 50}\]. It belongs to feature 1"):
        tbe.check()


@pytest.mark.slow_if_interpreted
def test_a_large_batch_of_very_short_bags(place):
    """One Triton program then pools several tiles of bags."""
    tables, samples = [Table(900, 128, "mean")], 150_001 if place["device"] == "cuda" else 151
    tbe, reference = pair(tables, "sgd", place)
    batch = draw(np.random.default_rng(0), tables, samples, 2, place["device"])
    assert_follows(tbe, reference, [batch], tolerance=2e-4)


@pytest.mark.parametrize("features", [[0, 1], [1, 0, 1]])
def test_one_id_in_every_bag_and_one_on_average(features, place):
    tbe, reference = pair([Table(5, 4), Table(9, 4, "sum")], "adagrad", place, features=features)
    one_hot = [[[feature], [4], [3 - feature]] for feature in range(len(features))]
    uneven = [[[1, 2], [], [3]]] * len(features)
    assert_follows(tbe, reference, [flatten(bags, place["device"]) for bags in (one_hot, uneven)])


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("dim", [600, 4096])
def test_rows_wider_than_a_warp(dim, place):
    tbe, reference = pair([Table(3, dim)], "rowwise_adagrad", place, weight_decay=0.1)
    assert_follows(tbe, reference, [flatten([[[0, 2], [2] * 40]], place["device"])] * 2)


def test_ids_of_many_digits(place):
    rows = 2**22 + 5
    tbe, reference = pair([Table(rows, 1), Table(9, 1)], "sgd", place)
    ids = [rows - 1, 0, 2**22, 2**11, 2**22 - 1, rows - 1, 2**16, 0, 2**22]
    assert_follows(tbe, reference, [flatten([[ids, ids], [[8], []]], place["device"])])


def test_saved_momentum_is_not_taken_for_adams_moments():
    (saved, _), (adam, _) = (pair([Table(2, 3)], optimizer, {}) for optimizer in ("nesterov", "adam"))
    with pytest.raises(ValueError, match="trained by momentum or nesterov"):
        adam.load_state_dict(saved.state_dict())


def test_decay_reaches_rows_that_are_seldom_or_never_read(place):
    tbe, reference = pair([Table(4, 4)], "adagrad", place, weight_decay=0.3)
    for step, row in enumerate([0, 1, 1, 1, 0, 2]):
        tbe.lr = reference.lr = 0.5 / (step + 1)
        backward_both(tbe, reference, *flatten([[[row]]], place["device"]))
        reference.step()
        if step == 2:
            assert_close(tbe.weights(), reference.weights)
    assert_close(tbe.weights(), reference.weights)


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("sgd", torch.optim.SGD, {"weight_decay": 0.2}),
        ("adam", torch.optim.AdamW, {"weight_decay": 0.2, "eps": 1e-2}),
        # These add their decay to the gradient, so they are compared without it.
        ("adagrad", torch.optim.Adagrad, {"eps": 1e-2}),
        ("momentum", torch.optim.SGD, {"momentum": 0.9}),
        ("nesterov", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_reference_steps_as_torch_does_when_every_row_is_read(name, theirs, options):
    _, reference = pair([Table(2, 3)], name, {}, weight_decay=options.get("weight_decay", 0))
    weight = reference.weights[0].detach().clone().requires_grad_()
    optimizer = theirs([weight], 0.1, **options)
    for _ in range(4):
        reference(*flatten([[[0], [1]]], "cpu")).sin().sum().backward()
        reference.step()
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
    assert_close(reference.weights[0], weight, 1e-12)
