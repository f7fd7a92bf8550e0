"""The worker's runs, as Prefect's API has them. Prefect's own client would double this process's memory."""

import html
import json
import logging
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ctrflow.flows.catalogue import POOL, PREFIX

log = logging.getLogger(__name__)


class Runs:
    """Whatever the API answers or fails to, the parts must keep running, so nothing here raises."""

    def __init__(self, api: str) -> None:
        self._api, self._told = api, datetime.now(UTC).isoformat()

    def end_all(self, state: str, message: str) -> None:
        """For when there is no worker. A dead run would hold its queue's place for ten minutes."""
        with suppress(Exception):
            for run in self._find({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}):
                self._call(
                    f"flow_runs/{run['id']}/set_state",
                    {"state": {"type": state, "message": message}, "force": True},
                )

    def tell_of_ended(self) -> None:
        with suppress(Exception):
            ended = self._find({"end_time": {"after_": self._told}})
            for run in sorted(
                (run for run in ended if run["end_time"] != self._told), key=lambda run: run["end_time"]
            ):
                flow = self._call(f"flows/{run['flow_id']}", None)["name"].removeprefix(PREFIX)
                query = {
                    "artifacts": {"flow_run_id": {"any_": [run["id"]]}, "type": {"any_": ["markdown"]}},
                    "sort": "CREATED_DESC",
                    "limit": 1,
                }
                said = [
                    html.unescape(report["description"] or "")
                    for report in self._call("artifacts/filter", query)
                ]
                outcome = said[0] if said else f"{run['state_name'].lower()}: {run['state']['message']}"
                log.info("%s  %s of %s: %s", f"{datetime.now():%H:%M:%S}", flow, run["name"], outcome)
                self._told = run["end_time"]

    def _find(self, runs: dict[str, Any]) -> Any:
        return self._call("flow_runs/filter", {"flow_runs": runs, "work_pools": {"name": {"any_": [POOL]}}})

    def _call(self, path: str, body: object) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._api}/{path}", data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=5) as response:
            return json.load(response)
