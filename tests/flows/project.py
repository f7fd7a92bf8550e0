"""A user's folder of daily logs, and commands on it in processes that start at once."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv

from ctrflow.registry.versions import open_model
from tests.processes import call
from tests.registry.versions import create_registry
from tests.synthetic import click_log, settings

DAY = 4000
# Each command is a real process, forked from one that has spent the ten seconds of imports.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.flows.preloaded"])


@dataclass
class Command:
    process: multiprocessing.Process
    out: Path
    err: Path

    @property
    def log(self):
        return self.err.read_text()

    def wait(self):
        self.process.join(600)
        return self.process.exitcode

    def result(self):
        assert self.wait() == 0, self.log
        assert "Traceback" not in self.log
        return json.loads(self.out.read_text())


class Project:
    def __init__(self, folder, **changes):
        self.folder, self.config, self._commands = folder, folder / "ads.yaml", 0
        (folder / "logs").mkdir(parents=True)
        self.configure(**changes)
        create_registry()

    def configure(self, **changes):
        usual = {
            "data": {"path": "logs", "time": "time"},
            "features": {"engine": "polars"},
            "evaluation": {"importance": False},
            "promotion": {"margin": "8%"},  # a day has few rows to judge on
            "retrain": {"settle": "0.01s"},
        }
        merged = {key: usual[key] | value if key in usual else value for key, value in changes.items()}
        self.config.write_text(json.dumps(settings(**usual | merged)))

    def add_day(self, day, log=None):
        log = click_log(DAY, seed=day, start=day * DAY) if log is None else log
        pyarrow.csv.write_csv(log, path := self.folder / "logs" / f"day-{day}.csv")
        return path

    def start(self, command, *arguments, killed_at=None):
        """`killed_at` is part of a path: the process gets SIGKILL as it renames or copies a file to it.
        Or it is the start of a line of progress.
        """
        self._commands += 1
        out, err = (self.folder / f"{self._commands}.{kind}" for kind in ("out", "err"))
        err.touch()
        words = [command, str(self.config), "--json", *map(str, arguments)]
        process = _forks.Process(target=_main, args=(words, dict(os.environ), out, err, killed_at))
        process.start()
        return Command(process, out, err)

    def run(self, command, *arguments):
        return self.start(command, *arguments).result()


def versions():
    with open_model("ads") as model:
        return [version.version for version in model.versions()], model.alias()


def newest_artifact(server, key):
    return call(
        f"{server}/artifacts/filter", {"artifacts": {"key": {"any_": [key]}}, "sort": "CREATED_DESC"}
    )[1][0]


def events(server, name):
    query = {"filter": {"event": {"name": [name]}, "order": "ASC"}}
    return call(f"{server}/events/filter", query)[1]["events"]


def _main(words, environment, out, err, killed_at):
    import logging

    from prefect.settings import PREFECT_API_URL, temporary_settings

    from ctrflow.cli.main import main
    from ctrflow.flows.embedded import _drain_queues

    def die_if(is_time):
        if is_time:
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    os.environ.clear()
    os.environ.update(environment)
    for path, descriptor in ((out, 1), (err, 2)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if killed_at:
        moves = ("os.rename", "shutil.copyfile")
        sys.addaudithook(lambda event, paths: event in moves and die_if(killed_at in str(paths[1])))
        make = logging.getLogRecordFactory()

        def record(*arguments, **options):
            die_if(str((made := make(*arguments, **options)).getMessage()).startswith(killed_at))
            return made

        logging.setLogRecordFactory(record)
    with temporary_settings({PREFECT_API_URL: environment["PREFECT_API_URL"]}):
        status = main(words)
        _drain_queues()
    sys.exit(status)
