"""The planner, for hardware that is not there."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow import InputError
from ctrflow.cli.main import main
from ctrflow.config.train import TrainConfig
from ctrflow.training.planner.choosing import make_plan
from ctrflow.training.planner.demand import Demand
from ctrflow.training.planner.plan import Hardware, TablePlan
from tests.synthetic import click_log, write_log
from tests.synthetic import settings as pipeline

GB = 10**9
ROW_BYTES = 516


def demand(*tables, sample=range(24)):
    """Each table is its rows, and its ids for a row of the data."""
    return Demand(
        tables=tuple(
            TablePlan(
                name=f"c{n}",
                rows=rows,
                dim=128,
                pooling="sum",
                lookups=1,
                ids_per_row=ids,
                size=ROW_BYTES * rows,
            )
            for n, (rows, ids) in enumerate(tables)
        ),
        columns=tuple(frozenset({f"c{n}"}) for n in range(len(tables))),
        samples=(np.array(sample),) * len(tables),
        matrices=1,
        scalars=1,
        batch_size=8192,
        dense_inputs=13,
        dense_weights=10**6,
        is_deferred=False,
    )


def plan(tables, gpus=1, gpu=80, host=500, torchrun=None, **config):
    hardware = Hardware(gpus=gpus, gpu_bytes=gpu * GB, host_bytes=round(host * GB), processes=torchrun)
    return make_plan(tables, TrainConfig(**config), hardware)


def of_size(gigabytes):
    return demand((gigabytes * GB // ROW_BYTES, 5), (100, 1))


@pytest.mark.parametrize(
    ("size", "options", "placement", "processes", "reason"),
    [
        (50, {"gpus": 8}, "device", 1, "^the tables fit on one GPU$"),
        (
            79,
            {"gpus": 1},
            "host",
            1,
            r"^one GPU would need 8\d.\d GB, and has 80.0 GB; they fit in host memory$",
        ),
        (1, {"gpu": 2}, "device", 1, "^the tables fit on one GPU, though a step may not$"),
        (79, {"placement": "device"}, "device", 1, "train.placement asks"),
        (200, {"gpus": 4}, "sharded", 4, "one GPU would need.*; they fit across 4 GPUs"),
        (200, {"gpus": 4, "processes": 1}, "host", 1, "they fit in host memory"),
        (200, {"gpus": 2}, "host", 1, "one GPU would.*; one of 2 processes would need 10.*host memory"),
        (1, {"gpus": 0, "processes": 3}, "sharded", 3, "train.processes asks"),
        (1, {"gpus": 2, "placement": "sharded"}, "sharded", 2, "train.placement asks"),
        (1, {"gpus": 2, "torchrun": 2}, "sharded", 2, "torchrun asks"),
        (200, {"gpus": 0}, "device", 1, "the tables fit in memory"),
    ],
)
def test_the_placement_is_chosen_with_its_reason(size, options, placement, processes, reason):
    found = plan(of_size(size), **options)
    assert (found.placement, len(found.processes)) == (placement, processes)
    assert re.search(reason, found.reason)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (600, {"gpus": 2}, r"one GPU would.*one of 2 processes.*host would need 600.0 GB.*\"c0\" \(1,162,"),
        (200, {"placement": "device"}, "set train.placement: auto"),
        (200, {"gpus": 1, "processes": 4}, "one of 4 processes would need 50.0 GB, and has 18.9 GB"),
        (200, {"gpu_percent": 50}, "the GPU's cache would need.*lower train.gpu_percent"),
        (1, {"placement": "host", "torchrun": 2}, "torchrun asks for 2.*host is for one process"),
        (1, {"processes": 3, "torchrun": 2}, "processes is 3, but torchrun started 2"),
        (1, {"sharding": {"c7": "split"}}, 'no table reads "c7"'),
    ],
)
def test_what_cannot_fit_is_refused_with_the_ways_out(size, options, message):
    with pytest.raises(InputError, match=message):
        plan(of_size(size), **options)


@pytest.mark.parametrize(("size", "where"), [(20, "device"), (50, "host"), (150, "host"), (300, "disk")])
def test_the_best_weights_go_where_there_is_room(size, where):
    assert plan(of_size(size)).best_weights == where


def averaged(tables):
    sized = [table.model_copy(update={"size": table.size + 512 * table.rows}) for table in tables.tables]
    return replace(tables, tables=tuple(sized), is_averaged=True)


def test_a_moving_average_takes_memory_where_its_table_lies():
    plain = of_size(2)
    assert plan(plain, gpus=0, host=6.4).best_weights == "device"
    assert plan(averaged(plain), gpus=0, host=6.4).best_weights == "disk"
    with pytest.raises(InputError, match=r"rowwise_adagrad and the moving average.*set train.average: false"):
        plan(averaged(plain), gpus=0, host=4)

    without, with_average = (plan(tables, gpu=4, placement="host") for tables in (plain, averaged(plain)))
    assert with_average.host_table_bytes - without.host_table_bytes == 512 * plain.tables[0].rows
    assert with_average.pools[0].slots == pytest.approx(without.pools[0].slots, abs=100)


def test_a_cache_takes_its_share_of_the_rows_or_the_room_that_is_left():
    tables = of_size(200)
    assert plan(tables, gpu_percent=10).pools[0].slots == pytest.approx(0.1 * tables.tables[0].rows, rel=1e-4)
    assert 3 < plan(tables, gpu_percent=1e-6).pools[0].slots / (5 * 8192) < 4
    (process,) = plan(tables).processes
    assert process.table_bytes + process.working_bytes == pytest.approx(0.85 * 80 * GB, rel=1e-3)


def test_small_tables_are_replicated_alike_ones_spread_and_outliers_split():
    found = plan(demand((50, 1), *[(10**6, 1)] * 8, (10**8, 1), (10**6, 200)), gpus=4, processes=4)
    assert [table.place for table in found.tables] == ["replicated", *["whole"] * 8, "split", "split"]
    assert sorted(table.process for table in found.tables[1:9]) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_one_very_common_id_counts_against_its_process():
    found = plan(demand((10**8, 10), sample=[2] * 6 + [3, 4, 5, 6]), gpus=2, processes=2)
    assert [process.ids for process in found.processes] == [65536, 16384]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(3, 10**7), st.floats(0, 100)), max_size=12), st.integers(1, 9))
def test_every_row_has_a_home_and_memory_is_even(tables, count):
    found = plan(demand(*tables), gpus=count, placement="sharded")
    for table in found.tables:
        held = sum(len(table.rows_of(process, count)) for process in range(count))
        assert held == table.rows * (count if table.place == "replicated" else 1)
    memory = [process.table_bytes for process in found.processes]
    assert max(memory) <= 1.25 * np.mean(memory) + 2**25
    assert bool(memory[0]) == bool(tables)  # the leader stores the tables' settings


def test_the_command_prints_a_plan_for_other_hardware(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ctrflow.cli.main._set_up_logging", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_log(tmp_path, click_log(1000))
    features = {"engine": "polars", "automatic": False, "categorical": {"user": {"hash": 10**8}, "city": {}}}
    (path := tmp_path / "ads.yaml").write_text(
        json.dumps(pipeline(features=features, model={"embedding_dim": 320}))
    )
    command = ["plan", str(path), "--gpu-memory", "80", "--host-memory", "500GB"]
    assert main([*command, "--gpus", "4"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"Placement: sharded, since one GPU would need 13\d", text)
    assert re.search(r"user +100,000,002 +320 +1.0 +128.8 GB +split", text) and "A step exchanges" in text
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tables"][0]["place"] == "host"
    assert main([*command, "--gpus", "3", "--machines", "2"]) == 2


def test_the_command_names_every_feature_of_a_shared_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_log(tmp_path, click_log(1000))
    features = {"automatic": False, "categorical": {"user": {}, "city": {"vocabulary": "user"}}}
    (path := tmp_path / "ads.yaml").write_text(json.dumps(pipeline(features=features)))
    assert main(["plan", str(path), "--gpus", "2", "--gpu-memory", "80", "--processes", "2"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"ids a row +memory +place\nuser, city +\d", text)
    assert re.search(r"sends: ids +vectors +gradients\n", text)
