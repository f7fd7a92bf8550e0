"""Add an example of each format that has none at today's version: python -m tests.stored.make

An example is never written again. It stands for what users have stored.
"""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import chdir, closing, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow.compute as pc
import pyarrow.csv
from safetensors.torch import save_file

import ctrflow
from ctrflow.bundle.format.manifest import Manifest
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.model import ARCHITECTURES, HUGECTR
from ctrflow.config.schema import Config
from ctrflow.config.values import Duration
from ctrflow.environment import home
from ctrflow.evaluation.drift import request_log_format
from ctrflow.kernels.embedding import state_dict
from ctrflow.registry import entries
from ctrflow.registry.client import connect
from ctrflow.registry.tracking import RunLog, register
from ctrflow.registry.versions import open_model
from ctrflow.serving.live import embedded
from ctrflow.serving.live.checkpoints import Checkpoint, trim_log, write_checkpoint
from ctrflow.serving.live.erasing import erase_keys
from ctrflow.serving.live.follower import Follower
from ctrflow.serving.live.posted import EventReader
from ctrflow.training.checkpoints import checkpoint
from ctrflow.training.checkpoints.handover import Handover, Parent
from ctrflow.training.loop import trainer
from ctrflow.training.stage import train_model
from tests.models.hugectr_files import plain, resolve
from tests.processes import call, serving
from tests.serving.live.stores import wait_for_events
from tests.stored.examples import (
    BAGS,
    CONFIG,
    EVENTS,
    PROJECT,
    ROWS,
    ROWS_AFTER_EVENTS,
    STORED,
    new_tables,
    step,
    with_a_new_day,
    with_a_vector,
)
from tests.synthetic import build, encode, hand_over, run_stages, settings

BUNDLE, HANDOVER = STORED / f"bundle-{Manifest.FORMAT}", STORED / f"handover-{Handover.FORMAT}"


def bundle(target):
    shutil.copytree(run_stages(CONFIG, PROJECT).bundle, target)
    return scores(target)


def architecture(kind, target):
    """A GPU and a retrain build the model anew, so its weights' names are a part of the format."""
    features = {"dense": ["price"], "categorical": ["user"], "multi_hot": ["tags"], "automatic": False}
    sections = {"data": {"path": str(PROJECT / "logs")}, "features": features | {"engine": "polars"}}
    if kind == "din":
        features |= {"multi_hot": [], "sequences": ["tags"]}
        sections["features"] |= features
    if kind == HUGECTR:
        config = resolve(home(), plain({"ids": 2}), **sections)
    else:
        config = Config(
            **settings(**sections, model={"type": kind, "hidden": [4], "embedding_dim": 2, "bottom": [2]})
        )
    shutil.copytree(run_stages(config, PROJECT).bundle, target)
    return scores(target)


def vectors_and_tasks(target):
    """From the same rows, with one more label, and with the price and its square as a vector."""
    log = pyarrow.csv.read_csv(next((PROJECT / "logs").iterdir()))
    log = log.append_column(
        "liked", pc.if_else(pc.equal(log["clicked"], 1), pc.greater(log["price"], 5), None)
    )
    log = log.append_column("title", [[with_a_vector(row)["title"] for row in log.to_pylist()]])
    features = {"dense": [], "categorical": ["user"], "multi_hot": [], "vectors": {"title": {"length": 2}}}
    built = build(
        home() / "project",
        log,
        data={"label": ["clicked", "liked"]},
        features=features,
        model={"hidden": [4], "embedding_dim": 2},
    )
    shutil.copytree(built.bundle, target)
    return {
        name: own.tolist()
        for name, own in ctrflow.load(target).predict_all(list(map(with_a_vector, ROWS))).items()
    }


def live_features(target):
    counters = [{"by": "user", "windows": ["1h", "all"]}, {"by": ["user", "tags"], "windows": "1d"}]
    live = {
        "counters": counters,
        "histories": {"cities": {"of": "city", "by": "user", "last": 3}},
        "recent_events": 50,
    }
    features = {"dense": [], "categorical": ["city"], "live": live, "automatic": False}
    data = {"path": str(PROJECT / "logs"), "time": "time", "time_format": "s"}
    config = Config(**settings(data=data, features=features, model={"hidden": [4], "embedding_dim": 2}))
    shutil.copytree(run_stages(config, PROJECT).bundle, target)
    return scores(target)


def store(target):
    """An embedded store with a checkpoint, an entry after it, and an erasure."""
    bundle, events = Bundle(STORED / f"{BUNDLE.name}-live"), embedded.EmbeddedStore(home() / "ads.sqlite")
    follower = Follower(bundle, events, keeps_store=False)
    wait_for_events(bundle, follower)
    events.append(EventReader([bundle]).read(EVENTS[::2]).encode(), 0)
    bundle.score_rows(ROWS_AFTER_EVENTS)  # waits for the follower
    write_checkpoint(events, Checkpoint(bundle.live.state, events.marks().head))
    trim_log(events, events.marks().head)
    events.append(EventReader([bundle]).read(EVENTS[1::2]).encode(), 0)
    erase_keys(events, bundle.live.definitions.keys[0], [ROWS[0]["user"]])
    found = bundle.score_rows(ROWS_AFTER_EVENTS)[:, 0].tolist()
    follower.close()
    target.mkdir()
    with (
        closing(sqlite3.connect(str(events))) as source,
        closing(sqlite3.connect(target / "ads.sqlite")) as copy,
    ):
        source.backup(copy)
    return {"bundle": bundle.folder.name, "scores": found}


def handover(target):
    """With the bundle that it belongs to."""
    with chdir(PROJECT):  # so that its ingest log holds no path of this machine
        made = hand_over(run_stages(CONFIG, Path()))
    shutil.copytree(made.folder, target / "handover")
    shutil.copytree(made.bundle, target / "bundle")
    parent = Parent(1, target / "bundle", target / "handover")
    return scores(run_stages(CONFIG, with_a_new_day(home() / "project"), parent).bundle)


def interrupted(target):
    def save_and_stop(*arguments):
        checkpoint.save_checkpoint(*arguments)
        raise KeyboardInterrupt

    made = encode(CONFIG, PROJECT, None)
    often = made.config.train.model_copy(update={"checkpoint_every": Duration(seconds=1e-9)})
    with patch.object(trainer, "save_checkpoint", save_and_stop), suppress(KeyboardInterrupt):
        train_model(made.shards, made.config.model, often)
    (folder,) = home().glob("stages/*.checkpoint")
    shutil.copytree(folder, target / folder.name)
    return scores(run_stages(CONFIG, PROJECT).bundle)


def registry(target):
    """MLflow migrates its own tables. Ours are the tags, the aliases and the model's description."""
    bundles = [f"{BUNDLE.name}-dcn", f"{BUNDLE.name}-dlrm", f"{HANDOVER.name}/bundle"]
    folders = [(name, f"{HANDOVER.name}/handover") for name in bundles]
    for names in folders:
        first, *rest = (STORED / name for name in names)
        number = register("ads", first, RunLog({}, {}, [], {}, {}), 0.7, 0.5, *rest)
        with open_model("ads") as model:
            model.settle(number, model.alias(), "champion", "it passed", decay=0.001)
    with open_model("ads") as model, connect() as client:
        model.rollback()
        model.make_challenger(3)
        target.mkdir()
        shutil.copy(model.bundle(3).parents[1] / "MLmodel", target)
        found = client.get_registered_model("ads")
        tags = [client.get_model_version("ads", str(n + 1)).tags for n in range(len(folders))]
    versions = [{"folders": names, "tags": its} for names, its in zip(folders, tags, strict=True)]
    return {"tags": found.tags, "aliases": found.aliases, "versions": versions}


def requests(target):
    with serving(BUNDLE, "--request-log", target) as server:
        _, answer, headers = call(f"{server.url}/invocations", {"dataframe_records": ROWS})
    return {"bundle": BUNDLE.name, "version": headers["X-Model-Version"], "scores": answer["predictions"]}


def tables(target):
    step(trained := new_tables())
    target.mkdir()
    save_file(trained.state_dict(), target / "trained.safetensors")
    save_file((quantized := trained.quantize()).state_dict(), target / "int8.safetensors")
    return {"int8": quantized(*BAGS).tolist(), "steps": [step(trained), step(trained)]}


def scores(folder):
    return ctrflow.load(folder).predict(ROWS).tolist()


MAKERS = {
    BUNDLE.name: bundle,
    **{
        f"{BUNDLE.name}-{kind}": partial(architecture, kind)
        for kind in [*ARCHITECTURES, HUGECTR]
        if kind != CONFIG.model.type
    },
    f"{BUNDLE.name}-tasks": vectors_and_tasks,
    f"{BUNDLE.name}-live": live_features,
    f"store-{embedded.FORMAT}": store,
    HANDOVER.name: handover,
    f"checkpoint-{checkpoint.CheckpointIndex.FORMAT}": interrupted,
    f"registry-{entries.CURRENT_FORMAT}": registry,
    f"request-log-{request_log_format.FORMAT}": requests,
    f"tables-{state_dict.FORMAT}": tables,
}

if __name__ == "__main__":
    for name, make in MAKERS.items():
        if not (STORED / name).exists():
            with tempfile.TemporaryDirectory() as os.environ["CTRFLOW_HOME"]:
                Path(STORED, f"{name}.json").write_text(json.dumps(make(STORED / name), indent=1) + "\n")
