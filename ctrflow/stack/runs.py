"""The worker's runs, as Prefect's API has them."""

import html
import logging
from contextlib import suppress
from datetime import UTC, datetime

from ctrflow.flows.api import ask, end_runs, find_all, unfinished_runs
from ctrflow.flows.catalogue import POOL, PREFIX

log = logging.getLogger(__name__)

_OF_THE_POOL = {"work_pools": {"name": {"any_": [POOL]}}}


class Runs:
    """Whatever the API answers or fails to, the parts must keep running, so nothing here raises."""

    def __init__(self, api: str) -> None:
        self._api, self._told = api, datetime.now(UTC).isoformat()

    def end_all(self, state: str, message: str) -> None:
        """For when there is no worker. A dead run would hold its queue's place for ten minutes."""
        with suppress(Exception):
            end_runs(self._api, unfinished_runs(self._api, _OF_THE_POOL), state, message)

    def tell_of_ended(self) -> None:
        with suppress(Exception):
            query = {**_OF_THE_POOL, "flow_runs": {"end_time": {"after_": self._told}}}  # or at that time
            ended = [run for run in find_all(self._api, "flow_runs", query) if run["end_time"] != self._told]
            for run in sorted(ended, key=lambda run: run["end_time"]):
                flow = ask(self._api, f"/flows/{run['flow_id']}")["name"].removeprefix(PREFIX)
                outcome = self._report(run["id"]) or f"{run['state_name'].lower()}: {run['state']['message']}"
                log.info("%s  %s of %s: %s", f"{datetime.now():%H:%M:%S}", flow, run["name"], outcome)
                self._told = run["end_time"]

    def _report(self, run: str) -> str:
        """The description of its last artifact, if it left one."""
        its = {"flow_run_id": {"any_": [run]}, "type": {"any_": ["markdown"]}}
        found = ask(self._api, "/artifacts/filter", {"artifacts": its, "sort": "CREATED_DESC", "limit": 1})
        return html.unescape(found[0]["description"] or "") if found else ""
