"""The HTTP routes, as a plain ASGI application: a framework would cost as much as scoring a row does."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from prometheus_client.core import GaugeMetricFamily

from ctrflow import __version__
from ctrflow.errors import InputError, quote
from ctrflow.serving.http import openapi
from ctrflow.serving.http.bodies import decompress
from ctrflow.serving.http.inference import JSON_LENGTH, decode_inference, encode_inference
from ctrflow.serving.http.invocations import decode_invocation, encode_predictions
from ctrflow.serving.http.origins import check_origin
from ctrflow.serving.observability.model_metrics import model_families
from ctrflow.serving.protocol import metadata
from ctrflow.serving.protocol.limits import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    Refusal,
    check_id,
    message_of,
    status_of,
    too_large,
    too_slow,
)
from ctrflow.serving.protocol.requests import PendingRequest, ScoredRequest
from ctrflow.serving.runtime.service import Service

MAX_ARRIVING_BYTES = 256 << 20
_INLINE_BYTES = 1 << 12  # of a compressed body. A larger one is opened in a thread
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready|/config)?")
_PROBES = ("/ping", "/health", "/v2/health/ready")
_ERROR_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    408: [(b"connection", b"close")],
    503: [(b"retry-after", b"1")],
}
# Every scraper takes this version. The library's "latest" is only for those that ask for it.
_METRICS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_MLFLOW_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "ENDPOINT_NOT_FOUND",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}

Receive = Callable[[], Awaitable[dict[str, Any]]]


class Response(NamedTuple):
    body: bytes
    kind: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()
    status: int = 200


class Routes:
    def __init__(self, service: Service, is_loopback: bool) -> None:
        self._service, self._arriving, self._scoring = service, 0, 0
        # A page has no token, and --no-auth says that something else decides who may call.
        self._checks_origin = is_loopback and not (service.settings.token or service.settings.no_auth)
        # Connections go to whichever worker wakes first, and clients keep them. So a busy worker closes
        # those that it has too many of, and their clients' next ones land elsewhere.
        self.surplus = 0

    async def __call__(
        self, scope: dict[str, Any], receive: Receive, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        path, method, headers = scope["path"], scope["method"], dict(scope["headers"])
        started, model = time.perf_counter(), _MODEL.fullmatch(path)
        is_scoring = method == "POST" and (path == "/invocations" or bool(model and model[3] == "/infer"))
        self._scoring += is_scoring
        try:
            if is_scoring:
                response = await self._score(model, headers, receive)
            else:
                response = self._tell(method, path, model, headers)
        except Exception as error:
            self._service.report(error)
            response = _error(error, is_protocol=path.startswith("/v2"))
        finally:
            self._scoring -= is_scoring
        if is_scoring:
            self._service.metrics.count_request("http", response.status, time.perf_counter() - started)
        sent = [
            (b"content-type", response.kind),
            (b"content-length", b"%d" % len(response.body)),
            *response.headers,
        ]
        if self.surplus > 0 and self._scoring:
            self.surplus -= 1
            sent.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": response.status, "headers": sent})
        await send({"type": "http.response.body", "body": response.body})

    async def _score(
        self, model: re.Match[str] | None, headers: dict[bytes, bytes], receive: Receive
    ) -> Response:
        if self._checks_origin:
            check_origin(headers, self._service.settings.host, may_be_proxied=True)
        self._service.check_access(_text(headers, b"authorization"))
        body = await self._read(headers, receive)
        if model:
            decode = partial(decode_inference, body, _text(headers, b"inference-header-content-length"))
        else:
            decode = partial(decode_invocation, body, _text(headers, b"content-type"))
        request_id = check_id(_text(headers, b"x-request-id"), "X-Request-Id")
        call = PendingRequest(decode, len(body), request_id, _text(headers, b"x-routing-key"))
        if model:
            call.name, call.version = model[1], model[2]
        answer = await self._service.answer(call)
        if not model:
            return Response(encode_predictions(answer), headers=_naming(answer))
        text, binary = encode_inference(answer)
        if not answer.wants_binary:
            return Response(text, headers=_naming(answer))
        length = (JSON_LENGTH.encode(), b"%d" % len(text))
        return Response(text + binary, b"application/octet-stream", (*_naming(answer), length))

    async def _read(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise too_large()
        if len(body := await self._receive(receive)) > MAX_BODY_BYTES:
            raise too_large()
        if not (encoding := _text(headers, b"content-encoding")):
            return body
        return (
            decompress(body, encoding)
            if len(body) <= _INLINE_BYTES
            else await asyncio.to_thread(decompress, body, encoding)
        )

    async def _receive(self, receive: Receive) -> bytes:
        chunks, size, message = [], 0, {"more_body": True}
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while message.get("more_body") and size <= MAX_BODY_BYTES:
                    chunks.append(_chunk(message := await receive()))
                    size, self._arriving = size + len(chunks[-1]), self._arriving + len(chunks[-1])
                    if self._arriving > MAX_ARRIVING_BYTES:
                        raise Refusal(503, "Too many large bodies are arriving at once. Try again shortly.")
        except TimeoutError:
            raise too_slow() from None
        finally:
            self._arriving -= size
        return b"".join(chunks)

    def _tell(
        self, method: str, path: str, model: re.Match[str] | None, headers: dict[bytes, bytes]
    ) -> Response:
        service, loaded = self._service, self._service.loaded
        is_probe = path in _PROBES or bool(model and model[3] == "/ready")
        is_open = is_probe or path == "/v2/health/live"
        if self._checks_origin:
            check_origin(headers, service.settings.host, may_be_proxied=is_open or method == "POST")
        if not is_open:
            service.check_access(_text(headers, b"authorization"))
        route = "model" + (model[3] or "") if model else path
        name, version = (model[1], model[2]) if model else (loaded.champion.name, None)
        pages: dict[str, Callable[[], Any]] = {
            "/v2/health/live": lambda: {"live": True},
            "/v2/health/ready": lambda: {"ready": True},
            "model/ready": lambda: {"name": loaded.find(name, version).name, "ready": True},
            "/ping": self._health,
            "/health": self._health,
            "/version": lambda: Response(__version__.encode(), b"text/plain; charset=utf-8"),
            "/v2": metadata.of_server,
            "/v2/": metadata.of_server,  # as the protocol's OpenAPI file spells it
            "model": lambda: metadata.of_model(loaded, name, version),
            "model/config": lambda: metadata.config(loaded.find(name, version)),
            "/v2/repository/index": lambda: metadata.index(loaded),
            "/metrics": self._metrics,
            "/openapi.json": lambda: openapi.describe(loaded.champion, service.settings),
            "/docs": lambda: Response(
                openapi.page(loaded.champion, service.settings), b"text/html; charset=utf-8"
            ),
        }
        takes_post = route in ("/invocations", "model/infer", "/v2/repository/index")
        if route not in pages and not takes_post:
            raise Refusal(404, f"There is no route {quote(path, 200)}. See /docs.")
        if method not in (allowed := ("POST",) if takes_post else ("GET", "HEAD")):
            refusal = _error(
                Refusal(405, f"This route takes {allowed[0]}. See /docs."), path.startswith("/v2")
            )
            return refusal._replace(headers=((b"allow", ", ".join(allowed).encode()),))
        if is_probe and not service.is_ready:
            raise Refusal(503, "The server is shutting down.")
        return page if isinstance(page := pages[route](), Response) else Response(json.dumps(page).encode())

    def _health(self) -> dict[str, str | None]:
        champion, challenger = self._service.loaded
        return {
            "name": champion.name,
            "version": champion.version,
            "challenger": challenger.version if challenger else None,
        }

    def _metrics(self) -> Response:
        models, labels = self._service.loaded.models, ["name", "version", "role", "device"]
        info = GaugeMetricFamily("ctrflow_model_info", "The versions that are being served", labels=labels)
        for model, role in zip(models, ("champion", "challenger"), strict=False):
            info.add_metric([model.name, model.version, role, model.bundle._backend.device], 1)
        families = [info, *model_families([model.metrics for model in models])]
        return Response(self._service.metrics.exposition(families), _METRICS_TYPE)


def _text(headers: dict[bytes, bytes], name: bytes) -> str | None:
    return None if (value := headers.get(name)) is None else value.decode(errors="replace")


def _chunk(message: dict[str, Any]) -> bytes:
    if message["type"] == "http.disconnect":
        raise InputError("The client left before its body had arrived.")
    return bytes(message["body"])


def _naming(answer: ScoredRequest) -> tuple[tuple[bytes, bytes], ...]:
    return (b"x-model-version", answer.version.encode()), (b"x-request-id", answer.id.encode())


def _error(error: Exception, is_protocol: bool) -> Response:
    """In the protocol's shape, or in that of MLflow's own server."""
    status, message = status_of(error), message_of(error)
    code = _MLFLOW_CODES.get(status, "BAD_REQUEST")
    body = {"error": message} if is_protocol else {"error_code": code, "message": message}
    return Response(json.dumps(body).encode(), headers=tuple(_ERROR_HEADERS.get(status, ())), status=status)
