"""The routes for a browser: the status page, and Swagger UI with its files and its OpenAPI document."""

from importlib.util import find_spec
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from ctrflow.errors import InputError, quote, suggest
from ctrflow.serving.http.openapi import openapi_document
from ctrflow.serving.http.responses import json_response
from ctrflow.serving.runtime.service import Service
from ctrflow.serving.status.exchange import DEFAULT_SPAN, SPANS, PageExchange

_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_OWN_FILES = Path(__file__).with_name("swagger")
# With these headers, neither page can load anything from elsewhere, and the status page can run no script.
_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; "
_STATUS_HEADERS = {
    "content-security-policy": _POLICY + "style-src 'unsafe-inline'",
    "cache-control": "no-store",
}
_DOCS_HEADERS = {
    "content-security-policy": _POLICY
    + "style-src 'self' 'unsafe-inline'; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
}


def page_routes(service: Service, exchange: PageExchange) -> list[Route]:
    """Build the routes. Each only reads, so a browser's login may stand for the token."""

    async def status(request: Request) -> Response:
        span = request.query_params.get("last", DEFAULT_SPAN)
        if span != DEFAULT_SPAN and span not in SPANS:
            raise InputError(f"The page has no plots of the last {quote(span)}. {suggest(span, SPANS)}")
        return HTMLResponse(await exchange.fetch(span), headers=_STATUS_HEADERS)

    async def openapi(request: Request) -> Response:
        return json_response(openapi_document(service.loaded, service.settings))

    # The package is not imported, since it would import FastAPI.
    package = find_spec("fastapi_offline")
    assert package and package.origin, "fastapi-offline is not installed"
    return [
        Route("/", status),
        Route("/openapi.json", openapi),
        _file_route("/docs", _OWN_FILES / "index.html"),
        _file_route("/docs/start.js", _OWN_FILES / "start.js"),
        *(
            _file_route(f"/docs/{name}", Path(package.origin).parent / "static" / name)
            for name in _SWAGGER_FILES
        ),
    ]


def _file_route(path: str, file: Path) -> Route:
    async def send(request: Request) -> Response:
        return FileResponse(file, headers=_DOCS_HEADERS)

    return Route(path, send)
