"""The table of HTTP routes as a Starlette application, and the endpoints for health and metadata."""

from collections.abc import Awaitable, Callable, Sequence

from prometheus_client.core import GaugeMetricFamily
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ctrflow import __version__
from ctrflow.errors import quote
from ctrflow.serving.http.access import AccessCheck
from ctrflow.serving.http.events import EventsEndpoint
from ctrflow.serving.http.pages import page_routes
from ctrflow.serving.http.responses import error_response, json_response
from ctrflow.serving.observability.live_metrics import live_families
from ctrflow.serving.observability.model_metrics import model_families
from ctrflow.serving.protocol import metadata
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.runtime.service import Service
from ctrflow.serving.status.exchange import PageExchange

# Every scraper takes this version of the format. prometheus_client's "latest" is only for those that ask.
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def build_routes(service: Service, access: AccessCheck, scoring: ASGIApp, status: PageExchange) -> Starlette:
    """Build the application that holds every route. `scoring` is the endpoint of the routes for scores."""
    endpoints = _Endpoints(service)
    probes = [
        Route("/ping", endpoints.health),
        Route("/health", endpoints.health),
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        *_model_routes("/ready", endpoints.model_ready),
    ]
    others = [
        Route("/invocations", scoring, methods=["POST"]),
        Route("/events", EventsEndpoint(service).post, methods=["POST"]),
        *_model_routes("/infer", scoring, "POST"),
        Route("/v2", endpoints.server_metadata),
        Route("/v2/", endpoints.server_metadata),  # as the protocol's OpenAPI file spells it
        *_model_routes("", endpoints.model_metadata),
        *_model_routes("/config", endpoints.model_config),
        Route("/v2/repository/index", endpoints.repository_index, methods=["POST"]),
        Route("/version", endpoints.version),
        Route("/metrics", endpoints.metrics),
    ]
    pages = page_routes(service, status)
    app = Starlette(
        routes=[*probes, *others, *pages],
        middleware=[Middleware(_Guard, service, access, probes, pages)],
        exception_handlers={404: _no_such_route, 405: _wrong_method},
    )
    app.router.redirect_slashes = False
    return app


def _model_routes(
    ending: str, endpoint: Callable[..., Awaitable[object]], method: str = "GET"
) -> list[Route]:
    """The protocol has each route of a model twice: without a version, and with one."""
    paths = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [Route(path + ending, endpoint, methods=[method]) for path in paths]


class _Guard:
    """Middleware that checks access before routing, and turns any error into a response.

    Starlette's own handler for unexpected errors raises them again, and uvicorn then closes the connection.
    """

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        access: AccessCheck,
        probes: Sequence[Route],
        pages: Sequence[Route],
    ) -> None:
        self._app, self._service, self._access = app, service, access
        self._probes, self._pages = probes, pages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_probe = any(route.matches(scope)[0] is not Match.NONE for route in self._probes)
            if not is_probe and any(route.matches(scope)[0] is Match.FULL for route in self._pages):
                self._access.check_page(dict(scope["headers"]))
            else:
                self._access.check(scope["method"], dict(scope["headers"]), is_probe)
            await self._app(scope, receive, send)
        except Exception as error:
            self._service.log_server_error(error)
            await error_response(error, scope["path"])(scope, receive, send)


class _Endpoints:
    """All are coroutines, since Starlette would run a plain function in a thread."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: Request) -> Response:
        self._check_ready()
        champion, challenger = self._service.loaded.champion, self._service.loaded.challenger
        versions = {"version": champion.version, "challenger": challenger.version if challenger else None}
        return json_response({"name": champion.name, **versions})

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        self._check_ready()
        return json_response({"ready": True})

    async def model_ready(self, request: Request) -> Response:
        self._check_ready()
        return json_response({"name": self._service.loaded.find(*_model(request)).name, "ready": True})

    async def server_metadata(self, request: Request) -> Response:
        return json_response(metadata.server_metadata())

    async def model_metadata(self, request: Request) -> Response:
        return json_response(metadata.model_metadata(self._service.loaded, *_model(request)))

    async def model_config(self, request: Request) -> Response:
        return json_response(metadata.model_config(self._service.loaded.find(*_model(request))))

    async def repository_index(self, request: Request) -> Response:
        return json_response(metadata.repository_index(self._service.loaded))

    async def version(self, request: Request) -> Response:
        return PlainTextResponse(__version__)

    async def metrics(self, request: Request) -> Response:
        models, labels = self._service.loaded.models, ["name", "version", "role", "device"]
        info = GaugeMetricFamily("ctrflow_model_info", "The versions that are being served", labels=labels)
        for model, role in zip(models, ("champion", "challenger"), strict=False):
            info.add_metric([model.name, model.version, role, model.bundle.backend.device], 1)
        families = [info, *model_families([model.metrics for model in models]), *live_families(models)]
        return Response(self._service.metrics.exposition(families), media_type=_METRICS_TYPE)

    def _check_ready(self) -> None:
        if self._service.is_stopping:
            raise Refusal(503, "The server is shutting down.")
        if not self._service.is_ready:
            raise self._service.no_model()


def _model(request: Request) -> tuple[str, str | None]:
    return request.path_params["name"], request.path_params.get("version")


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    return error_response(Refusal(404, f"There is no route {quote(path, 200)}. See /docs."), path)


async def _wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException) and error.headers
    methods = sorted(error.headers["Allow"].split(", "))  # older Starlette releases give any order
    response = error_response(
        Refusal(405, f"This route takes {methods[0]}. See /docs."), request.scope["path"]
    )
    response.headers["allow"] = ", ".join(methods)
    return response
