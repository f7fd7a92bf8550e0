"""Worker processes, and the threads that stand in for them."""

import logging
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from threading import Event, get_ident
from unittest.mock import Mock

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pytest

from ctrflow import InputError, threads, workers
from ctrflow.config.data import DataConfig
from ctrflow.data.profiling import stage as profiling
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting import reading, stage
from ctrflow.data.storage.arrow_files import read_table
from ctrflow.data.storage.partitions import read_partition
from ctrflow.data.values.columns import Column
from ctrflow.errors import TransientError
from ctrflow.features.fitting import vocabulary_stats
from ctrflow.progress import listening
from ctrflow.training.checkpoints import handover
from tests.features.fitting import contents
from tests.processes import wait_for
from tests.synthetic import build, click_log, hand_over

COLUMNS = [
    Column(name="user", role="categorical"),
    Column(name="x", role="dense"),
    Column(name="age", role="dense"),
]


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    monkeypatch.setattr(workers, "MIN_WORKERS", 2)
    monkeypatch.setattr(sys, "path", [*sys.path, Path("a script may add this")])


def test_results_and_errors_come_in_order_from_other_processes(processes):
    with workers.started(True) as pool:
        assert list(pool.map(abs, range(-20, 0))) == list(range(20, 0, -1))
        assert os.getpid() not in pool.map(eval, ["os.getpid()"] * 4)
        results = pool.map(int, ["1", "x", "y"])
        assert next(results) == 1
        with pytest.raises(ValueError, match="'x'"):
            next(results)
        with pytest.raises(TransientError, match="A worker process ended"):
            list(pool.map(signal.raise_signal, [signal.SIGKILL]))
    assert not [
        child for child in psutil.Process().children() if "ctrflow.workers" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize(("function", "item"), [(sys.exit, 0), (eval, "lambda: 'cannot be sent'")])
def test_a_worker_that_cannot_answer_ends_and_does_not_hang(processes, function, item):
    with workers.started(True) as pool, pytest.raises(TransientError, match="A worker process ended"):
        list(pool.map(function, [item]))


def test_busy_workers_end_when_their_parent_is_killed():
    code = (
        "import time; from ctrflow import threads, workers; threads.thread_count = lambda: 4\n"
        "with workers.started(True) as pool:\n"
        "    print(list(pool.map(abs, range(9))), flush=True); list(pool.map(time.sleep, [600] * 4))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 4

    def are_alive():
        return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 60
    while are_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not are_alive()


def test_threads_yield_all_earlier_results_before_an_error_of_the_items():
    def items():
        yield from (0.05, 0)
        raise KeyError

    results = threads.in_threads(lambda seconds: time.sleep(seconds) or seconds, items())
    assert [next(results), next(results)] == [0.05, 0]
    with pytest.raises(KeyError):
        next(results)


def test_the_limit_on_workers_holds_for_threads_too(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 16)
    with workers.started(False, most=2) as pool:
        assert len(set(pool.map(lambda _: time.sleep(0.02) or get_ident(), range(16)))) <= 2


def test_work_goes_on_while_a_slow_reader_takes_finished_results():
    futures, submitted = [Future() for _ in range(20)], []

    def submit():
        for number, future in enumerate(futures):
            submitted.append(number)
            if number == 4:  # the queue is full, and all of it finishes at once
                for own, waiting in enumerate(futures):
                    waiting.set_result(own)
            yield future

    ahead = [len(submitted) - 1 - number for number in threads.results_in_order(submit(), lambda: 4)]
    assert ahead == [4] * 16 + [3, 2, 1, 0]


def test_the_queue_shrinks_when_its_limit_falls():
    submitted = []

    def submit():
        for number in range(20):
            submitted.append(number)
            yield Mock(done=lambda: False, result=lambda number=number: number)

    results = threads.results_in_order(submit(), lambda: 8 if len(submitted) < 10 else 2)
    ahead = [len(submitted) - 1 - number for number in results]
    assert ahead == [8, 8, 7, 6, 5, 4, 3, *[2] * 11, 1, 0]


def test_background_work_yields_the_gil_often_and_only_while_it_runs():
    usual, seen = sys.getswitchinterval(), []
    with threads.in_background(lambda: seen.append(sys.getswitchinterval()) or 1 / 0):
        pass
    assert seen[0] < usual / 10 and sys.getswitchinterval() == usual

    ends = [Event(), Event()]  # the function that starts first also ends first
    with threads.in_background(ends[0].wait), threads.in_background(ends[1].wait):
        ends[0].set()
        wait_for(lambda: sys.getswitchinterval() == usual)
        ends[1].set()
    assert sys.getswitchinterval() == usual


@pytest.fixture
def split(tmp_path, monkeypatch, processes):
    """Splits four excerpts with an SQL side table, a copied file, a title, a late column and bad rows."""
    (logs := tmp_path / "logs").mkdir()
    for number in range(4):
        rng = np.random.default_rng(min(number, 2))
        rows = {"time": 1_700_000_000 + rng.integers(10**5, size=500), "user": rng.integers(50, size=500)}
        rows |= {"y": rng.integers(2, size=500)} | ({"x": rng.random(500).astype(str)} if number else {})
        if number == 1:
            rows["x"][[7, 300]] = "broken"
        pyarrow.csv.write_csv(pa.table(rows), logs / f"{number}.csv")
    (logs / "2.csv").write_text("Export of the clicks\n" + (logs / "2.csv").read_text())
    with closing(sqlite3.connect(tmp_path / "users.db")) as database, database:
        database.execute("create table users (user, age)")
        database.executemany("insert into users values (?, ?)", zip(range(40), range(40), strict=True))
    users = {"url": f"sqlite:///{tmp_path}/users.db", "query": "select * from users"}
    monkeypatch.setattr(reading, "EXCERPT_BYTES", 1)

    def run(in_processes, path="logs", **settings):
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / f"home-{in_processes}"))
        monkeypatch.setattr(stage, "MIN_WORKERS_BYTES", 0 if in_processes else 1 << 40)
        config = DataConfig(
            path=path, label="y", time="time", join=[{"sql": users, "key": "user"}], **settings
        )
        calls = []
        folder = stage.split_data(Source.open(config, tmp_path), COLUMNS, meanwhile=lambda: calls.append(1))
        assert len(calls) == in_processes
        return folder

    return run


def test_processes_write_the_split_that_threads_write(split, caplog):
    caplog.set_level(logging.INFO)
    works = []
    with listening(works.append):
        folder = split(True, max_bad_rows=2)
    assert (
        caplog.text.count("passing over 1 line")
        == caplog.text.count("'x' begins with") + caplog.text.count('"x" begins with')
        == 1
    )
    assert "rows have no user in" in caplog.text
    assert {work.title: work.done for work in works}["split: reading"] == 1998
    summary = stage.SplitSummary.read(folder)
    assert (summary.bad_rows, summary.copied_rows, sum(summary.rows.values())) == (2, 500, 1498)
    assert contents(folder) == contents(split(False, max_bad_rows=2))


def test_logs_that_only_this_process_can_open_are_read_here(split, tmp_path, request):
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "logs"), "/workers-logs", recursive=True)
    request.addfinalizer(lambda: memory.rm("/workers-logs", recursive=True))
    folder = split(True, "memory://workers-logs", max_bad_rows=2)
    assert sum(stage.SplitSummary.read(folder).rows.values()) == 1498


def test_logs_whose_store_has_settings_from_a_script_are_read_here(monkeypatch):
    file = DataFile("s3://logs/0.csv")
    assert file.opens_in_any_process
    monkeypatch.setitem(fsspec.config.conf, "s3", {"profile": "ads"})
    assert not file.opens_in_any_process
    assert DataFile("logs/0.csv").opens_in_any_process


@pytest.mark.parametrize(
    ("limit", "message"), [(0, r"1\.csv, row 8, column x"), (1, "row 8,.* last is .*row 301")]
)
def test_a_worker_names_the_first_bad_row(split, limit, message):
    with pytest.raises(InputError, match=message):
        split(True, max_bad_rows=limit)


def test_a_stage_that_ran_meanwhile_is_reused(split, monkeypatch, caplog):
    folder = split(False, max_bad_rows=2)
    monkeypatch.setattr(profiling, "MIN_MEANWHILE_ROWS", 0)
    with profiling.profiling_meanwhile(folder):
        pass
    caplog.set_level(logging.INFO)
    assert (profiling.profile_data(folder) / "columns-1.png").exists()
    assert "profile   reused" in caplog.text


def test_an_error_in_the_block_does_not_wait_for_the_worker(processes):
    with pytest.raises(KeyError), workers.meanwhile(time.sleep, 10**6, is_wanted=True):
        raise KeyError


def test_processes_on_narrowed_rows_write_the_handover_that_threads_write_from_wide_ones(
    processes, monkeypatch, tmp_path
):
    features = {"categorical": {"user": {"max_size": 20}, "city": {}}}  # so that half of the users wait
    built = build(tmp_path, click_log(), data={"time": "time"}, features=features, train={"epochs": 1})

    def write(home):
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / home))
        return hand_over(built).folder

    with monkeypatch.context() as patch:
        patch.setattr(handover, "read_narrowed", read_partition)
        by_threads = write("threads")
    monkeypatch.setattr(handover, "MIN_WORKERS_ROWS", 0)
    monkeypatch.setattr(vocabulary_stats, "count_values", None)  # so that only another process can count
    assert contents(write("processes")) == contents(by_threads)
    assert any(map(len, map(read_table, by_threads.rglob("waiting-*"))))
