"""Small HugeCTR model files, and configs resolved against them."""

import json

from ctrflow.config.schema import Config
from ctrflow.training.resolving import resolve_config
from tests.synthetic import settings

ADAM = {"type": "Adam", "adam_hparam": {"alpha": 0.01, "beta1": 0.8, "beta2": 0.99, "epsilon": 1e-7}}


def layer(kind, bottom, top, **keys):
    return {
        "name": top if isinstance(top, str) else top[0],
        "type": kind,
        "bottom": bottom,
        "top": top,
        **keys,
    }


def product(bottom, top, outputs, kind="InnerProduct", **keys):
    return layer(kind, bottom, top, fc_param={"num_output": outputs, **keys})


def embedding(bottom, top, dim, combiner=0, kind="DistributedSlotSparseEmbeddingHash", **keys):
    vectors = {"embedding_vec_size": dim, "combiner": combiner}
    return layer(kind, bottom, top, sparse_embedding_hparam=vectors, **keys)


def model_file(layers, slots, dense=1, optimizer=ADAM, loss=None, **solver):
    """The last of `layers` gives the logit."""
    data = {
        "name": "data",
        "type": "Data",
        "label": {"top": "label", "label_dim": 1},
        "dense": {"top": "dense", "dense_dim": dense},
        "sparse": [
            {"top": top, "type": "DistributedSlot", "slot_num": count} for top, count in slots.items()
        ],
    }
    end = layer("BinaryCrossEntropyLoss", [layers[-1]["top"], "label"], "loss", **(loss or {}))
    return {"solver": {"batchsize": 64, **solver}, "optimizer": optimizer, "layers": [data, *layers, end]}


def plain(slots=None, combiner=0, **options):
    """Logistic regression over the dense value and every embedding."""
    slots = slots or {"ids": 3}
    layers = [embedding(name, f"{name}_vectors", 2, combiner) for name in slots]
    layers += [layer("Reshape", f"{name}_vectors", f"{name}_flat") for name in slots]
    layers.append(layer("Concat", ["dense", *(f"{name}_flat" for name in slots)], "all"))
    return model_file([*layers, product("all", "logit", 1)], slots, **options)


def every_layer(**options):
    """Over one dense column and three sparse ones."""
    layers = [
        embedding("deep", "e", 4),
        embedding("wide", "w", 1, combiner=1, kind="LocalizedSlotSparseEmbeddingHash"),
        embedding("deep", "o", 4, kind="LocalizedSlotSparseEmbeddingOneHot"),
        layer("Reshape", "e", "rows", leading_dim=4),
        layer("Slice", "rows", ["front", "back"], ranges=[[0, 3], [2, 4]]),
        product("back", "mixed", 2),
        layer("Reshape", "mixed", "mixed_flat", leading_dim=6),
        layer("Reshape", "front", "front_flat", leading_dim=9),
        layer("Multiply", "dense", "scaled", weight_dims=[1, 3]),
        layer("Concat", ["front_flat", "scaled"], "fields"),
        layer("FmOrder2", "fields", "pairs", out_dim=3),
        layer("FmOrder2", "fields", "wide_pairs", out_dim=4),
        layer("ReduceSum", "wide_pairs", "fm", axis=1),
        layer("Reshape", "e", "chosen", selected=[2, 0]),
        layer("MultiCross", "chosen", "crossed", mc_param={"num_layers": 2}),
        layer("Cast", "dense", "cast"),
        product("cast", "bottom", 4, "FusedInnerProduct"),
        layer("Interaction", ["bottom", "o"], "dots"),
        layer("ReduceSum", "o", "slot_sums", axis=2),
        layer("Reshape", "slot_sums", "sums"),
        layer("ReLU", "sums", "positive"),
        layer("Concat", ["mixed_flat", "pairs", "crossed", "dots", "positive"], "all"),
        product("all", "hidden", 7),
        layer("BatchNorm", "hidden", "normal", bn_param={"is_training": True, "factor": 0.25, "eps": 0.01}),
        layer("ELU", "normal", "soft", elu_param={"alpha": 0.7}),
        product("soft", "last", 8),
        layer("ReLU", "last", "hard"),
        layer("Dropout", "hard", "dropped", rate=0.1),
        product("dropped", "deep_logit", 1),
        layer("Reshape", "w", "wide_logit", leading_dim=1),
        layer("Add", ["deep_logit", "fm", "wide_logit"], "logit"),
    ]
    return model_file(layers, {"wide": 1, "deep": 3}, **options)


def resolve(folder, file, inputs=None, **changes):
    (folder / "model.json").write_text(file if isinstance(file, str) else json.dumps(file))
    model = {"type": "hugectr", "file": "model.json", "inputs": inputs or {}, **changes.pop("model", {})}
    train = {"device": "cpu", **changes.pop("train", {})}
    return resolve_config(
        Config.model_validate(settings(**changes) | {"model": model, "train": train}), folder
    )
