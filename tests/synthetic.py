"""Small click logs with a signal that a model can find, and the stages run on them without Prefect."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ctrflow.config.model import ARCHITECTURES
from ctrflow.config.schema import Config
from ctrflow.data.incremental.arrivals import find_arrivals, increment
from ctrflow.data.profiling.stage import profile_data
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import split_data
from ctrflow.data.values.columns import feature_columns, run_columns
from ctrflow.export.cache_stage import build_caches
from ctrflow.export.stage import export_bundle
from ctrflow.features.live.stage import replay_log
from ctrflow.features.stage import encode_data
from ctrflow.training.checkpoints.handover import Parent, write_handover
from ctrflow.training.stage import train_model

SETTINGS = {
    "name": "ads",
    "data": {"path": "clicks.csv", "label": "clicked"},
    "features": {"dense": ["price"], "categorical": ["user", "city"], "multi_hot": ["tags"]},
    "model": {"hidden": [32], "embedding_dim": 8},
    "train": {"epochs": 4, "learning_rate": 0.005, "device": "cpu"},
}
# Polars is the default engine. Tests add this to `features` to go through the other engine where they can.
NVTABULAR_IF_INSTALLED = {"engine": "nvtabular"} if find_spec("nvtabular") else {}
WITHOUT_SEQUENCES = [kind for kind in ARCHITECTURES if kind != "din"]  # the models that need none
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
    return encode(Config.model_validate(settings(**changes)), folder, None)


def build(folder, log, **changes):
    write_log(folder, log)
    return run_stages(Config.model_validate(settings(**changes)), folder)


def hand_over(built, parent=None):
    folder = write_handover(built.config, {}, built.source, built.split, built.shards, built.weights, parent)
    return Parent(1, built.bundle, folder)


def continued(parent, folder, **changes):
    return run_stages(Config.model_validate(settings(**changes)), folder, parent)


def run_stages(config, folder, parent=None):
    """A run's stages, or with a parent a retrain's, on the files in `folder` that the config names."""
    built = encode(config, folder, parent)
    built.weights = train_model(built.shards, config.model, config.train, parent and parent.start)
    built.caches = build_caches(config, built.shards, built.weights)
    built.profile = profile_data(built.split)
    built.bundle = export_bundle(
        config,
        built.split,
        built.profile,
        built.shards,
        built.weights,
        built.caches,
        parent and parent.bundle,
    )
    return built


def encode(config, folder, parent):
    source = Source.open(config.data, folder)
    if parent:
        source = increment(find_arrivals(source, parent.past.entries, 0, []), parent.past)
    split = replay_log(split_data(source, run_columns(config)), config, parent and parent.live_state)
    columns = feature_columns(config.features, config.data)
    return Built(
        config, source, split, encode_data(split, config.features, columns, parent and parent.features)
    )
