"""A real `ctrflow up` in the test's own home, which has ended by the end of the test."""

import random
import re
import socket
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from ctrflow.dashboards import read_secret
from tests import processes
from tests.processes import CTRFLOW, free_port, restore_sigint, running, wait_for


def free_ports():
    """Ports for Prefect, MLflow and the model server.

    The server takes its two only later, so they lie below those that the system gives to clients meanwhile.
    """
    while True:
        port = random.SystemRandom().randrange(20_000, 30_000)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return [free_port(), free_port(), port]


def flags(ports):
    names = ("--prefect-port", "--mlflow-port", "--port")
    return [word for pair in zip(names, ports, strict=True) for word in pair]


def answers(url):
    with suppress(OSError):
        return processes.call(url)[0] == 200


def call(url, body=None, headers={}):  # noqa: B006
    """Make a request as the user who started `ctrflow up`."""
    return processes.call(url, body, {"Authorization": f"Bearer {read_secret()}", **headers})


@dataclass
class Up:
    process: Popen
    output_file: Path
    prefect: str
    mlflow: str
    server: str

    @property
    def api(self):
        return f"{self.prefect}/api"

    @property
    def output(self):
        return self.output_file.read_text()

    def link(self, title):
        """The address that was printed for a dashboard."""
        return re.search(rf"(?m)^  {title} +(\S+)$", self.output)[1]

    def deployment(self, flow):
        """The API's address of one flow's deployment."""
        found = call(f"{self.api}/deployments/name/ctrflow-{flow}/ads")[1]
        return f"{self.api}/deployments/{found['id']}"

    def runs(self, flow, *states):
        chosen = {
            "flows": {"name": {"any_": [f"ctrflow-{flow}"]}},
            "flow_runs": {"state": {"type": {"any_": states}}},
        }
        return call(f"{self.api}/flow_runs/filter", chosen)[1]


@contextmanager
def running_up(project, *more_flags):
    """Yield once `ctrflow up` has said that it is ready."""
    ports, file = free_ports(), project.folder.with_name("up.log")
    command = [*CTRFLOW, "up", project.config, *flags(ports), *more_flags]
    with (
        file.open("w") as out,
        running(command, stdout=out, stderr=out, preexec_fn=restore_sigint) as process,
    ):
        up = Up(process, file, *(f"http://127.0.0.1:{port}" for port in ports))
        try:
            wait_for(lambda: "Ready." in up.output or process.poll() is not None, 300)
            assert all(address in up.output for address in (up.prefect, up.mlflow, up.server)), up.output
            yield up
        finally:
            print(up.output)
    assert "Traceback" not in up.output
