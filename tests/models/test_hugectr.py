"""The layers against HugeCTR's equations, written out for one sample in float64; then a whole pipeline."""

import json
from itertools import combinations

import numpy as np
import pytest
import torch

from ctrflow.bundle.scoring import Bundle
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields
from ctrflow.training.report import TrainingReport
from ctrflow.training.stage import train_model
from tests.models.hugectr_files import embedding, every_layer, layer, model_file, plain, product, resolve
from tests.synthetic import build, click_log


def architecture(config):
    torch.manual_seed(0)
    names = (*config.features.categorical, *config.features.multi_hot)
    return build_architecture(Fields(tuple(config.features.dense), names), config.model)


def named(model):
    return {layer.name: module for layer, module in zip(model.graph.layers, model.layers, strict=True)}


def inputs(model, rows):
    return torch.randn(rows, model.fields.dense_width), torch.randn(
        rows, sum(dim for _, dim, _ in model.lookups)
    )


def test_every_layer(tmp_path):
    model = architecture(resolve(tmp_path, every_layer())).double().eval()
    for parameter in model.parameters():
        parameter.data.normal_(0.1, 0.5)
    named(model)["normal"].running_mean.normal_()
    named(model)["normal"].running_var.uniform_(50, 90)
    w = {
        name: {k: v.numpy() for k, v in module.state_dict().items()} for name, module in named(model).items()
    }

    def affine(name, x):
        return w[name]["weight"][:, : len(x)] @ x + w[name]["bias"]

    def pair_products(vectors):
        return sum(a * b for a, b in combinations(vectors, 2))

    dense, pooled = (x.double() for x in inputs(model, 6))
    for logit, x, row in zip(
        model.logits(dense, pooled)[:, 0].tolist(), dense.numpy(), pooled.numpy(), strict=True
    ):
        e, wide, o = row[:12].reshape(3, 4), row[12:15], row[15:].reshape(3, 4)
        fields = np.concatenate([*e[:, :3], x[0] * w["scaled"]["weight"][0]])
        crossed = x0 = np.concatenate([e[2], e[0]])
        for n in range(2):
            crossed = (
                np.outer(x0, crossed) @ w["crossed"][f"weights.{n}"][0]
                + w["crossed"][f"biases.{n}"]
                + crossed
            )
        vectors = [np.maximum(affine("bottom", x), 0), *o]
        dots = [*vectors[0], *(vectors[i] @ vectors[j] for i in range(4) for j in range(i)), 0]
        mixed = [affine("mixed", vector[2:]) for vector in e]
        parts = [*mixed, pair_products(fields.reshape(4, 3)), crossed, dots, np.maximum(o.sum(1), 0)]
        norm = w["normal"]
        z = (affine("hidden", np.concatenate(parts)) - norm["running_mean"]) / np.sqrt(
            norm["running_var"] + 0.01
        )
        z = z * norm["weight"] + norm["bias"]
        hard = np.maximum(affine("last", np.where(z > 0, z, 0.7 * np.expm1(z))), 0)
        expected = affine("deep_logit", hard)[0] + pair_products(fields.reshape(3, 4)).sum() + wide.mean()
        assert logit == pytest.approx(expected, rel=1e-10)


def test_the_interaction_ends_in_a_zero_also_where_its_width_was_aligned(tmp_path):
    layers = [embedding("ids", "e", 2), product("dense", "x", 2), layer("Interaction", ["x", "e"], "dots")]
    model = architecture(resolve(tmp_path, model_file([*layers, product("dots", "logit", 1)], {"ids": 3})))
    dots = named(model)["dots"](torch.ones(1, 2), torch.ones(1, 3, 2))
    assert dots.tolist() == [[1, 1, *[2] * 6, 0]]


def test_a_product_that_others_read_too_is_not_rectified_for_them(tmp_path):
    layers = [product("dense", "x", 1), layer("ReLU", "x", "y"), layer("Add", ["x", "y"], "logit")]
    model = architecture(
        resolve(tmp_path, model_file(layers, {}), features={"categorical": [], "multi_hot": []})
    )
    named(model)["x"].weight.data.fill_(1)
    named(model)["x"].bias.data.zero_()
    assert model.logits(torch.tensor([[-1.0], [1.0]]), torch.empty(2, 0))[:, 0].tolist() == [-1, 2]


@pytest.mark.parametrize(("combiner", "expected"), [(0, [1 + 2, 4, 8 + 16, 32 + 64]), (1, [1.5, 4, 12, 48])])
def test_a_slot_pools_its_columns(tmp_path, combiner, expected):
    features = {"categorical": list("abcdefg"), "multi_hot": []}
    slots = {"ids": [["a", "b"], "c", ["d", "e"], ["f", "g"]]}
    model = architecture(resolve(tmp_path, plain({"ids": 4}, combiner), slots, features=features))
    seen = []
    named(model)["ids_flat"].register_forward_pre_hook(lambda _, bottoms: seen.append(bottoms[0]))
    model.logits(torch.zeros(1, 1), (2.0 ** torch.arange(7)).repeat_interleave(2)[None])
    assert seen[0][0, :, 1].tolist() == expected


def test_training_mode(tmp_path):
    layers = named(architecture(resolve(tmp_path, every_layer())))
    x = torch.randn(50, 7) + 3
    torch.testing.assert_close(layers["normal"](x), (x - x.mean(0)) / (x.var(0, correction=0) + 0.01).sqrt())
    layers["normal"](x[:1])
    torch.testing.assert_close(layers["normal"].running_mean, 0.25 * x.mean(0))
    assert (layers["dropped"](torch.ones(20_000)) == 0).float().mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "deviations", "limit"),
    [
        (None, [(2 / 3100) ** 0.5, 0.8796 / 3000**0.5], 2 / 0.8796),
        ("XavierNorm", [(2 / 3100) ** 0.5, (2 / 3000) ** 0.5], 2 / 0.8796),
        ("XavierUniform", [(2 / 3100) ** 0.5, (2 / 3000) ** 0.5], 3**0.5),
        ("Uniform", [3**-0.5 / 3100, 3**-0.5 / 3000], 3**0.5),
        ("Zero", [0, 0], 0),
    ],
)
def test_initialisers(tmp_path, kind, deviations, limit):
    chosen = {"weight_init": kind, "bias_init": kind} if kind else {}
    layers = [product("dense", "x", 100), product("x", "y", 3000, **chosen), product("y", "logit", 1)]
    config = resolve(tmp_path, model_file(layers, {}), features={"categorical": [], "multi_hot": []})
    weight, bias = named(architecture(config))["y"].state_dict().values()
    assert [weight[:, :100].std().item(), bias.std().item()] == pytest.approx(deviations, rel=0.04)
    assert weight.abs().max().item() == pytest.approx(limit * deviations[0], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(tmp_path, dtype):
    model = architecture(resolve(tmp_path, every_layer())).eval()
    dense, pooled = inputs(model, 32)
    with torch.autocast("cpu", dtype):
        logits = model.logits(dense, (pooled / 4).to(dtype))
    logits.sum().backward()
    torch.testing.assert_close(logits, model.logits(dense, pooled / 4), rtol=0, atol=0.05)
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(("kind", "gradient"), [("L1", torch.sign), ("L2", torch.clone)])
def test_a_regulariser_adds_lambda_over_the_batch_size_to_each_gradient(tmp_path, kind, gradient):
    model = architecture(resolve(tmp_path, every_layer(loss={"regularizer": kind, "lambda": 16})))
    model.penalty().backward()
    for weight in model.parameters():
        torch.testing.assert_close(weight.grad, 16 / 64 * gradient(weight.detach()))


def test_a_file_trains_exports_and_scores_without_the_file(tmp_path):
    nesterov = {"type": "Nesterov", "nesterov_hparam": {"learning_rate": 0.3, "momentum_factor": 0.8}}
    file = every_layer(max_iter=120, eval_interval=40)
    for table in file["layers"][1:4]:
        table["optimizer"] = nesterov
    config = resolve(tmp_path, file, model={"file": str(tmp_path / "model.json")})
    (tmp_path / "model.json").unlink()
    built = build(tmp_path, click_log(), **dict(config))
    assert TrainingReport.read(built.weights).best.metrics.auc > 0.78

    manifest = (built.bundle / "manifest.json").read_text()
    assert str(tmp_path) not in json.dumps(json.loads(manifest)["model"])
    assert "approximated" in manifest
    bundle, encoded = Bundle(built.bundle), read_shard(shard_paths(built.shards, "test")[0]).inputs
    assert len(bundle.manifest.tables) == 9  # two embeddings of one input share no rows
    network = TrainedNetwork(bundle.features, built.weights)
    for rows in (1, 2, 3, 400):
        some = encoded.take(np.arange(rows))
        np.testing.assert_allclose(bundle.score(some), network.score(some), rtol=0, atol=1e-5)

    def dense_norm(**loss):
        config = resolve(tmp_path, plain(max_iter=40, loss=loss))
        weights = train_model(built.shards, config.model, config.train)
        network = TrainedNetwork(FittedFeatures.read(built.shards / STATE), weights)
        return named(network.architecture)["logit"].weight.norm()

    assert dense_norm(**{"regularizer": "L2", "lambda": 100}) < dense_norm() / 2


def test_a_linear_model_with_no_dense_weight_and_no_use_for_its_dense_column(tmp_path):
    file = model_file([embedding("ids", "e", 1), layer("Reshape", "e", "logit")], {"ids": 1}, max_iter=100)
    built = build(tmp_path, click_log(2000), **dict(resolve(tmp_path, file)))
    assert TrainingReport.read(built.weights).best.metrics.auc > 0.7
