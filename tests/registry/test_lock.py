"""Processes with a home each, as on machines that share only MLflow."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ctrflow.errors import CtrflowError
from ctrflow.registry import lock
from ctrflow.registry.address import tracking_uri
from ctrflow.registry.versions import open_model
from ctrflow.registry.writer import LockedWriter
from tests.processes import running
from tests.registry.versions import add_version, mlflow_server

START = """
import sys
from ctrflow.registry.versions import CHAMPION, open_model
with open_model("ads") as model:
"""
PROMOTE = """
    print("ready", flush=True)
    for number in map(int, input().split()):
        while not model.settle(number, previous := model.alias(), CHAMPION, f"after {previous}"):
            pass
"""
HOLD = """
    with model.lock():
        print("ready", flush=True)
        input()
"""
PASSWORD = "a long test password"
AUTH = f"""[mlflow]
default_permission = READ
database_uri = sqlite:///{{folder}}/auth.db
admin_username = admin
admin_password = {PASSWORD}
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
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


def claims(model):
    return [key for key in model.read().tags if key.startswith(lock.CLAIM)]


@pytest.mark.slow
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
    assert [reasons[number] for number in order] == [f"after {previous}" for previous in [*order[1:], None]]
    assert claims(model) == []


def test_the_claim_of_a_process_killed_on_this_machine_is_taken_at_once(model, home, monkeypatch):
    with start(HOLD, home) as holder:
        assert holder.stdout.readline() == "ready\n"
        holder.send_signal(signal.SIGKILL)
    assert len(claims(model)) == 1
    monkeypatch.setattr(lock.time, "sleep", lambda _: pytest.fail("it waited"))
    model.promote(1)
    assert (model.alias(), claims(model)) == (1, [])


def test_a_silent_holder_loses_the_lock_and_then_cannot_write(model, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    stalled = lock.ModelLock(model._client, "ads")
    stalled.acquire()
    with model.lock() as writer:
        with pytest.raises(CtrflowError, match="another took its lock"):
            LockedWriter(model._client, model, stalled).set_champion(1, "forced", "by hand", [])
        stalled.release()
        assert model.alias() is None
        writer.set_champion(1, "forced", "by hand", [])
    assert (model.alias(), claims(model)) == (1, [])


def test_of_two_claims_at_once_neither_gets_the_lock(model, monkeypatch):
    first, second = (lock.ModelLock(model._client, "ads") for _ in range(2))
    write = first._write
    monkeypatch.setattr(first, "_write", lambda: (second._write(), write()))  # both saw the lock free
    with pytest.raises(TimeoutError):
        first.acquire(wait=False)
    assert claims(model) == [second._key]


@pytest.mark.slow
def test_under_mlflows_auth_another_user_clears_a_dead_holders_lock(built, tmp_path, monkeypatch):
    from mlflow.server.auth.client import AuthServiceClient

    def sign_in(user):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / user))

    (settings := tmp_path / "auth.ini").write_text(AUTH.format(folder=tmp_path))
    variables = {"MLFLOW_AUTH_CONFIG_PATH": str(settings), "MLFLOW_FLASK_SERVER_SECRET_KEY": "k" * 32}
    with mlflow_server(tmp_path, "--app-name", "basic-auth", **variables) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        sign_in("admin")
        assert [add_version(built, tmp_path, number) for number in (1, 2)] == [1, 2]
        accounts = AuthServiceClient(address)
        for user, permission in (("ann", "MANAGE"), ("bob", "EDIT"), ("reader", "READ")):
            accounts.create_user(user, PASSWORD)
            accounts.grant_user_permission(user, "registered_model", "ads", permission)

        sign_in("ann")
        with start(HOLD, tmp_path / "ann") as holder:
            assert holder.stdout.readline() == "ready\n"
            holder.kill()
        sign_in("bob")
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
        with open_model("ads") as model:
            model.promote(1)
            assert [entry.name for entry in model._client.search_registered_models()] == ["ads"]
            assert (model.alias(), claims(model)) == (1, [])
            model._client.set_registered_model_alias("ads", "champion", "2")

        sign_in("reader")  # it cannot record that move, but it reads on and leaves no claim
        with open_model("ads") as model:
            assert (model.alias(), model.earlier_champions()) == (2, [1])
            assert claims(model) == []
        with pytest.raises(CtrflowError, match="Permission denied"), open_model("ads") as model:
            model.withdraw_challenger(1, "it failed")
