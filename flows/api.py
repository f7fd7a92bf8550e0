"""Plain calls to Prefect's REST API, for the code that keeps a server or a worker running.

In each function, `api` is the API's address, such as http://127.0.0.1:4200/api.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def ask(api: str, path: str, body: object = None, timeout: float = 5) -> Any:
    """POST `body`, or GET without one, and return the decoded answer. Prefect's settings give the login.

    Raises:
        httpx.HTTPError: The server did not answer, or answered with an error.
    """
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY  # this import reads the settings

    client = _client(api, PREFECT_API_AUTH_STRING.value(), PREFECT_API_KEY.value())
    return client.request("GET" if body is None else "POST", path, json=body, timeout=timeout).json()


@lru_cache(maxsize=1)
def _client(api: str, auth_string: str | None, api_key: str | None) -> Any:
    """The client is cached, since making one loads the system's certificates."""
    from prefect.client.orchestration import SyncPrefectClient

    return SyncPrefectClient(api, auth_string=auth_string, api_key=api_key)


def find_all(api: str, kind: str, query: Mapping[str, object]) -> list[Any]:
    """Return all records of a `kind`, such as "flow_runs", that match the filters in `query`.

    One answer has at most 200 records by default, and no sign that there are more.
    """
    found: list[Any] = []
    while page := ask(api, f"/{kind}/filter", {**query, "offset": len(found)}):
        found += page
    return found


def unfinished_runs(api: str, query: Mapping[str, Mapping[str, object]]) -> list[str]:
    """The ids of the flow runs that match `query` and are pending, running or being cancelled."""
    runs = {**query.get("flow_runs", {}), **_UNFINISHED}
    return [run["id"] for run in find_all(api, "flow_runs", {**query, "flow_runs": runs})]


def end_runs(api: str, runs: Iterable[str], state: str, message: str) -> None:
    """Force flow runs whose process is gone into a final `state`, such as "CRASHED".

    Their tasks get that state too, since Prefect would show them as running for good.
    """
    for run in runs:
        end_tasks(api, run, state, message)
        _force(api, f"/flow_runs/{run}", state, message)


def end_tasks(api: str, run: str, state: str, message: str) -> None:
    """Force the unfinished tasks of the flow run with the id `run` into a final `state`."""
    for task in find_all(api, "task_runs", {"task_runs": {**_UNFINISHED, "flow_run_id": {"any_": [run]}}}):
        _force(api, f"/task_runs/{task['id']}", state, message)


def _force(api: str, path: str, state: str, message: str) -> None:
    ask(api, f"{path}/set_state", {"state": {"type": state, "message": message}, "force": True})
