"""Small click logs with a signal that a model can find, and the stages run on them without Prefect."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ctrflow.config.schema import Config
from ctrflow.data.arrivals import find_arrivals, increment
from ctrflow.data.columns import feature_columns, run_columns
from ctrflow.data.profile import profile_data
from ctrflow.data.source import Source
from ctrflow.data.split import split_data
from ctrflow.features.stage import encode_data
from ctrflow.training.caching import build_caches
from ctrflow.training.export import export_bundle
from ctrflow.training.handover import Parent, write_handover
from ctrflow.training.loop import train_model

SETTINGS = {
    "name": "ads",
    "data": {"path": "clicks.csv", "label": "clicked"},
    "features": {"dense": ["price"], "categorical": ["user", "city"], "multi_hot": ["tags"]},
    "model": {"hidden": [32], "embedding_dim": 8},
    "train": {"epochs": 4, "learning_rate": 0.005, "device": "cpu"},
}
EVERY_OPERATOR = {
    "dense": {"price": {"buckets": 4, "scale": "minmax"}},
    "categorical": {"user": {"target": True, "unknown_buckets": 3}, "city": {"vocabulary": "tags"}},
    "crosses": [{"columns": ["user", "city"], "hash": 50, "count": True}],
    "times": {"time": {"time_format": "s"}},
}


def click_log(rows=4000, seed=0, start=0):
    """Every seed draws from the same world, so a model of one log also fits another."""
    world, rng = np.random.default_rng(99), np.random.default_rng(seed)
    user_effect, tag_effect = world.normal(size=40), world.normal(size=12)
    user, price = rng.integers(40, size=rows), rng.lognormal(2, 1, rows).round(4)
    tags = rng.random((rows, 12)) < 0.25
    logit = user_effect[user] + tags @ tag_effect - (np.log(price) - 2)
    return pa.table(
        {
            "time": start + np.arange(rows),
            "user": user,
            "city": pa.array(rng.choice(["Oslo", "Lima", "Pune"], rows), mask=rng.random(rows) < 0.1),
            "price": pa.array(price, mask=rng.random(rows) < 0.05),
            "tags": ["|".join(f"t{n}" for n in np.flatnonzero(row)) for row in tags],
            "clicked": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )


def settings(**changes):
    """SETTINGS, with each named section updated."""
    result = copy.deepcopy(SETTINGS)
    for key, value in changes.items():
        result[key] = result.get(key, {}) | value if isinstance(value, dict) else value
    return result


def write_log(folder, log):
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(log, folder / "clicks.csv")


@dataclass
class Built:
    config: Config
    source: Source
    split: Path
    shards: Path
    profile: Path = None
    weights: Path = None
    caches: Path = None
    bundle: Path = None


def prepare(folder, log, **changes):
    write_log(folder, log)
    config = Config.model_validate(settings(**changes))
    source = Source.open(config.data, folder)
    columns = feature_columns(config.features, config.data)
    split = split_data(source, run_columns(config))
    return Built(config, source, split, encode_data(split, config.features, columns))


def build(folder, log, **changes):
    built = prepare(folder, log, **changes)
    built.weights = train_model(built.shards, built.config.model, built.config.train)
    built.caches = build_caches(built.config, built.shards, built.weights)
    built.profile = profile_data(built.split)
    built.bundle = export_bundle(
        built.config, built.split, built.profile, built.shards, built.weights, built.caches
    )
    return built


def hand_over(built, parent=None):
    folder = write_handover(built.config, {}, built.source, built.split, built.shards, built.weights, parent)
    return Parent(1, built.bundle, folder)


def continued(parent, folder, **changes):
    """A retrain's stages, on the files in `folder` that the config's data path names."""
    config = Config.model_validate(settings(**changes))
    arrivals = find_arrivals(Source.open(config.data, folder), parent.past.entries, 0, [])
    source = increment(arrivals, parent.past)
    split = split_data(source, run_columns(config))
    shards = encode_data(
        split, config.features, feature_columns(config.features, config.data), parent.features
    )
    weights = train_model(shards, config.model, config.train, parent.start)
    profile, caches = profile_data(split), build_caches(config, shards, weights)
    bundle = export_bundle(config, split, profile, shards, weights, caches, parent.bundle)
    return Built(config, source, split, shards, profile, weights, caches, bundle)
