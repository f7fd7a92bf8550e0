"""Prefect's API over plain HTTP, for the keepers of a server. Its client would double their memory."""

import base64
import json
import os
import urllib.request
from collections.abc import Iterable, Mapping
from typing import Any

_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def ask(url: str, body: object = None, timeout: float = 5) -> Any:
    headers = {"Content-Type": "application/json"}
    if login := os.environ.get("PREFECT_API_AUTH_STRING"):
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return json.load(response)


def find_all(api: str, kind: str, query: Mapping[str, object]) -> list[Any]:
    """An answer has at most 200 entries by default, and no sign that there are more."""
    found: list[Any] = []
    while page := ask(f"{api}/{kind}/filter", {**query, "offset": len(found)}):
        found += page
    return found


def unfinished_runs(api: str, query: Mapping[str, Mapping[str, object]]) -> list[str]:
    runs = {**query.get("flow_runs", {}), **_UNFINISHED}
    return [run["id"] for run in find_all(api, "flow_runs", {**query, "flow_runs": runs})]


def end_runs(api: str, runs: Iterable[str], state: str, message: str) -> None:
    """For runs whose process is gone. Prefect would leave the tasks of a crashed one running for good."""
    end = {"state": {"type": state, "message": message}, "force": True}
    for run in runs:
        for task in find_all(
            api, "task_runs", {"task_runs": {**_UNFINISHED, "flow_run_id": {"any_": [run]}}}
        ):
            ask(f"{api}/task_runs/{task['id']}/set_state", end)
        ask(f"{api}/flow_runs/{run}/set_state", end)
