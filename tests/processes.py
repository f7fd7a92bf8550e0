"""Real processes on loopback, for tests."""

import glob
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import forks

CTRFLOW = [sys.executable, "-m", "ctrflow"]
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ctrflow(*arguments, **options):
    return subprocess.run(
        [*CTRFLOW, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def restore_sigint():
    """A `preexec_fn`. If the tests run as a shell's background job, their processes would ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Server:
    """`ctrflow serve`, once it has said where it listens."""

    def __init__(self, process, wait, log):
        self.process, self._wait, self._log, self._last_words = process, wait, log, ""
        listening, status = (
            r"(?m)(http://\S+)/invocations.* gRPC at (\S+)\.$",
            psutil.Process(process.pid).status,
        )

        def has_started():
            found = re.search(listening, self.log)
            assert found or (psutil.pid_exists(process.pid) and status() != psutil.STATUS_ZOMBIE), self.log
            return found

        self.url, self.grpc = wait_for(has_started).groups()

    @property
    def log(self):
        return self._last_words or self._log.read_text()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def stop(self):
        self.process.terminate()
        status, self._last_words = self._wait(60), self.log
        return status

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(call(f"{self.url}/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(model, *flags, workers=1, prefix=(), **options):
    """The server of "ads" is forked where it can be, since importing MLflow is most of its start."""
    words = ["serve", model, "--port", 0, "--workers", workers, *flags]
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "server.err")
        if model == "ads" and not (prefix or options):
            command = forks.start(words, log)
            process, wait = command.process, command.wait
            stack.callback(process.terminate)
        else:
            options["stderr"] = stack.enter_context(log.open("a"))
            process = stack.enter_context(running([*prefix, *CTRFLOW, *words], **options))
            wait = process.wait
        server = Server(process, wait, log)
        try:
            yield server
        finally:
            server.stop()
            print(server.log)
        assert "Traceback" not in server.log


def call(url, body=None, headers={}):  # noqa: B006
    """Status, the body (decoded, if it is JSON) and headers."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = _opener.open(
            urllib.request.Request(url, data, {"Content-Type": "application/json", **headers}), timeout=60
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read(), response.headers


def call_prefect(url, body=None, headers={}):  # noqa: B006
    """The body of a successful answer. While its database is busy, Prefect rolls back and answers 503."""

    def answered():
        answer = call(url, body, headers)
        return answer if answer[0] != 503 else None

    status, answer, _ = wait_for(answered, 60)
    assert status < 300, (url, status, answer)
    return answer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, seconds=180, pause=0.05):
    """Asking Prefect or MLflow takes time from the work that is awaited, so give those a longer `pause`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def missing(reason):
    """CI installs every program, so there a test may not skip for want of one."""
    (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(reason)


def program(name):
    places = [os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")]  # noqa: PTH207
    return shutil.which(name, path=os.pathsep.join(places)) or missing(f"{name} is not installed")
