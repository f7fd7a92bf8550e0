"""A real Prefect server for each test that asks for one, so that no test sees the records of another."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from ctrflow.flows.embedded import flush_prefect_queues
from tests import forks
from tests.processes import free_port, is_listening, wait_for


@pytest.fixture
def server_home(tmp_path_factory):
    """The folder of the server's database."""
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture
def server(server_home, tmp_path_factory):
    """The address of a new server's API. It has no dashboard and no scheduler: tests/stack has those."""
    port, database = free_port(), server_home / "prefect.db"
    empty = tmp_path_factory.getbasetemp() / "empty-prefect.db"  # Prefect takes seconds to create its tables
    if empty.exists():
        shutil.copy(empty, database)
    with forks.prefect_server(server_home, port):
        wait_for(lambda: is_listening(port))
        if not empty.exists():
            with closing(sqlite3.connect(database)) as migrated, closing(sqlite3.connect(empty)) as copy:
                migrated.backup(copy)
        yield f"http://127.0.0.1:{port}/api"
        flush_prefect_queues()


@pytest.fixture
def prefect_url(server, tmp_path, monkeypatch):
    """The address of `server`, which this process and the test's commands are set to report to."""
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.setenv("PREFECT_API_URL", server)
    with temporary_settings({PREFECT_API_URL: server}):  # Prefect reads the environment only once
        yield server
