"""Real processes on loopback, for tests."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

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


@contextmanager
def serving(model, command=CTRFLOW):
    with running([*command, "serve", model, "--port", 0], stderr=subprocess.PIPE) as process:
        line = process.stderr.readline()
        address = re.search(r"http://127\.0\.0\.1:\d+", line)
        assert address, line
        yield address[0]


def call(url, body=None):
    """Status, decoded JSON and headers."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = _opener.open(
            urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=60
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response), response.headers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
