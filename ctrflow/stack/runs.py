"""Reporting and ending the flow runs of the worker that `ctrflow up` keeps, through Prefect's API."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ctrflow.flows.api import ask, end_runs, find_all, unfinished_runs
from ctrflow.flows.catalogue import POOL
from ctrflow.tasks.names import PREFIX

log = logging.getLogger(__name__)

_OF_THE_POOL = {"work_pools": {"name": {"any_": [POOL]}}}


class PoolRuns:
    """The flow runs in ctrflow's work pool. No method raises, since services must outlast a failing API."""

    def __init__(self, api: str) -> None:
        self._api = api
        self._last_end = datetime.now(UTC).isoformat()  # the end time of the run that was reported last

    def end_all(self, state: str, message: str) -> bool:
        """Put every unfinished run into a final `state`, and return whether there was one.

        Call this only while there is no worker. A dead run would otherwise hold its queue's place until an
        automation ends it, after ten minutes.
        """
        runs = []
        with suppress(Exception):
            runs = unfinished_runs(self._api, _OF_THE_POOL)
            end_runs(self._api, runs, state, message)
        return bool(runs)

    def report_ended(self) -> None:
        """Log a line for each run that has ended since the last call."""
        with suppress(Exception):
            query = {**_OF_THE_POOL, "flow_runs": {"end_time": {"after_": self._last_end}}}  # inclusive
            ended = [r for r in find_all(self._api, "flow_runs", query) if r["end_time"] != self._last_end]
            for run in sorted(ended, key=lambda run: run["end_time"]):
                flow = ask(self._api, f"/flows/{run['flow_id']}")["name"].removeprefix(PREFIX)
                log.info(
                    "%s  %s of %s: %s", f"{datetime.now():%H:%M:%S}", flow, self._model(run), _outcome(run)
                )
                self._last_end = run["end_time"]

    def _model(self, run: Mapping[str, Any]) -> str:
        """The name of the run's deployment, which is its model's. A person may have named the run itself."""
        query = {"deployments": {"id": {"any_": [run["deployment_id"]]}}}
        found = ask(self._api, "/deployments/filter", query) if run["deployment_id"] else []
        return str((found[0] if found else run)["name"])


def _outcome(run: Mapping[str, Any]) -> str:
    """How a run ended. The message of a completed run starts with its verdict."""
    name, message = run["state_name"].lower(), run["state"]["message"]
    return (message or name) if run["state_type"] == "COMPLETED" else f"{name}. {message or ''}".rstrip()
