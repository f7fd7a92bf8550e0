"""The replay stage against the naive reference, from files in any order."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions, sorting
from ctrflow.data.values.columns import run_columns
from ctrflow.features.live import replay
from ctrflow.features.live.definitions import Definitions
from ctrflow.features.live.events import Events
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.live.stage import TRAINED_STATE, replay_log
from ctrflow.features.live.state import counters, state, timelines
from ctrflow.features.live.state.state import LiveState
from tests.features.live.reference import assert_features, config_of, random_rows
from tests.features.live.test_state import features
from tests.features.test_cluster import cluster  # noqa: F401

DATA = {"id": "id", "max_gap": "30d", "split": [0.6, 0.2, 0.2]}


@pytest.fixture(autouse=True)
def many_periods(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 70)
    monkeypatch.setattr(replay, "PERIOD_ROWS", 32)
    monkeypatch.setattr(replay, "SAMPLED_TIMES", 8)
    for module, name in ((counters, "_SORTED_ROWS"), (sorting, "_FEW"), (state, "_THREADED_ROWS")):
        monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr(counters, "thread_count", lambda: 6)  # so that look-ups are read in stretches
    monkeypatch.setattr(timelines, "_SPARE_ENTRIES", 0)


def write(folder, rows, rng, files=3):
    (folder / "logs").mkdir(exist_ok=True)
    for number, some in enumerate(np.array_split(rng.permutation(len(rows)), files)):
        pq.write_table(pa.Table.from_pylist([rows[n] for n in some]), folder / "logs" / f"{number}.parquet")


def replayed(folder, config):
    return replay_log(split_data(Source.open(config.data, folder), run_columns(config)), config)


def assert_part(split, part, rows):
    definitions = LiveFeatures(split).definitions
    table = pa.concat_tables(read_part(split, part))
    asked = [rows[int(number)] for number in table[definitions.id[0].key].to_pylist()]
    lengths, has_no_feed = replay._draw_outages(Events.of_rows(table, definitions).ids)
    outages = np.where(has_no_feed, np.inf, lengths / 1000) if part == "train" else None
    assert_features(table, rows, asked, definitions, outages)
    return asked, outages


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_files_give_the_reference_and_some_training_rows_meet_a_dead_feed(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setattr(replay, "NO_FEED_SHARE", 0.05)
    rng = np.random.default_rng(seed)
    write(tmp_path, rows := random_rows(rng, 400), rng)
    split = replayed(tmp_path, config_of(DATA, recent_events=10))
    trained, outages = assert_part(split, "train", rows)
    assert 0.04 < (outages > 0).mean() < 0.25
    assert 600 <= outages[outages > 0].min() < outages[outages < np.inf].max() <= 3 * 86_400
    assert 0.01 < np.isinf(outages).mean() < 0.1
    assert_part(split, "validation", rows)
    assert_part(split, "test", rows)

    live = LiveFeatures(split)
    for own, known in (
        (live.state, rows),
        (LiveState.open(live.definitions, split / TRAINED_STATE), trained),
    ):
        asked = [one | {"time": max(row["time"] for row in known) + 30} for one in rows[:20]]
        assert_features(features(own, asked), known, asked, live.definitions)


def test_a_click_from_a_file_of_its_own_counts_from_its_own_time_and_waiting_rows_are_in_the_state(tmp_path):
    rng = np.random.default_rng(0)
    rows = random_rows(rng, 400, click_times=True)
    write(tmp_path, [{k: v for k, v in row.items() if not k.startswith("clicked")} for row in rows], rng)
    clicks = [{"id": row["id"], "clicked_at": row["clicked_at"]} for row in rows if row["clicked"]]
    pq.write_table(pa.Table.from_pylist(clicks), tmp_path / "clicks.parquet")
    events = {"clicked": {"path": "clicks.parquet", "time": "clicked_at", "window": "10min"}}
    split = replayed(tmp_path, config_of(DATA | {"events": events}))
    assert_part(split, "train", rows)
    assert_part(split, "test", rows)
    live, asked = LiveFeatures(split), [one | {"time": rows[-1]["time"] + 200} for one in rows[-20:]]
    assert SplitSummary.read(split).withheld_rows
    assert_features(features(live.state, asked), rows, asked, live.definitions)


def test_times_that_only_give_an_order_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    write(tmp_path, [row | {"time": row["id"]} for row in random_rows(rng, 200)], rng)
    with pytest.raises(InputError, match=r"features\.live needs real times.*data\.time_format"):
        replayed(tmp_path, config_of(DATA))


@pytest.mark.slow
def test_a_dask_cluster_does_the_replay(cluster, tmp_path):  # noqa: F811
    (client, start_worker), rng = cluster, np.random.default_rng(0)
    start_worker("a"), start_worker("b")
    write(tmp_path, rows := random_rows(rng, 300), rng)
    config = config_of(DATA)
    config = config.model_copy(
        update={"features": config.features.model_copy(update={"cluster": client.scheduler.address})}
    )
    split = replayed(tmp_path, config)
    assert_part(split, "train", rows)
    assert_part(split, "test", rows)
    done = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert {"sort", "pass", "put_back"} <= {name.strip("_") for name in done}
    assert LiveFeatures(split).definitions == Definitions.of(config.features, config.data)
