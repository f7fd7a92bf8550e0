"""Features that have tests of their own, together. Each case holds many, since a training takes seconds."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from ctrflow.bundle.format.manifest import table_file
from ctrflow.bundle.replaying import replay_files
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.config.schema import Config
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import read_part
from ctrflow.evaluation.drift import window
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.export.cache_refresh import refresh_caches
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.hugectr.model_file.graph import Graph
from ctrflow.training.planner.hardware import find_hardware
from ctrflow.training.report import TrainingReport
from ctrflow.training.resolving import resolve_config
from ctrflow.training.stage import plan_training, train_model
from tests.features.fitting import needs_nvtabular
from tests.models.hugectr_files import embedding, layer, model_file, product, resolve
from tests.processes import call, serving
from tests.sequences import START, shop_log
from tests.synthetic import click_log, encode, hand_over, run_stages
from tests.training.placed import assert_same_weights

ROWS = 3000
FIRST_KNOWN = 5  # of the items' ids
DATA = {"path": "day*.csv", "label": "clicked", "weight": "weight"}
FEATURES = {
    "dense": ["price", "size"],
    "categorical": {
        "item": {"unknown_buckets": 3},
        "user": {"embed": False},
        "city": {"hash": 7},
        "brand": {},
    },
    "multi_hot": {"history": {"vocabulary": "item", "last": 5}, "tags": {}, "topics": {"vocabulary": "tags"}},
    "crosses": [["brand", "city"], {"columns": ["user", "item"], "hash": 5000, "target": True}],
}


def write_day(folder, day):
    """Labels are chance, and a click enters the history. Half of the items are rare, and of one day."""
    rng, log = np.random.default_rng([7, day]), click_log(ROWS, seed=day, start=day * ROWS)
    clicks = rng.integers(2, size=ROWS)
    items = np.where(
        rng.random(ROWS) < 0.5, rng.integers(30, size=ROWS), 1000 * day + rng.integers(30, 999, ROWS)
    )
    items[:20] = 1000 * day + 999  # known for sure, and never held out
    history = ["|".join(map(str, items[:row][clicks[:row] == 1][-8:])) for row in range(ROWS)]
    more = {"clicked": clicks, "item": items, "history": history, "weight": rng.integers(4, size=ROWS)}
    pyarrow.csv.write_csv(log := pa.table(log.to_pydict() | more), folder / f"day{day}.csv")
    known = np.arange(1000 * (day + 1))
    topics = [f"t{item % 12}|n{item // 100}" for item in known]
    side = {"item": known, "brand": known // 20, "size": known % 7, "topics": topics}
    pyarrow.csv.write_csv(pa.table(side), folder / "items.csv")
    return log


def vector_of(built, item):
    """None for an item that it does not know."""
    row = {"item": item, "user": 0, "city": "Oslo", "price": 1, "history": "", "tags": ""}
    number = Bundle(built.bundle).encode_rows([row]).ids[0, 0]
    return np.load(built.weights / table_file(0))[number] if number >= FIRST_KNOWN else None


@needs_nvtabular
@pytest.mark.slow
def test_a_line_of_retrains_through_engines_table_types_and_refreshed_caches(tmp_path):
    parent, line = None, []
    for day, (engine, tables, rate) in enumerate(
        [("polars", "int8", 0.5), ("nvtabular", "fp16", 1), ("polars", "fp32", 0.5)]
    ):
        log = write_day(tmp_path, day)
        written = Config.model_validate(
            {
                "name": "ads",
                "data": DATA | {"join": [{"path": "items.csv", "key": "item"}]},
                "features": FEATURES | {"engine": engine},
                "model": {"type": "wide_deep", "hidden": [8], "embedding_dim": 4},
                "train": {"epochs": 1, "negative_rate": rate},
                "cache": {"enabled": True},
                "serving": {"tables": tables},
            }
        )
        config = resolve_config(written, tmp_path)
        assert not (parent and parent.changes(config))
        line.append(built := run_stages(config, tmp_path, parent))

        inputs, labels, _ = read_shard(shard_paths(built.shards, "train")[0])
        is_unknown = inputs.ids[:, 0] < FIRST_KNOWN
        for values in (*inputs.dense.T, is_unknown):
            assert abs(Scoreboard().add(labels[:, 0], values.astype(float)).metrics().auc - 0.5) < 0.06

        plain = Bundle(built.bundle, cache="off")
        refreshed = refresh_caches(
            built.bundle, window.from_data_files(plain, built.source, 1000).rows, config.cache
        )
        for folder in (built.bundle, refreshed.bundle):
            cached = Bundle(folder, cache="on")
            assert cached.manifest.cached_coders
            np.testing.assert_allclose(
                cached.score_rows(log.to_pylist()), plain.score_rows(log), rtol=0, atol=1e-6
            )
        parent = replace(hand_over(built, parent), bundle=refreshed.bundle)

    assert vector_of(line[0], 999).any()
    np.testing.assert_array_equal(vector_of(line[2], 999), vector_of(line[0], 999))
    assert [vector_of(built, 2999) is None for built in line] == [True, True, False]


@pytest.mark.slow
def test_a_hugectr_file_goes_on_in_two_processes_with_other_train_settings(tmp_path, monkeypatch):
    layers = [
        embedding("deep", "e", 4, combiner=1),
        embedding("wide", "w", 1),
        layer("Reshape", "e", "flat"),
        layer("Reshape", "w", "linear"),
        layer("Concat", ["dense", "flat", "linear"], "all"),
        product("all", "logit", 1),
    ]
    file = model_file(layers, {"wide": 1, "deep": 3}, loss={"regularizer": "L2", "lambda": 1})
    features = {
        "categorical": ["item", "city"],
        "multi_hot": {"history": {"vocabulary": "item"}},
        "engine": "polars",
    }

    def config(**train):
        usual = {"epochs": 1, "negative_rate": 0.5, "epsilon": 1e-4, "embedding_epsilon": 1e-4}
        return resolve(tmp_path, file, data=DATA, features=features, train=usual | train)

    write_day(tmp_path, 0)
    parent = hand_over(run_stages(config(), tmp_path))
    write_day(tmp_path, 1)
    alone, together = config(batch_size=200), config(batch_size=200, processes=2, sharding={"item": "split"})
    assert parent.changes(together) == []
    shards = encode(alone, tmp_path, parent).shards
    expected = train_model(shards, alone.model, alone.train, parent.start)
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "other"))
    weights = train_model(shards, together.model, together.train, parent.start)
    assert_same_weights(weights, expected)
    report = TrainingReport.read(weights)
    assert (report.path.processes, Graph.model_validate(report.model.resolved.graph).l2) == (2, 1 / 200)
    file["layers"][1] = embedding("deep", "e", 4, combiner=0)
    assert "model" in parent.changes(config())


def shop_config(folder, engine):
    written = {
        "name": "shop",
        "data": {
            "path": "shown",
            "label": ["clicked", "watched", "liked"],
            "time": "time",
            "id": "shown",
            "events": {"liked": {"path": "likes", "time": "liked_at", "window": "5min"}},
        },
        "features": {
            "engine": engine,
            "categorical": ["item", "user"],
            "sequences": {"searches": {"vocabulary": "item", "last": 6}},
            "live": {
                "lag": "20s",
                "counters": [{"by": "item", "windows": ["1h"]}],
                "histories": {
                    "seen": {"of": "item", "by": "user", "last": 5},
                    "favourites": {"of": "item", "by": "user", "where": "liked", "last": 3},
                },
            },
        },
        "model": {"hidden": [8], "embedding_dim": 4},
        "train": {"epochs": 1, "placement": "sharded", "processes": 2, "sharding": {"item": "split"}},
        "serving": {"tables": "int8"},
    }
    return resolve_config(Config.model_validate(written), folder)


def shop_day(first):
    """Returns a day's rows and its likes. Every seventh row is liked, and each day has a user of its own."""
    log, numbers = shop_log(1400, first), np.arange(first, first + 1400)
    users = [f"only{first}"] * 20 + log["user"].to_pylist()[20:]
    log = pa.table(log.to_pydict() | {"shown": numbers, "user": users, "watched": numbers // 3 % 2})
    return log, pa.table({"shown": numbers[::7], "liked_at": log["time"].to_numpy()[::7] + 45})


@needs_nvtabular
@pytest.mark.slow
def test_delta_tables_click_files_tasks_live_sequences_shards_and_int8_go_through_a_retrain(tmp_path):
    deltalake = pytest.importorskip("deltalake")

    def append(first):
        for name, table in zip(("shown", "likes"), day := shop_day(first), strict=True):
            deltalake.write_deltalake(tmp_path / name, table, mode="append")
        return day

    append(0)
    first = run_stages(shop_config(tmp_path, "nvtabular"), tmp_path)
    parent, (log, _) = hand_over(first), append(1400)
    deltalake.DeltaTable(tmp_path / "shown").optimize.compact()
    config = shop_config(tmp_path, "polars")
    assert parent.changes(config) == []
    second = run_stages(config, tmp_path, parent)
    bundle = Bundle(second.bundle)
    assert (TrainingReport.read(second.weights).path.processes, bundle.manifest.table_type) == (2, "int8")

    plan = plan_training(second.shards, config.model, config.train, find_hardware(config.train), parent.start)
    assert {table.name for table in plan.tables if table.place == "split"} == {"item"}  # and not "seen"

    # The last like is of row 2793, so the rows up to 2767 have closed windows. None is lost or learnt twice.
    parts = [*read_part(first.split, "train"), *read_part(second.split, "train", "validation", "test")]
    time, liked = bundle.live.definitions.time.key, bundle.manifest.data.tasks[2].label.key
    times, likes = (np.concatenate([part[key].to_numpy() for part in parts]) for key in (time, liked))
    np.testing.assert_array_equal(np.sort(times), START + 10 * np.arange(2768))
    np.testing.assert_array_equal(likes, (times - START) % 70 == 0)

    def vector_of_first_user(built):
        """In float32, so this shows that the retrain did not go on from the rounded table."""
        own = Bundle(built.bundle)
        table = next(n for n, table in enumerate(own.manifest.tables) if table.features == (1,))
        number = own.encode_rows([log[:1].to_pylist()[0] | {"user": "only0"}]).ids[0, 1]
        assert number > 2
        return np.load(built.weights / table_file(table))[number]

    np.testing.assert_array_equal(vector_of_first_user(second), vector_of_first_user(first))

    later, later_likes = append(2800)
    source = Source.open(config.data, tmp_path)
    scored = list(replay_files(bundle, source.logs, FileFormat(), (), source.clicks))
    order = np.argsort(np.concatenate([some.table[time] for some in scored]))
    replayed = np.concatenate([some.scores for some in scored])[order]
    tested = pa.concat_tables(read_part(second.split, "test"))
    np.testing.assert_allclose(replayed[:2768][-len(tested) :], bundle.score_table(tested), atol=1e-6)
    with serving(second.bundle) as server:
        for events in (later_likes, later):
            assert call(f"{server.url}/events", {"dataframe_records": events.to_pylist()})[0] == 200
        answer = call(f"{server.url}/invocations", {"dataframe_records": later.to_pylist()})[1]
    served = np.transpose([answer[f"score_{label}"] for label in config.data.labels])
    np.testing.assert_allclose(served, replayed[2800:], atol=1e-6)
