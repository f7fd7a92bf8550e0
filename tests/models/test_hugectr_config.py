"""Every key of a model file is taken, named in a note, or refused."""

import json
import re

import pytest

from ctrflow import InputError
from ctrflow.config.model import ModelConfig
from ctrflow.hugectr.model_file.graph import Graph
from ctrflow.stages import digest
from tests.models.hugectr_files import ADAM, embedding, every_layer, layer, plain, product, resolve

SGD = {
    "type": "SGD",
    "sgd_hparam": {"learning_rate": 4, "warmup_steps": 8, "decay_start": 48, "decay_steps": 24, "end_lr": 1},
}


def notes(config):
    return "\n".join(config.model.resolved.notes)


def slots(config):
    return [
        " ".join("+".join(feature.name.replace(" ", "") for feature in slot) for slot in embedding.slots)
        for embedding in Graph.model_validate(config.model.resolved.graph).embeddings
    ]


def assert_trains_with(config, **expected):
    assert config.train.model_dump(include=set(expected)) == expected


def test_adam_and_the_solver(tmp_path):
    config = resolve(tmp_path, plain(max_iter=900, eval_interval=30, seed=5))
    assert_trains_with(config, batch_size=64, max_steps=900, validate_every=30, seed=5, precision="fp32")
    assert_trains_with(config, optimizer="adam", learning_rate=0.01, betas=(0.8, 0.99), epsilon=1e-7)
    assert_trains_with(config, embedding_optimizer="adam", embedding_learning_rate=0.01)
    assert_trains_with(config, decay="none", warmup_steps=0, weight_decay=0, embedding_weight_decay=0)
    assert_trains_with(config, average=False)


def test_a_schedule(tmp_path):
    config = resolve(tmp_path, plain(optimizer=SGD))
    assert_trains_with(config, optimizer="sgd", warmup_steps=8, decay="polynomial", decay_start=48)
    assert_trains_with(config, decay_steps=24, decay_power=2, decay_floor=0.25)
    assert "end_lr: approximated" in notes(config)


@pytest.mark.parametrize(
    ("kind", "key", "rule"),
    [("MomentumSGD", "momentum_sgd_hparam", "momentum"), ("Nesterov", "nesterov_hparam", "nesterov")],
)
def test_an_embedding_with_an_optimizer_of_its_own(tmp_path, kind, key, rule):
    file = plain(optimizer=SGD)
    file["layers"][1]["optimizer"] = {"type": kind, key: {"learning_rate": 0.5, "momentum_factor": 0.7}}
    config = resolve(tmp_path, file, train={"learning_rate": 2})
    assert_trains_with(config, optimizer="sgd", embedding_optimizer=rule, embedding_learning_rate=0.5)
    assert config.train.betas[0] == 0.7
    assert "takes the main one's" not in notes(config)
    assert "takes the main one's" in notes(resolve(tmp_path, file | {"optimizer": ADAM}))


def test_what_the_user_wrote_wins_even_if_it_is_the_default(tmp_path):
    config = resolve(tmp_path, plain(optimizer=SGD), train={"learning_rate": 0.001, "warmup_steps": 0})
    assert_trains_with(
        config, learning_rate=0.001, embedding_learning_rate=0.001, warmup_steps=0, decay_start=48
    )
    assert "warmup_steps 0 for 8" in notes(config)


@pytest.mark.parametrize(("device", "precision"), [("cuda", "fp16"), ("cpu", "fp32")])
def test_mixed_precision(tmp_path, device, precision):
    config = resolve(tmp_path, plain(mixed_precision=256), train={"device": device})
    assert_trains_with(config, precision=precision, loss_scale=256)
    assert "mixed_precision" in notes(config)


def test_what_has_no_effect_is_named_and_logged_once(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ctrflow.training.resolving.log.handlers", [caplog.handler])
    monkeypatch.setattr("ctrflow.training.resolving.log.propagate", False)
    file = plain(gpu=[0, 1], dense_model_file="old.model", optimizer=ADAM | SGD | {"type": "Adam"})
    file["optimizer"]["global_update"] = True
    file["layers"][0]["source"] = "./file_list.txt"
    file["layers"][0]["sparse"][0]["max_nnz"] = 1
    file["layers"][1]["sparse_embedding_hparam"]["load_factor"] = 0.75
    file["layers"][2:2] = [embedding("ids", "spare", 8), product("dense", "dead_end", 3)]
    config = resolve(tmp_path, file)
    keys = "gpu dense_model_file global_update sgd_hparam source max_nnz load_factor spare dead_end"
    for key in keys.split():
        assert (notes(config).count(key), caplog.text.count(key)) == (1, 1)
    assert config.model.resolved.graph == resolve(tmp_path, plain()).model.resolved.graph


def test_the_stage_key_follows_the_content_and_not_the_folder(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    first, moved = (resolve(folder, every_layer()).model for folder in (tmp_path, elsewhere))
    edited = resolve(tmp_path, json.dumps(every_layer()).replace('"alpha": 0.7', '"alpha": 0.6')).model
    assert digest(first) == digest(moved) != digest(edited)
    assert ModelConfig.model_validate_json(first.model_dump_json()) == first


@pytest.mark.parametrize(
    ("counts", "inputs", "more", "expected"),
    [
        ({"x": 4}, None, {}, ["a b c d"]),
        ({"x": 3}, None, {}, ["a+b c d"]),
        ({"wide": 1, "deep": 4}, None, {}, ["a+b+c+d", "a b c d"]),
        ({"wide": 1, "deep": 3}, None, {}, ["a", "b c d"]),
        ({"wide": 1, "deep": 4}, None, {"crosses": [["a", "b"], ["c", "d"]]}, ["axb+cxd", "a b c d"]),
        ({"wide": 1, "deep": 4}, {"wide": ["d", "a"]}, {}, ["d+a", "a b c d"]),
        ({"wide": 1, "deep": 2}, {"wide": ["d", "a"]}, {}, ["d+a", "b c"]),
        ({"x": 2}, {"x": [["a", "c", "a x b"], ["b", "d"]]}, {"crosses": [["a", "b"]]}, ["a+c+axb b+d"]),
        ({"x": 6}, {"x": ["t", *"dcba"]}, {"times": ["t"]}, ["t t d c b a"]),
        ({"x": 5}, None, {"dense": {"price": {"buckets": 4}}}, ["a b c d price"]),
    ],
)
def test_columns_go_to_slots(tmp_path, counts, inputs, more, expected):
    features = {"categorical": list("abcd"), "multi_hot": []} | more
    assert slots(resolve(tmp_path, plain(counts), inputs, features=features)) == expected


@pytest.mark.parametrize(
    ("combiner", "written", "pooling", "is_noted"),
    [(0, {}, "sum", False), (1, {}, "mean", False), (0, {"pooling": "mean"}, "mean", True)],
)
def test_the_combiner_pools_bags(tmp_path, combiner, written, pooling, is_noted):
    config = resolve(tmp_path, plain(combiner=combiner), features={"multi_hot": {"tags": written}})
    assert config.features.multi_hot["tags"].pooling == pooling
    assert ("combiner" in notes(config)) == is_noted


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ELU"', '"Sigmoid"', 'layer "soft": the type "Sigmoid" is not supported'),
        ('"BinaryCrossEntropyLoss"', '"MultiCrossEntropyLoss"', "predicts one probability"),
        ('"rate"', '"rat"', 'layer "dropped": the key "rat" is not supported. Did you mean "rate"?'),
        ('"batchsize"', '"batch_size"', 'solver: the key "batch_size" is not supported'),
        (
            '"batchsize": 64',
            '"batchsize": 64, "lr_policy": "step"',
            "solver.lr_policy: this should be 'fixed'",
        ),
        ('"batchsize": 64', '"batchsize": 64, "batchsize": 8', '"batchsize" more than once'),
        ('"batchsize": 64', '"batchsize": 64,', "line 1: this is not valid JSON"),
        ('"Adam"', '"Ftrl"', "optimizer.type"),
        ('"Adam"', '"SGD"', "SGD needs the key sgd_hparam"),
        ('"label_dim": 1', '"label_dim": 2', 'layer "data": label.label_dim'),
        ('"combiner": 1', '"combiner": 2', 'layer "w": sparse_embedding_hparam.combiner'),
        ('"is_training": true', '"is_training": false', "Set it to true"),
        ('"num_output": 7', '"num_output": 7, "weight_init": "He"', "fc_param.weight_init"),
        ('"num_output": 7', "", 'layer "hidden": the key "fc_param.num_output" is missing'),
        ('"top": "loss"', '"top": "loss", "regularizer": "L2"', "regularizer and lambda together"),
        ('"bottom": "wide"', '"bottom": "dense"', 'no sparse input "dense"'),
        ('"bottom": "hard"', '"bottom": "hart"', 'values named "hart". Did you mean "hard"?'),
        ('"bottom": "hard"', '"bottom": ["hard", "soft"]', "it takes 1 under bottom, not 2"),
        ('"top": "soft"', '"top": "hidden"', 'already a top named "hidden"'),
        ('"bottom": "back"', '"bottom": "e"', 'put a Reshape before it; "e" is [batch, 3, 4]'),
        ('"leading_dim": 9', '"leading_dim": 18', 'the 9 values of one sample; "front" is [3 x batch, 3]'),
        ('"leading_dim": 9', '"leading_dim": 3', 'layer "fields": its bottoms must have the same rows'),
        ("[2, 0]", "[3, 0]", 'layer "chosen": selected asks for slot 3'),
        ("[2, 4]]", "[2, 5]]", "the range [2, 5]"),
        (", [2, 4]]", "]", "it gives 1 under top, not 2"),
        ("[1, 3]", "[2, 3]", 'layer "scaled": the first of weight_dims'),
        ('"out_dim": 3', '"out_dim": 5', 'layer "pairs": out_dim'),
        ('"axis": 1', '"axis": 0', "sums over the batch"),
        ('"axis": 1', '"axis": 2', "has no axis 2"),
        ('"num_output": 4', '"num_output": 5', 'layer "dots": it takes [batch, width]'),
        ('"num_output": 1', '"num_output": 2', 'layer "logit": its bottoms must have one shape'),
        (
            '["logit", "label"]',
            '["hard", "label"]',
            'one logit for each sample, [batch, 1]; "hard" is [batch, 8]',
        ),
        ('["logit", "label"]', '["label", "logit"]', "must be the label"),
        ('"dense_dim": 1', '"dense_dim": 0', "dense_dim is 0"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, message):
    text = json.dumps(every_layer())
    assert old in text
    with pytest.raises(InputError, match=f"model.json: .*{re.escape(message)}"):
        resolve(tmp_path, text.replace(old, new))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"dense": ["price", "age"]}}, "dense_dim is 1, but the config gives 2"),
        ({"features": {"multi_hot": []}}, '"ids" has slot_num 3, but the config gives it only 2'),
        ({"inputs": {"id": ["user"]}}, 'no input "id". Did you mean "ids"?'),
        ({"inputs": {"ids": ["user", "city", "price"]}}, '"price" is not a sparse feature'),
        ({"inputs": {"ids": ["user", ["city", "tags"]]}}, "gives it 2 slots"),
        ({"inputs": {"ids": ["user", "user", "city"]}}, 'no sparse input takes "tags"'),
        ({"inputs": {"ids": "user"}}, "a list of columns"),
        ({"model": {"file": "other.json"}}, "other.json: it cannot be read"),
        ({"model": {"file": None}}, "needs file"),
        ({"model": {"type": "dcn"}}, "goes with type hugectr"),
        ({"model": {"embedding_dim": 16}}, "embedding_dim has no effect"),
        ({"model": {"resolved": {}}}, "filled in by ctrflow"),
    ],
)
def test_a_config_that_does_not_fit_its_file_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        resolve(tmp_path, plain(), **changes)


def test_any_value_anywhere_is_read_or_refused_with_a_message(tmp_path):
    file = plain()
    file["layers"].insert(2, layer("Slice", "dense", ["part"], ranges=[[0, 1]]))

    def places(node):
        for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
            yield node, key
            yield from places(node[key])

    refused = 0
    for node, key in list(places(file)):
        before = node[key]
        for node[key] in (None, -1, "x", [], {}):
            try:
                resolve(tmp_path, file)
            except InputError:
                refused += 1
        node[key] = before
    assert refused > 300
