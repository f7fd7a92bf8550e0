"""Each architecture against its paper's equations, written out for one sample in float64."""

import pkgutil
from itertools import combinations

import numpy as np
import pytest
import torch

from ctrflow.config.model import ARCHITECTURES, ModelConfig
from ctrflow.models.base import Fields
from ctrflow.models.dcn_v2 import LINEAR_GAIN, PAIR_GAIN, VECTOR_GAIN

DIM = 4


def sample(kind, dense=2, crosses=(), **options):
    """The model's logit, its weights, and the sample: dense values, and what each lookup pooled."""
    torch.manual_seed(0)
    config = ModelConfig(embedding_dim=DIM, hidden=(6, 5), dropout=0.5, **options)
    model = (
        pkgutil.resolve_name(ARCHITECTURES[kind])(Fields(dense, 3, frozenset(crosses)), config)
        .double()
        .eval()
    )
    for parameter in model.parameters():
        parameter.data.normal_(0.1, 0.5)
    x, pooled = torch.randn(3, dense).double(), [torch.randn(3, dim).double() for _, dim, _ in model.lookups]
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return model(x, torch.cat(pooled, 1))[1].item(), weights, x[1].numpy(), [p[1].numpy() for p in pooled]


def mlp(w, name, x):
    for layer in (0, 2):
        x = np.maximum(w[f"{name}.{layer}.weight"][:, : len(x)] @ x + w[f"{name}.{layer}.bias"], 0)
    assert x.any()
    return x


def head(w, *parts):
    x = np.concatenate(parts)
    return (w["head.weight"][:, : len(x)] @ x + w["head.bias"]).item()


def test_wide_deep_gives_crosses_to_the_wide_part_only():
    logit, w, x, pooled = sample("wide_deep", crosses=[1])
    assert [len(vector) for vector in pooled] == [DIM, DIM, 1, 1, 1]
    wide = w["wide.weight"] @ x + np.sum(pooled[2:])
    assert logit == pytest.approx(wide + head(w, mlp(w, "deep", np.concatenate([x, *pooled[:2]]))))


def test_dcn():
    logit, w, dense, pooled = sample("dcn", cross_layers=3)
    x = x0 = np.concatenate([dense, *pooled])
    for n in range(3):
        x = np.outer(x0, x) @ w[f"cross.{n}.weight.weight"][0] + w[f"cross.{n}.bias"] + x
    assert logit == pytest.approx(head(w, x, mlp(w, "deep", x0)))


@pytest.mark.parametrize("structure", ["stacked", "parallel"])
@pytest.mark.parametrize(("rank", "bottom"), [(None, None), (2, (3,))])
def test_dcn_v2(structure, rank, bottom):
    options = {"structure": structure, "cross_rank": rank, "bottom": bottom, "cross_layers": 2}
    logit, w, dense, pooled = sample("dcn_v2", linear=False, **options)
    x = x0 = np.concatenate([*pooled, mlp(w, "bottom", dense) if bottom else [*dense, 0, 0]])
    for n in range(2):
        matrix = w[f"cross.up.{n}.weight"] @ w.get(f"cross.down.{n}.weight", np.eye(len(x)))
        x = x0 * (matrix @ x + w[f"cross.up.{n}.bias"]) + x
    parts = [mlp(w, "deep", x)] if structure == "stacked" else [x, mlp(w, "deep", x0)]
    assert logit == pytest.approx(head(w, *parts))


@pytest.mark.parametrize("linear", [None, False])
def test_dcn_v2_with_pairs_and_a_linear_term(linear):
    logit, w, dense, pooled = sample("dcn_v2", cross_layers=1, cross_rank=None, linear=linear, pairs=True)
    vectors, id_weights = pooled[:3], pooled[3:]
    x0 = np.concatenate([VECTOR_GAIN * np.concatenate(vectors), dense, [0, 0]])
    x = x0 * (w["cross.up.0.weight"] @ x0 + w["cross.up.0.bias"]) + x0
    dots = [PAIR_GAIN * vectors[i] @ vectors[j] for i in range(3) for j in range(i)]
    term = w["linear.weight"] @ dense + LINEAR_GAIN * np.sum(id_weights) if linear is None else 0
    assert logit == pytest.approx(term + head(w, mlp(w, "deep", np.concatenate([x, dots]))))


def test_deepfm():
    logit, w, x, pooled = sample("deepfm")
    vectors = [*pooled[:3], *(x[:, None] * w["dense_vectors"])]
    fm = w["first_order.weight"] @ x + np.sum(pooled[3:]) + sum(a @ b for a, b in combinations(vectors, 2))
    assert logit == pytest.approx(fm + head(w, mlp(w, "deep", np.concatenate(vectors))))


@pytest.mark.parametrize("dense", [2, 0])
def test_dlrm(dense):
    logit, w, x, pooled = sample("dlrm", dense, bottom=(3,))
    bottom = [mlp(w, "bottom", x)] if dense else []
    vectors = [*bottom, *pooled]
    dots = [vectors[i] @ vectors[j] for i in range(len(vectors)) for j in range(i)]
    assert logit == pytest.approx(head(w, mlp(w, "top", np.concatenate([*bottom, dots]))))
