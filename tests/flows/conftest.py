import os
import subprocess
import sys

import pytest

from ctrflow.flows.embedded import wait_for_events
from tests.processes import free_port, is_listening, running, wait_for


@pytest.fixture(scope="package")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="package")
def server(server_home):
    port = free_port()
    # An ephemeral server has no dashboard and no scheduler, which tests/stack has.
    code = "import uvicorn, prefect.server.api.server as s; "
    code += f"uvicorn.run(s.create_app(ephemeral=True), port={port})"
    environment = os.environ | {
        "PREFECT_HOME": str(server_home),
        "PREFECT_SERVER_API_BLOCKS_REGISTER_ON_START": "false",
    }
    with running([sys.executable, "-c", code], env=environment, stdout=subprocess.DEVNULL):
        wait_for(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}/api"
        wait_for_events(f"http://127.0.0.1:{port}/api")


@pytest.fixture
def shared(server, tmp_path, monkeypatch):
    """Runs report to one Prefect server, which spares each the start of its own."""
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.setenv("PREFECT_API_URL", server)
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: server}):  # Prefect reads the environment only once
        yield server
