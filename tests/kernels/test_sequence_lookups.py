"""Pooled and unpooled features in one module, against plain autograd in float64."""

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding

TABLES = [Table(9, 8, "mean"), Table(5, 8), Table(6, 1)]
SAMPLES = 5


def plainly(weights, tables, features, sequences, indices, offsets):
    bags = indices.split(offsets.diff().tolist())
    found = [weights[features[n // SAMPLES]][bag] for n, bag in enumerate(bags)]
    pooled = [torch.zeros(SAMPLES, 0)]
    for feature, table in list(enumerate(features))[sequences:]:
        own = found[feature * SAMPLES : (feature + 1) * SAMPLES]
        is_mean = tables[table].pooling == "mean"
        pooled.append(torch.stack([rows.sum(0) / (max(len(rows), 1) if is_mean else 1) for rows in own]))
    return torch.cat(pooled, 1), torch.cat(found[: sequences * SAMPLES])


@pytest.mark.parametrize(
    ("features", "sequences", "longest"),
    [([0, 1, 0, 2, 1], 2, 6), ([1, 0, 2], 1, 2), ([0, 1], 2, 4), ([0, 0], 1, 1)],
    ids=["shared tables", "a table of its own", "nothing pooled", "no ids"],
)
def test_a_row_steps_once_by_its_gradients_from_both_results(features, sequences, longest, place):
    rng, tables = np.random.default_rng(0), TABLES[: max(features) + 1]
    lengths = rng.integers(longest, size=(len(features), SAMPLES))
    ids = [
        rng.integers(tables[table].rows, size=own.sum()) for table, own in zip(features, lengths, strict=True)
    ]
    indices, offsets = torch.tensor(np.concatenate(ids)), torch.tensor(np.append(0, lengths.cumsum()))
    module = TrainerEmbedding(
        tables, sequences=sequences, features=features, optimizer="adagrad", lr=0.5, eps=0.1, **place
    )
    weights = [weight.normal_().cpu().double().requires_grad_() for weight in module.weights()]
    count = lengths[:sequences].sum()

    pooled, items = module.look_up(indices.to(place["device"]), offsets.to(place["device"]), count + 3)
    (pooled.sin().sum() + items.cos().sum()).backward()

    expected = plainly(weights, tables, features, sequences, indices, offsets)
    (expected[0].sin().sum() + expected[1].cos().sum()).backward()
    close = {"check_dtype": False, "check_device": False, "rtol": 1e-5, "atol": 1e-5}
    torch.testing.assert_close((pooled, items[:count]), expected, **close)
    assert items[count:].tolist() == [[0] * 8] * 3
    stepped = [weight - 0.5 * weight.grad / (weight.grad.abs() + 0.1) for weight in weights]
    torch.testing.assert_close(module.weights(), stepped, **close)
