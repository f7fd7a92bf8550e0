"""A user's folder of daily logs, and commands on it in processes that start at once."""

import json
import sqlite3
import threading

import pyarrow.csv

from ctrflow.registry.versions import open_model
from tests import forks
from tests.processes import call_prefect
from tests.registry.versions import create_registry
from tests.synthetic import click_log, settings

DAY = 4000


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
        self._commands += 1
        words = [command, self.config, "--json", *arguments]
        return forks.start(words, self.folder / str(self._commands), killed_at)

    def run(self, command, *arguments):
        return self.start(command, *arguments).result()


def versions():
    with open_model("ads") as model:
        return [version.version for version in model.versions()], model.alias()


def newest_artifact(server, key):
    return call_prefect(
        f"{server}/artifacts/filter", {"artifacts": {"key": {"any_": [key]}}, "sort": "CREATED_DESC"}
    )[0]


def keep_busy(database, seconds):
    """Holds SQLite's write lock from now on, as a Prefect server's own services do now and then."""
    writer = sqlite3.connect(database, timeout=60, check_same_thread=False)
    writer.execute("BEGIN IMMEDIATE")
    threading.Timer(seconds, writer.close).start()


def events(server, name):
    query = {"filter": {"event": {"name": [name]}, "order": "ASC"}}
    return call_prefect(f"{server}/events/filter", query)["events"]
