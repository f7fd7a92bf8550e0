"""Giving a flow a Prefect API: the user's, that of `ctrflow up`, or a server that lasts for this one run.

Run as a program, this module is that server. It logs to a file, ends when its parent does, starts while the
parent imports the flow, and asks for a secret that only the parent knows.

Prefect's own `SubprocessASGIServer` does none of these. It keeps running after `kill -9` of its parent,
blocks its caller while it starts, shares the terminal, and takes no middleware such as `Guard`. It also
picks its port from 8000 to 8999, where the model servers listen.
"""

import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from ctrflow.dashboards import Dashboards, api_of_up, is_same_api, read_secret
from ctrflow.environment import (
    disable_telemetry,
    home,
    keep_loopback_off_proxies,
    make_private_folder,
    skip_full_collections,
)
from ctrflow.errors import CtrflowError
from ctrflow.flows.api import ask, end_runs, unfinished_runs
from ctrflow.flows.busy import retrying_when_busy
from ctrflow.flows.guard import SECRET_VARIABLE, Guard, client_settings

START_SECONDS = 300
STOP_SECONDS = 20
# The user's variables that a server of ctrflow's must not inherit.
FOR_ANOTHER_SERVER = ("PREFECT_PROFILE", "PREFECT_API_KEY", "PREFECT_SERVER_API_AUTH_STRING")


@contextmanager
def prefect_api() -> Iterator[Callable[[], None]]:
    """Point Prefect's settings at an API for the length of the block, and start a server if none is known.

    Yields a function that waits until the API answers its health route. Call that before calling a flow.
    """
    configured, up_api = configured_api(), api_of_up()
    if (configured and not is_same_api(configured, up_api)) or _inside_a_flow():
        yield lambda: None
        return
    from prefect.settings import temporary_settings

    make_private_folder(folder := home() / "prefect")  # Prefect's database holds the secrets of blocks
    keep_loopback_off_proxies()
    with ExitStack() as stack:
        migrating = FileLock(folder / ".lock")  # two first runs would both create the tables
        stack.enter_context(migrating)
        secret = read_secret() if up_api else secrets.token_urlsafe(32)
        url = up_api or stack.enter_context(_server(folder, secret))
        if "prefect.events.worker" in sys.modules:  # a running queue would keep to its earlier server
            flush_prefect_queues()
        stack.enter_context(
            temporary_settings(
                {"api.url": url, **client_settings(secret)},
                set_defaults={"ui_url": Dashboards.find().prefect},  # links must outlast a temporary server
                restore_defaults=["api.key"],
            )
        )

        def wait_until_ready() -> None:
            try:
                ask(url, "/health", None, START_SECONDS)  # the socket already listens, so this waits
            except httpx.HTTPError as error:
                raise CtrflowError(f"Prefect's server did not start. See {folder / 'server.log'}.") from error
            migrating.release()
            if not up_api:
                stack.callback(wait_for_events, url)

        yield wait_until_ready


def configured_api() -> str | None:
    """The API that Prefect's settings name: its variables, its profile, `.env` or `prefect.toml`."""
    disable_telemetry()
    if os.environ.get("PREFECT_HOME") == str(home() / "prefect"):
        home().mkdir(parents=True, exist_ok=True)  # importing Prefect creates its home, but not the parent
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def known_api() -> str | None:
    """The address of the user's API, or else that of `ctrflow up`, or None.

    PREFECT_UI_URL does not count. It is for links, and may be behind a login.
    """
    return configured_api() or api_of_up()


def _inside_a_flow() -> bool:
    return (
        "prefect.context" in sys.modules and sys.modules["prefect.context"].FlowRunContext.get() is not None
    )


@contextmanager
def _server(folder: Path, secret: str) -> Iterator[str]:
    """Start this module as a server with its database in `folder`, and yield the address of its API."""
    inherited = {name: value for name, value in os.environ.items() if name not in FOR_ANOTHER_SERVER}
    settings = {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_API_BLOCKS_REGISTER_ON_START": "false",
        SECRET_VARIABLE: secret,
        **client_settings(secret),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "server.log").open("w") as log:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            env=inherited | settings,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # the server must survive Ctrl-C to record the run's end
        )
    try:
        yield f"http://127.0.0.1:{port}/api"
    finally:
        process.communicate()  # closes the server's stdin, which tells it to stop


def wait_for_events(url: str) -> None:
    """Wait until the server has stored all task states.

    They travel as events, through a queue on each side, and stopping the server would lose those in transit.
    """
    flush_prefect_queues()
    with suppress(httpx.HTTPError):  # the run's result stands without them
        _wait_for_tasks(url)


def _wait_for_tasks(url: str) -> None:
    """Wait until the stored states of the newest tasks have stopped changing, or for `STOP_SECONDS`."""
    query, recorded = {"sort": "EXPECTED_START_TIME_DESC", "limit": 20}, None
    for _ in range(2 * STOP_SECONDS):
        tasks = ask(url, "/task_runs/filter", query, STOP_SECONDS)
        # Only states are compared, since the run time of a task that a kill left running grows for ever.
        before, recorded = recorded, [task["state_id"] for task in tasks]
        if recorded == before:
            return
        time.sleep(0.5)


def flush_prefect_queues() -> None:
    """Send the events and logs that Prefect has queued in this process.

    Prefect documents no call that flushes its events. This is the one use of its queues' `drain_all`.
    """
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with ThreadPoolExecutor() as pool:  # under an event loop, as in a notebook, `drain_all` would not wait
        for worker in (EventsWorker, APILogWorker):
            pool.submit(worker.drain_all, timeout=STOP_SECONDS)


def _serve(listener: socket.socket) -> None:
    """Serve Prefect's API until stdin closes. If the parent died, first mark its runs as crashed."""
    import uvicorn
    from prefect.server.api.server import create_app

    prefect, url = create_app(ephemeral=True), f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    runs: set[str] = set()  # the parent's flow runs. Other servers may have runs in the same database

    async def app(scope: Any, receive: Any, send: Any) -> None:
        runs.update(re.findall("/flow_runs/([^/]+)/set_state", scope.get("path", "")))
        await prefect(scope, receive, send)

    guarded = Guard(retrying_when_busy(app), os.environ.pop(SECRET_VARIABLE))
    server = uvicorn.Server(uvicorn.Config(guarded, log_level="warning", lifespan="on"))

    def stop_with_parent() -> None:
        os.read(0, 1)  # returns when the parent closes the pipe, or dies
        with suppress(httpx.HTTPError):
            if runs and (dead := unfinished_runs(url, {"flow_runs": {"id": {"any_": list(runs)}}})):
                _wait_for_tasks(url)
                end_runs(url, dead, "CRASHED", "Its process was killed.")
        server.should_exit = True
        time.sleep(STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    skip_full_collections()
    _serve(socket.socket(fileno=int(sys.argv[1])))
