"""Reporting and ending the flow runs of the worker that `ctrflow up` keeps, through Prefect's API."""

import html
import logging
from contextlib import suppress
from datetime import UTC, datetime

from ctrflow.flows.api import ask, end_runs, find_all, unfinished_runs
from ctrflow.flows.catalogue import POOL, PREFIX

log = logging.getLogger(__name__)

_OF_THE_POOL = {"work_pools": {"name": {"any_": [POOL]}}}


class PoolRuns:
    """The flow runs in ctrflow's work pool. No method raises, since services must outlast a failing API."""

    def __init__(self, api: str) -> None:
        self._api = api
        self._last_end = datetime.now(UTC).isoformat()  # the end time of the run that was reported last

    def end_all(self, state: str, message: str) -> None:
        """Put every unfinished run into a final `state`. Call this only while there is no worker.

        A dead run would otherwise hold its queue's place until an automation ends it, after ten minutes.
        """
        with suppress(Exception):
            end_runs(self._api, unfinished_runs(self._api, _OF_THE_POOL), state, message)

    def report_ended(self) -> None:
        """Log a line for each run that has ended since the last call."""
        with suppress(Exception):
            query = {**_OF_THE_POOL, "flow_runs": {"end_time": {"after_": self._last_end}}}  # inclusive
            ended = [r for r in find_all(self._api, "flow_runs", query) if r["end_time"] != self._last_end]
            for run in sorted(ended, key=lambda run: run["end_time"]):
                flow = ask(self._api, f"/flows/{run['flow_id']}")["name"].removeprefix(PREFIX)
                outcome = (
                    self._outcome(run["id"]) or f"{run['state_name'].lower()}: {run['state']['message']}"
                )
                log.info("%s  %s of %s: %s", f"{datetime.now():%H:%M:%S}", flow, run["name"], outcome)
                self._last_end = run["end_time"]

    def _outcome(self, run: str) -> str:
        """The description of the run's last report, or an empty string if the run left none."""
        reports = {"flow_run_id": {"any_": [run]}, "type": {"any_": ["markdown"]}}
        query = {"artifacts": reports, "sort": "CREATED_DESC", "limit": 1}
        found = ask(self._api, "/artifacts/filter", query)
        return html.unescape(found[0]["description"] or "") if found else ""
