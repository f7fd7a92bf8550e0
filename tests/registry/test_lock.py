"""Processes with a home each, as on machines that share only MLflow."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ctrflow.errors import CtrflowError
from ctrflow.registry import lock
from ctrflow.registry.client import tracking_uri
from ctrflow.registry.versions import open_model
from tests.processes import running
from tests.registry.versions import add_version

START = """
import sys
from ctrflow.registry.versions import CHAMPION, open_model
with open_model("ads") as model:
"""
PROMOTE = """
    print("ready", flush=True)
    for number in map(int, input().split()):
        while not model.settle(number, rival := model.alias(), CHAMPION, f"after {rival}"):
            pass
"""
HOLD = """
    with model.lock():
        print("ready", flush=True)
        input()
"""


@pytest.fixture
def model(built, tmp_path):
    add_version(built, tmp_path, 1)
    with open_model("ads") as model:
        yield model


def start(code, home):
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri(), "CTRFLOW_HOME": str(home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return running([sys.executable, "-c", START + code], env=environment, **pipes)


def names(model):
    return [entry.name for entry in model._client.search_registered_models()]


def test_promotions_at_once_make_one_unbroken_history(model, built, tmp_path):
    for number in range(2, 5):
        add_version(built, tmp_path, number)
    with ExitStack() as stack:
        workers = [stack.enter_context(start(PROMOTE, tmp_path / name)) for name in "ab"]
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 2
        for worker, numbers in zip(workers, ("1 3", "2 4"), strict=True):
            print(numbers, file=worker.stdin, flush=True)
        assert [worker.wait(120) for worker in workers] == [0, 0]
    reasons = {version.version: version.reason for version in model.versions()}
    order = [model.alias(), *(model.rollback() for _ in range(3))]
    assert sorted(order) == [1, 2, 3, 4]
    assert [reasons[number] for number in order] == [f"after {rival}" for rival in [*order[1:], None]]
    assert names(model) == ["ads"]


def test_the_claim_of_a_process_killed_on_this_machine_is_taken_at_once(model, home, monkeypatch):
    with start(HOLD, home) as holder:
        assert holder.stdout.readline() == "ready\n"
        holder.send_signal(signal.SIGKILL)
    assert names(model) == ["ads", "ads (ctrflow lock)"]
    monkeypatch.setattr(lock.time, "sleep", lambda _: pytest.fail("it waited"))
    model.promote(1)
    assert (model.alias(), names(model)) == (1, ["ads"])


def test_a_silent_holder_loses_the_lock_and_then_cannot_write(model, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    stalled = lock.Lease(model._client, "ads")
    stalled.acquire(dead=[])
    with model.lock() as lease:
        with pytest.raises(CtrflowError, match="another took its lock"):
            model._move(stalled, 1, [])
        stalled.release()
        lease.renew()
    assert (model.alias(), names(model)) == (None, ["ads"])
