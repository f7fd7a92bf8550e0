"""Shards written directly, with a known click probability. So these tests need no engine."""

import numpy as np

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.data.values.columns import Column
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators import Codes
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.shards.files import Shard, read_shard, shard_path, shard_paths, write_shard
from ctrflow.features.state import STATE, FittedFeatures, SparseFeature
from ctrflow.training.stage import train_model


def write_shards(folder, rows=600, bias=0.0, weigh=None, table_rows=20):
    """Three shards of `rows` to train on. `weigh` gives weights from a shard's inputs and labels."""
    scaling = {"fill": None, "clip": (None, None), "log": False, "scale": "none"}
    sparse = [("user", "categorical"), ("city", "categorical"), ("tags", "multi_hot")]
    (folder / STATE).mkdir(parents=True)
    FittedFeatures(
        dense=(DenseFeature(column=Column(name="price", role="dense"), **scaling),),
        statistics=(),
        sparse=tuple(
            SparseFeature(columns=(Column(name=name, role=role),), coder=coder)
            for coder, (name, role) in enumerate(sparse)
        ),
        coders=(Codes(size=table_rows), Codes(size=20), Codes(size=20)),
    ).write(folder / STATE)
    rng = np.random.default_rng(0)
    effects = rng.normal(size=22)
    for part, count in (("train", 3), ("validation", 2)):
        (folder / part).mkdir()
        for number in range(count):
            price, (user, city), lengths = (
                rng.normal(size=rows),
                rng.integers(2, 22, (2, rows)),
                rng.geometric(0.3, rows) - 1,
            )
            tags = Bags.from_lengths(rng.integers(2, 22, lengths.sum()), lengths)
            inputs = Inputs.stack(rows, [price], [user, city], [tags])
            labels = (rng.logistic(size=rows) < bias + price + effects[user]).astype(np.int8)
            weights = None if weigh is None else weigh(inputs, labels).astype(np.float32)
            write_shard(
                Shard(inputs, labels[:, None], None if weights is None else weights[:, None]),
                shard_path(folder, part, number),
            )
    return folder


def configs(model=None, **changes):
    """Every rate is given, so these tests do not follow the defaults."""
    plain = {"epochs": 2, "batch_size": 128, "learning_rate": 0.01, "embedding_learning_rate": 0.05}
    plain |= {"embedding_weight_decay": 0, "weight_decay": 0, "warmup_steps": 0, "decay": "plateau"}
    plain |= {"embedding_epsilon": 1e-8}
    small = {"hidden": (16,), "embedding_dim": 8, "dropout": 0}
    return ModelConfig(**small | (model or {})), TrainConfig(**plain | changes)


def train(shards, model=None, **changes):
    return train_model(shards, *configs(model, **changes))


def validation_scores(shards, weights):
    """Labels, sample weights, and the scores as they would be served."""
    network = TrainedNetwork(FittedFeatures.read(shards / STATE), weights)
    inputs, labels, sample_weights = zip(*map(read_shard, shard_paths(shards, "validation")), strict=True)
    sample_weights = None if sample_weights[0] is None else np.concatenate(sample_weights)[:, 0]
    return np.concatenate(labels)[:, 0], sample_weights, network.score(Inputs.join(inputs))[:, 0]


def files_of(weights):
    return {path.name: path.read_bytes() for path in weights.rglob("*.*") if path.suffix != ".json"}
