"""Finding and ending runs through Prefect's API, for the code that keeps a server or a worker running."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def ask(api: str, path: str, body: object = None, timeout: float = 5) -> Any:
    """POSTs `body`, or GETs without one, with the credentials in Prefect's settings.

    Raises:
        httpx.HTTPError: The server did not answer, or answered with an error.
    """
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY  # Prefect reads its settings now

    client = _client(api, PREFECT_API_AUTH_STRING.value(), PREFECT_API_KEY.value())
    return client.request("GET" if body is None else "POST", path, json=body, timeout=timeout).json()


@lru_cache(maxsize=1)
def _client(api: str, auth_string: str | None, api_key: str | None) -> Any:
    """It is kept, since making one loads the certificates."""
    from prefect.client.orchestration import SyncPrefectClient

    return SyncPrefectClient(api, auth_string=auth_string, api_key=api_key)


def find_all(api: str, kind: str, query: Mapping[str, object]) -> list[Any]:
    """An answer has at most 200 entries by default, and no sign that there are more."""
    found: list[Any] = []
    while page := ask(api, f"/{kind}/filter", {**query, "offset": len(found)}):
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
            ask(api, f"/task_runs/{task['id']}/set_state", end)
        ask(api, f"/flow_runs/{run}/set_state", end)
