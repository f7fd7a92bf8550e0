"""Real processes that start at once: each is forked from one that has spent the ten seconds of imports."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

_ENVIRONMENT_BEFORE_TESTS = dict(os.environ)


@cache
def _fork_server():
    """Start the server without the variables of the test that happens to need it first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    root = Path(__file__).parents[1]  # the server finds `tests` in its first folder
    with chdir(root), mock.patch.dict(os.environ, _ENVIRONMENT_BEFORE_TESTS, clear=True):
        forkserver.ensure_running()
    return context


def fork(function, *arguments):
    """Call `function` in a new process with this one's environment variables, and return that process."""
    process = _fork_server().Process(target=_call, args=(dict(os.environ), function, arguments))
    process.start()
    return process


def _call(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


@dataclass
class Command:
    process: multiprocessing.Process
    out: Path
    err: Path

    @property
    def log(self):
        return self.err.read_text()

    def wait(self, seconds=600):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.log)
        return self.process.exitcode

    def result(self):
        assert self.wait() == 0, self.log
        assert "Traceback" not in self.log
        return json.loads(self.out.read_text())


def start(arguments, logs, killed_at=None):
    """Its output goes to `logs`.out and .err.

    `killed_at` is part of a path: the process gets SIGKILL as it renames or links a file to it. Or it is
    the start of a line of progress.
    """
    out, err = logs.with_suffix(".out"), logs.with_suffix(".err")
    err.touch()
    words = list(map(str, arguments))
    return Command(fork(_main, words, out, err, killed_at), out, err)


def ctrflow(*arguments):
    """As `processes.ctrflow`, for a command that imports Prefect or MLflow. It needs both installed."""
    with tempfile.TemporaryDirectory() as folder:
        command = start(arguments, Path(folder, "command"))
        return subprocess.CompletedProcess(arguments, command.wait(), command.out.read_text(), command.log)


@contextmanager
def prefect_server(home, port):
    """Runs Prefect's API on `port` during the block, with its database in the folder `home`."""
    process = fork(_serve_prefect, home, port)
    try:
        yield
    finally:
        process.terminate()
        process.join()


def _serve_prefect(home, port):
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import temporary_settings

    settings = {
        "home": home,
        "server.database.connection_url": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
        "server.register_blocks_on_start": False,
    }
    with temporary_settings(settings):
        uvicorn.run(create_app(ephemeral=True), port=port, log_level="warning")


def _main(words, out, err, killed_at):
    import logging

    from prefect.server.api.server import SubprocessASGIServer
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from ctrflow.cli.main import main
    from ctrflow.flows.embedded import flush_prefect_queues

    def die_if(is_time):
        if is_time:
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    for path, descriptor in ((out, 1), (err, 2)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if killed_at:
        moves = ("os.rename", "os.link")
        sys.addaudithook(lambda event, paths: event in moves and die_if(killed_at in str(paths[1])))
        make = logging.getLogRecordFactory()

        def record(*arguments, **options):
            die_if(str((made := make(*arguments, **options)).getMessage()).startswith(killed_at))
            return made

        logging.setLogRecordFactory(record)
    with temporary_settings({PREFECT_API_URL: os.environ.get("PREFECT_API_URL")}):
        status = main(words)
        flush_prefect_queues()
    # Prefect starts a server that asks for no secret when a thread calls it without ctrflow's settings.
    assert not SubprocessASGIServer._instances
    sys.exit(status)
