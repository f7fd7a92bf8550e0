"""Asking a service whether it is ready. Each function returns False, and does not raise, if none answers."""

import http.client
import urllib.request

import httpx

from ctrflow.flows.api import find_all
from ctrflow.flows.catalogue import POOL

_without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def route_answers(url: str) -> bool:
    """Whether a health route on this machine answers with a status of success."""
    try:
        _without_proxies.open(url, timeout=5).close()
    except (OSError, http.client.HTTPException):
        return False
    return True


def worker_is_online(api: str, name: str) -> bool:
    """Whether Prefect's API has a heartbeat from the worker.

    The worker's own health route, `--with-healthcheck`, says yes even before the worker has reached the API.
    """
    try:
        online = find_all(api, f"work_pools/{POOL}/workers", {"workers": {"status": {"any_": ["ONLINE"]}}})
    except httpx.HTTPError:
        return False
    return any(worker["name"] == name for worker in online)
