"""Each architecture against its paper's equations, written out for one sample in float64."""

from itertools import combinations

import numpy as np
import pytest
import torch

from ctrflow.config.model import ARCHITECTURES, ModelConfig, Resolved
from ctrflow.models.base import PROJECTION_GAIN, build_architecture
from ctrflow.models.batch import Fields, SequenceField
from ctrflow.models.default_inputs import EMBEDDING_GAIN, LINEAR_GAIN, PAIR_GAIN
from ctrflow.models.jagged import Jagged

DIM = 4


def sample(kind, dense=2, crosses=(), **options):
    """The model's logit, its weights, and the sample: dense values, and what each lookup pooled."""
    torch.manual_seed(0)
    config = ModelConfig(type=kind, embedding_dim=DIM, hidden=(6, 5), dropout=0.5, **options)
    fields = Fields(("price", "age")[:dense], ("user", "item", "city"), crosses=frozenset(crosses))
    model = build_architecture(fields, config).double().eval()
    for parameter in model.parameters():
        parameter.data.normal_(0.1, 0.5)
    x, pooled = torch.randn(3, dense).double(), [torch.randn(3, dim).double() for _, dim, _ in model.lookups]
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return (
        model.logits(x, torch.cat(pooled, 1))[1].item(),
        weights,
        x[1].numpy(),
        [p[1].numpy() for p in pooled],
    )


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
    x0 = np.concatenate([EMBEDDING_GAIN * np.concatenate(vectors), dense, [0, 0]])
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


def randomised(kind, fields, **options):
    torch.manual_seed(0)
    model = build_architecture(fields, ModelConfig(type=kind, embedding_dim=DIM, hidden=(6, 5), **options))
    for parameter in model.parameters():
        parameter.data.normal_(0.1, 0.5)
    return model.double().eval()


@pytest.mark.parametrize("kind", ["dcn", "dlrm", "deepfm"])
def test_a_projected_vector_is_one_more_embedding(kind):
    model = randomised(kind, Fields(("price",), ("user",), vectors=(("title", 5),)), linear=False)
    with_table = randomised(kind, Fields(("price",), ("user", "title")), linear=False)
    weights = model.state_dict()
    with_table.load_state_dict({name: value for name, value in weights.items() if "projections" not in name})
    price, title, user = (torch.randn(3, width).double() for width in (1, 5, DIM))
    projected = (
        title @ weights["projections.0.weight"][:, :5].T + weights["projections.0.bias"]
    ) * PROJECTION_GAIN
    expected = with_table.logits(price, torch.cat([user, projected], 1))
    torch.testing.assert_close(model.logits(torch.cat([price, title], 1), user), expected)


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind not in ("din", "ple")])
@pytest.mark.parametrize("task", [0, 2])
def test_each_task_is_the_single_model_with_its_own_head_and_linear_term(kind, task):
    names = ("price", "age"), ("user", "item", "city")
    model, single = randomised(kind, Fields(*names, tasks=3)), randomised(kind, Fields(*names))
    weights = model.state_dict()
    if kind == "deepfm":
        weights.pop("fm_gains")[1] = 1
    for name, value in weights.items():
        is_per_task = name.startswith(("head.", "linear.", "wide.", "first_order."))
        weights[name] = value[task::3] if is_per_task else value
    single.load_state_dict(weights)
    dense, pooled = torch.randn(4, 2).double(), torch.randn(4, model.pooled_width).double()
    own = torch.cat([pooled[:, : 3 * DIM], pooled[:, 3 * DIM :][:, task::3]], 1)
    torch.testing.assert_close(model.logits(dense, pooled)[:, task], single.logits(dense, own)[:, 0])


def test_dlrm_needs_a_pair():
    with pytest.raises(ValueError, match="pairs of features"):
        build_architecture(Fields((), ("user",)), ModelConfig(type="dlrm"))


def test_din():
    fields = Fields(("price",), ("user", "item", "seen"), sequences=(SequenceField(2, last=4, candidate=1),))
    model = randomised("din", fields, attention_hidden=3)
    for dice in model.deep[1::3]:
        dice.standardise.running_mean.normal_(), dice.standardise.running_var.uniform_(0.5, 2)
    w = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    dense, pooled, items = (torch.randn(shape).double() for shape in ((2, 1), (2, 2 * DIM), (5, DIM)))
    numbers = (torch.tensor(some, dtype=torch.int32) for some in ([0] * 5, [0, 2], [2, 3], range(4)))
    logit = model.logits(dense, pooled, [Jagged(items, *numbers)])[1].item()

    candidate, interest = pooled[1, DIM:].numpy(), 0
    for item in items[2:].numpy():
        x = (
            w["units.0.hidden.weight"] @ np.concatenate([item, item * candidate, candidate])
            + w["units.0.hidden.bias"]
        )
        x = np.where(x > 0, x, w["units.0.slopes"] * x)
        interest += (w["units.0.output.weight"] @ x + w["units.0.output.bias"]) * item
    x = np.concatenate([dense[1], pooled[1], interest])
    for n in (0, 3):
        s = w[f"deep.{n}.weight"][:, : len(x)] @ x + w[f"deep.{n}.bias"]
        mean, variance = (w[f"deep.{n + 1}.standardise.running_{name}"] for name in ("mean", "var"))
        p = 1 / (1 + np.exp(-(s - mean) / np.sqrt(variance + 1e-8)))
        x = p * s + (1 - p) * w[f"deep.{n + 1}.slopes"] * s
    assert logit == pytest.approx(head(w, x))


@pytest.mark.parametrize(("levels", "own"), [(1, 0), (2, 1), (3, 2)], ids=["MMoE", "PLE", "deeper"])
def test_ple(levels, own):
    options = {"levels": levels, "task_experts": own, "shared_experts": 2, "linear": False}
    model = randomised("ple", Fields(("price",), ("user", "item"), tasks=2), **options)
    w = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    dense, pooled = torch.randn(1, 1).double(), torch.randn(1, 2 * DIM).double()
    inputs = [np.concatenate([pooled[0], dense[0]])] * 3  # of each task, and then the shared one
    for level in range(levels):
        first, second, shared = (
            [mlp(w, f"levels.{level}.experts.{group}.{n}", inputs[group]) for n in range(count)]
            for group, count in enumerate([own, own, 2])
        )
        choices = [first + shared, second + shared, first + second + shared][
            : 2 if level + 1 == levels else 3
        ]
        gates = [
            np.exp(w[f"levels.{level}.gates.{n}.weight"][:, : len(inputs[n])] @ inputs[n])
            for n in range(len(choices))
        ]
        inputs = [gate / gate.sum() @ experts for gate, experts in zip(gates, choices, strict=True)]
    towers = [
        w[f"towers.{n}.1.weight"][0, : len(x)] @ x + w[f"towers.{n}.1.bias"][0] for n, x in enumerate(inputs)
    ]
    assert model.logits(dense, pooled)[0].tolist() == pytest.approx(towers)


def test_esmm_multiplies_the_chances_along_a_chain_of_conditions():
    fields = Fields(("price",), ("user", "item"), tasks=3)
    plain, chained = (
        randomised("dcn", fields, resolved=own) for own in (None, Resolved(given=((1, 0), (2, 1))))
    )
    dense, pooled = torch.randn(4, 1).double(), torch.randn(4, plain.pooled_width).double()
    expected = plain.logits(dense, pooled).sigmoid().cumprod(1)
    torch.testing.assert_close(chained.logits(dense, pooled).sigmoid(), expected)
