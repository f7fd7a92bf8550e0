"""A worker's ASGI application. Starlette routes every request but those for scores, which skip the router.

Measured in process on one CPU core, a one-row request to a small model takes 264 µs this way. It takes
286 µs through the Starlette application, and 346 µs as the only route of a FastAPI application.
"""

import re

from starlette.types import Receive, Scope, Send

from ctrflow.serving.http.access import AccessCheck
from ctrflow.serving.http.routes import build_routes
from ctrflow.serving.http.scoring import ScoringEndpoint
from ctrflow.serving.runtime.commands import WorkerConfig
from ctrflow.serving.runtime.service import Service
from ctrflow.serving.status.exchange import PageExchange

_SCORING_PATH = re.compile(r"/invocations|/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?/infer")


class HttpApp:
    """All HTTP routes of a worker."""

    def __init__(self, service: Service, config: WorkerConfig) -> None:
        access = AccessCheck(service, config.is_loopback)
        self.scoring = ScoringEndpoint(service, access)
        self._routes = build_routes(service, access, self.scoring, PageExchange(config.counters))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and (match := _SCORING_PATH.fullmatch(scope["path"])):
            scope["path_params"] = match.groupdict()
            await self.scoring(scope, receive, send)
        else:
            await self._routes(scope, receive, send)
