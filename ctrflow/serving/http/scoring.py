"""The endpoint behind POST /invocations and POST /v2/models/NAME[/versions/V]/infer."""

import asyncio
import time
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ctrflow.errors import InputError
from ctrflow.serving.http.access import AccessCheck, header_text
from ctrflow.serving.http.bodies import decompress
from ctrflow.serving.http.inference import JSON_LENGTH, decode_inference, encode_inference
from ctrflow.serving.http.invocations import decode_invocation, encode_predictions
from ctrflow.serving.http.responses import error_response
from ctrflow.serving.protocol.limits import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    Refusal,
    check_id,
    too_large,
    too_slow,
)
from ctrflow.serving.protocol.requests import PendingRequest
from ctrflow.serving.runtime.service import Service

MAX_ARRIVING_BYTES = 256 << 20  # of all the bodies that a worker is receiving at one time
_INLINE_BYTES = 1 << 12  # a compressed body that is larger is decompressed in a thread


class ScoringEndpoint:
    """An ASGI application that reads a request's body, has the request scored, and responds."""

    def __init__(self, service: Service, access: AccessCheck) -> None:
        self._service, self._access, self._bodies = service, access, BodyReader()
        self._in_flight = 0
        # The connections that this worker has beyond its even share. A connection goes to whichever worker
        # wakes first, and its client keeps it. So a busy worker closes its surplus, and the clients' next
        # connections land elsewhere.
        self.surplus_connections = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        self._in_flight += 1
        try:
            response = await self._score(scope, receive)
            self._service.count_request("http", started)
        except Exception as error:
            self._service.count_request("http", started, error)
            self._service.log_server_error(error)
            response = error_response(error, scope["path"])
        finally:
            self._in_flight -= 1
        if self.surplus_connections > 0 and self._in_flight:
            self.surplus_connections -= 1
            response.headers["connection"] = "close"
        await response(scope, receive, send)

    async def _score(self, scope: Scope, receive: Receive) -> Response:
        headers = dict(scope["headers"])
        name, version = scope["path_params"].get("name"), scope["path_params"].get("version")
        self._access.check("POST", headers)
        body = await self._bodies.read(headers, receive)
        if name:
            decode = partial(decode_inference, body, header_text(headers, b"inference-header-content-length"))
        else:
            decode = partial(decode_invocation, body, header_text(headers, b"content-type"))
        request_id = check_id(header_text(headers, b"x-request-id"), "X-Request-Id")
        routing_key = header_text(headers, b"x-routing-key")
        scored = await self._service.score(
            PendingRequest(decode, len(body), request_id, routing_key, name, version)
        )
        sent = {"x-model-version": scored.model_version, "x-request-id": scored.id}
        if not name:
            return Response(encode_predictions(scored), 200, sent, "application/json")
        text, binary = encode_inference(scored)
        if binary is None:
            return Response(text, 200, sent, "application/json")
        return Response(text + binary, 200, sent | {JSON_LENGTH: str(len(text))}, "application/octet-stream")


class BodyReader:
    """Receives the bodies of a worker's requests, within the limits on their size, time and total."""

    def __init__(self) -> None:
        self._arriving_bytes = 0

    async def read(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        """Return one request's whole body, decompressed."""
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise too_large()
        if len(body := await self._receive(receive)) > MAX_BODY_BYTES:
            raise too_large()
        if not (encoding := header_text(headers, b"content-encoding")):
            return body
        if len(body) <= _INLINE_BYTES:
            return decompress(body, encoding)
        return await asyncio.to_thread(decompress, body, encoding)

    async def _receive(self, receive: Receive) -> bytes:
        chunks, size, has_more = [], 0, True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while has_more and size <= MAX_BODY_BYTES:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise InputError("The client left before its body had arrived.")
                    chunks.append(chunk := message["body"])
                    has_more = message.get("more_body", False)
                    size += len(chunk)
                    self._arriving_bytes += len(chunk)
                    if self._arriving_bytes > MAX_ARRIVING_BYTES:
                        raise Refusal(503, "Too many large bodies are arriving at once. Try again shortly.")
        except TimeoutError:
            raise too_slow() from None
        finally:
            self._arriving_bytes -= size
        return b"".join(chunks)
