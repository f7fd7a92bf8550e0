"""A real Valkey on loopback, and a bundle that waits for a store's events."""

import subprocess
from contextlib import contextmanager, suppress
from functools import partial

from ctrflow.serving.live.follower import StateIsBehind
from ctrflow.serving.live.store import StoreDown
from ctrflow.serving.live.valkey import ValkeyStore
from tests.processes import program, running, wait_for


def is_answering(store):
    with suppress(StoreDown):
        return store.marks()


@contextmanager
def running_valkey(folder, port):
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    with running(
        [*command, "--appendonly", "yes", "--appendfsync", "always"], stdout=subprocess.DEVNULL
    ) as process:
        wait_for(lambda: is_answering(ValkeyStore(f"redis://127.0.0.1:{port}", "any")))
        yield process


def wait_for_events(bundle, follower):
    """Makes a bundle's requests wait for the stored events, as a server's do."""

    def catch_up(seconds):
        try:
            follower.catch_up(seconds, may_defer=True)
        except StateIsBehind as behind:
            behind.wait()

    bundle.requests.read = partial(bundle.requests.read, before_look_up=catch_up)
