"""Progress artifacts, on a real Prefect server."""

import html
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prefect import flow
from prefect.runtime import task_run

from ctrflow.flows.launch import launch
from ctrflow.progress import progress
from ctrflow.tasks import progress_artifacts
from ctrflow.tasks.progress_artifacts import wait_for_last_updates
from ctrflow.tasks.task import stage
from tests.flows.project import Project
from tests.processes import call_prefect, wait_for
from tests.works import counts, reported


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(progress_artifacts, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress_artifacts, "UPDATE_SECONDS", 0.1)
    monkeypatch.setattr(progress_artifacts, "LAST_UPDATE_SECONDS", 60)


def artifacts(server):
    found = call_prefect(f"{server}/artifacts/filter", {"artifacts": {"type": {"any_": ["progress"]}}})
    return [(one["data"], html.unescape(one["description"]), one["task_run_id"]) for one in found]


def run_as_task(work, afterwards=lambda: None):
    @flow
    def one_task():
        try:
            return stage(work)()
        finally:
            afterwards()
            wait_for_last_updates()

    return one_task()


def test_an_artifact_follows_the_work_of_any_thread_of_its_task(prefect_url):
    def read():
        with progress("split: <b>reading</b>", 8000) as advance:
            advance(2000)
            wait_for(lambda: [percent for percent, *_ in artifacts(prefect_url)] == [25])
            assert re.search(r": 2,000 of 8,000 rows, \d\d:\d\d left$", artifacts(prefect_url)[0][1])
            advance(5000)

    def work():
        with ThreadPoolExecutor() as pool:
            pool.submit(read).result()
        return task_run.id

    task = run_as_task(work)
    [(percent, description, owner)] = artifacts(prefect_url)
    assert (percent, owner) == (100, task)
    assert re.fullmatch(r"split: <b>reading</b>: 7,000 rows, done in \d\d:\d\d", description)
    assert "<b>" not in str(call_prefect(f"{prefect_url}/artifacts/filter", {}))


def test_only_long_work_in_a_task_has_an_artifact_and_a_failure_keeps_its_share(prefect_url, monkeypatch):
    @stage
    def outside_a_flow():
        with progress("plan", 1):
            assert not progress_artifacts._senders

    def work():
        with progress("train", 4) as advance:
            advance(1)
            wait_for(lambda: artifacts(prefect_url))
            monkeypatch.setattr(progress_artifacts, "DELAY_SECONDS", 3600)
            with progress("short", 1):
                raise KeyError

    outside_a_flow.fn()
    with pytest.raises(KeyError):
        run_as_task(work)
    [(percent, description, _)] = artifacts(prefect_url)
    assert (percent, description[:-5]) == (25, "train: 1 of 4 rows, stopped after ")


def test_a_server_that_hangs_and_then_fails_holds_up_no_task(prefect_url, monkeypatch):
    send, is_hanging, task_ended = httpx.Client.send, threading.Event(), threading.Event()
    outcomes = []

    def hang_once(self, request, **options):
        if "/artifacts" in request.url.path and not is_hanging.is_set():
            is_hanging.set()
            outcomes.append(task_ended.wait(60))
            raise httpx.TransportError("The server is down.")
        return send(self, request, **options)

    def work():
        with progress("train", 4) as advance:
            assert is_hanging.wait(60)
            advance(4)
        return "trained"

    monkeypatch.setattr(httpx.Client, "send", hang_once)
    assert run_as_task(work, afterwards=task_ended.set) == "trained"
    assert outcomes == [True]
    assert [percent for percent, *_ in artifacts(prefect_url)] == [100]


@pytest.mark.slow
def test_a_search_counts_its_trials_and_goes_on_from_the_stored_ones(prefect_url, tmp_path):
    (project := Project(tmp_path, train={"epochs": 1})).add_day(0)
    for trials in (2, 3):
        with reported() as works:
            launch("tune", project.config, trials=trials)
        assert ("tune", trials, trials) in counts(works)
    found = artifacts(prefect_url)
    assert {percent for percent, *_ in found} == {100}
    assert {"tune", "train", "export"} <= {description.partition(":")[0] for _, description, _ in found}
