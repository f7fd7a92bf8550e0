import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.live.follower import Follower
from ctrflow.serving.live.store import STORE, open_store
from tests.processes import free_port
from tests.serving.live.stores import running_valkey, wait_for_events


@pytest.fixture(params=["embedded", "valkey"])
def store(request, tmp_path, monkeypatch):
    """The store of the model `news`, which the test's servers and commands use too."""
    if request.param == "embedded":
        yield open_store("news", None)
        return
    with running_valkey(tmp_path, port := free_port()):
        monkeypatch.setenv(STORE, f"valkey://127.0.0.1:{port}")
        yield open_store("news", None)


@pytest.fixture
def follow():
    """A function that opens a bundle, and returns it with a follower of a store."""
    followers = []

    def start(folder, store, keeps_store=True):
        followers.append(Follower(bundle := Bundle(folder), store, keeps_store))
        wait_for_events(bundle, followers[-1])
        return bundle, followers[-1]

    yield start
    for follower in followers:
        follower.close()
