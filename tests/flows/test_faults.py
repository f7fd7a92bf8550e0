"""Faults, with real processes. The champion keeps serving, and no row is lost or learnt twice."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ctrflow.data.incremental.ingest_log import IngestLog
from ctrflow.registry.versions import open_model
from tests.flows.project import DAY, Project, newest_artifact, versions
from tests.processes import (
    CTRFLOW,
    call,
    call_prefect,
    free_port,
    missing,
    program,
    running,
    serving,
    wait_for,
)
from tests.registry.versions import mlflow_server
from tests.synthetic import click_log

pytestmark = pytest.mark.slow

ROW = {"dataframe_records": [{"price": 3, "user": 1, "city": "Oslo", "tags": "t1"}]}


@contextmanager
def traffic(server):
    """Yields the versions that have answered, in order. Every request must be answered."""
    answers, done = [], threading.Event()

    def ask():
        while not done.wait(0.1):
            try:
                status, _, headers = call(f"{server.url}/invocations", ROW)
                answer = headers["X-Model-Version"] if status == 200 else status
            except OSError as error:
                answer = error
            answers.extend([answer] * (answers[-1:] != [answer]))

    (thread := threading.Thread(target=ask)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()
    assert answers == [str(number + 1) for number in range(len(answers))]


def trained_and_held_out():
    with open_model("ads") as model:
        entries = IngestLog.read(model.handover(model.alias())).entries
    return [(entry.trained, entry.held_out) for entry in entries]


def two_days(tmp_path, **changes):
    (project := Project(tmp_path / "project", **changes)).add_day(0)
    project.run("run")
    project.add_day(1)
    return project


ONCE = [(DAY, 0), (3040, 960)]  # after the second day


def test_a_kill_in_every_stage(tmp_path, home, prefect_url, monkeypatch):
    project = two_days(tmp_path, train={"checkpoint_every": "0.001s", "batch_size": 256})
    stages = ["split", "features", "profile", "train", "cache", "export", "scores", "evaluate", "handover"]
    with serving("ads") as server, traffic(server) as answers:
        for finished, stage in enumerate(stages):
            if stage == "train":
                assert project.start("retrain", killed_at="          epoch  2.00").wait() == -signal.SIGKILL
            command = project.start("retrain", killed_at=f"/stages/{stage}-")
            assert command.wait() == -signal.SIGKILL
            built = re.findall(r"(\w+) +done in", command.log)  # only the one that was killed last time
            assert built == ([] if stage in ("split", "train") else [stages[finished - 1]]), command.log
            assert ("resumed at step" in command.log) == (stage in ("train", "cache"))
        for moment, registered in (("/artifacts/handover/", [1]), ("register  ads", [1, 2])):
            assert project.start("retrain", killed_at=moment).wait() == -signal.SIGKILL
            assert versions() == (registered, 1)
        assert project.start("retrain", killed_at="gate      promoted").wait() == -signal.SIGKILL
        assert project.run("retrain")["reason"] == "no new data since the champion"
        wait_for(lambda: answers[-1] == "2")
    assert (versions(), trained_and_held_out()) == (([1, 2], 2), ONCE)

    with open_model("ads") as model:
        weights = (model.bundle(2) / "table-0.npy").read_bytes()
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "undisturbed"))
    calm = two_days(tmp_path / "calm", train={"batch_size": 256}).run("retrain")
    assert Path(calm["bundle"], "table-0.npy").read_bytes() == weights


def test_two_runs_of_one_pipeline_at_once(tmp_path, prefect_url):
    project = two_days(tmp_path)
    commands = [project.start("retrain") for _ in range(2)]
    results = sorted((result["promoted"], result["version"]) for result in [c.result() for c in commands])
    assert results == [(False, 2), (True, 2)]
    assert sum(command.log.count("rows in batches of") for command in commands) == 1
    assert (versions(), trained_and_held_out()) == (([1, 2], 2), ONCE)


def test_a_truncated_file_waits_and_is_then_bad_input_that_is_not_retried(tmp_path, prefect_url):
    project = two_days(tmp_path)
    (project.folder / "logs/day-1.csv").unlink()
    pq.write_table(click_log(DAY, seed=1, start=DAY), path := project.folder / "logs/day-1.parquet")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with serving("ads") as server, traffic(server):
        assert project.run("retrain")["reason"].endswith("1 file is still being written")
        os.utime(path, (0, 0))
        failed = project.start("retrain")
        assert (failed.wait(), "Retry" in failed.log) == (2, False)
        assert "day-1.parquet is damaged or cut short" in failed.log.splitlines()[-1]
        assert re.match(
            "(?s)# retrain: ads: failed\n.*\nlogs/day-1.parquet is damaged or cut short",
            newest_artifact(prefect_url, "retrain-ads")["data"],
        )
        path.write_bytes(whole)
        assert project.run("retrain")["promoted"]
    assert (versions(), trained_and_held_out()) == (([1, 2], 2), ONCE)


def test_mlflow_is_down_for_a_while(tmp_path, prefect_url, monkeypatch):
    project, port = Project(tmp_path / "project", retries=["1s"] * 100), free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:s3cret@127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with ExitStack() as first:
        first.enter_context(mlflow_server(tmp_path, port=port))
        project.add_day(0)
        project.run("run")
        project.add_day(1)
        with serving("ads") as server, traffic(server) as answers:
            command = project.start("retrain")
            wait_for(lambda: "features  with" in command.log)
            first.close()
            wait_for(lambda: re.search("MLflow failed: .* Retry 2 of 100 is in 1 s", command.log))
            with mlflow_server(tmp_path, port=port):
                assert command.result()["promoted"]
                wait_for(lambda: answers[-1] == "2")
                assert (versions(), trained_and_held_out()) == (([1, 2], 2), ONCE)
    assert command.log.count("rows in batches of") == 1
    query = {"logs": {"flow_run_id": {"any_": [newest_artifact(prefect_url, "retrain-ads")["flow_run_id"]]}}}
    logs = str(call_prefect(f"{prefect_url}/logs/filter", query))
    assert "MLflow failed" in logs
    assert "s3cret" not in logs + command.log + server.log


@contextmanager
def small_disk(folder):
    """Yields what puts a command where `folder` is a disk of 32 MB, and how this process reaches that."""
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=32m small "$0" && echo mounted && exec sleep 3600'
    with running([program("unshare"), "-rm", "sh", "-c", mount, folder], stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            missing("this system lets no user mount a small disk")
        enter = [program("nsenter"), f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield enter, Path(f"/proc/{holder.pid}/root{folder}")


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))


def test_clean_starts_on_a_full_disk_that_prefect_keeps_its_records_on(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", clean={"after": "0.001s"})
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "disk"))
    with small_disk(tmp_path / "disk") as (enter, disk):
        (stage := disk / "stages/split-0").mkdir(parents=True)
        fill(stage / "rows")
        subprocess.run([*enter, *CTRFLOW, "clean", project.config], check=True)
        assert not stage.exists()


def test_a_disk_that_fills_at_any_page_gives_an_error_and_no_signal(tmp_path):
    """A write to a mapped file whose space was not reserved would end the process with SIGBUS."""
    with small_disk(tmp_path / "disk") as (enter, _):
        script = [sys.executable, Path(__file__).with_name("filling_disk.py"), tmp_path, tmp_path / "disk"]
        failures = json.loads(subprocess.check_output([*enter, *script]))
    assert min(failures.values()) >= 3, failures


def test_a_full_disk(tmp_path, prefect_url, monkeypatch):
    project, log = Project(tmp_path / "project", retries=["1s"] * 100), tmp_path / "log"
    template = (tmp_path / "home/mlflow.db").read_bytes()
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "disk"))
    with small_disk(tmp_path / "disk") as (enter, disk):
        (disk / "mlflow.db").write_bytes(template)
        retrain = [*enter, *CTRFLOW, "retrain", project.config, "--json"]
        project.add_day(0)
        subprocess.run(retrain, check=True, capture_output=True)
        project.add_day(1)
        with (
            serving("ads", prefix=enter) as server,
            traffic(server) as answers,
            log.open("w") as err,
            running(retrain, stdout=subprocess.PIPE, stderr=err) as process,
        ):
            for stage in ("features  with", "train     done", "evaluate  done"):  # so each writer meets it
                wait_for(lambda: stage in log.read_text())  # noqa: B023
                retries = log.read_text().count("A disk is full")
                fill(disk / "filler")
                wait_for(lambda: log.read_text().count("A disk is full") > retries or process.poll())  # noqa: B023
                (disk / "filler").unlink()
            assert process.wait(600) == 0, log.read_text()
            result = json.load(process.stdout)
            wait_for(lambda: answers[-1] == "2")
    assert (result["version"], result["promoted"], result["rows"]["train"]) == (2, True, 3840)
    assert "Traceback" not in log.read_text()
