"""The methods of the gRPC service that `inference.proto` defines."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from ctrflow.errors import InputError
from ctrflow.serving.grpc.inference import infer_response, pending_request, stream_error
from ctrflow.serving.grpc.messages import MESSAGES, SERVICE, parse
from ctrflow.serving.protocol import metadata
from ctrflow.serving.protocol.limits import BODY_SECONDS, message_of, status_of, too_slow
from ctrflow.serving.runtime.service import Service

STREAM_WINDOW = 64  # requests of one stream that may wait for their responses
_PROBES = ("ServerLive", "ServerReady", "ModelReady")  # methods that need no token
_CODE_OF_STATUS = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    503: grpc.StatusCode.UNAVAILABLE,
}

# From a method's parsed request to the fields of its response.
_Lookup = Callable[[Any], dict[str, Any]]


class GrpcMethods:
    """The handlers of all methods.

    Each handler takes and returns bytes. If gRPC parsed the messages, it would report one that cannot be
    parsed as the server's fault, and would parse the requests that a full queue then refuses.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the table of methods, in the form that `grpc.aio.server` takes."""
        service = self._service
        lookups: dict[str, _Lookup] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.is_ready},
            "ModelReady": lambda request: {
                "ready": service.is_ready and service.loaded.has(*_model(request))
            },
            "ServerMetadata": lambda _: metadata.server_metadata(),
            "ModelMetadata": lambda request: metadata.model_metadata(service.loaded, *_model(request)),
            "ModelConfig": lambda request: {
                "config": metadata.model_config(service.loaded.find(*_model(request)))
            },
            "RepositoryIndex": lambda _: {"models": metadata.repository_index(service.loaded)},
        }
        # On the wire this equals a unary method, whose message gRPC would wait for with no time limit.
        unary = grpc.stream_unary_rpc_method_handler
        methods = {name: unary(partial(self._look_up, name, lookup)) for name, lookup in lookups.items()}
        methods["ModelInfer"] = unary(self._infer)
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _look_up(self, method: str, lookup: _Lookup, _: object, context: Any) -> Any:
        """Handle a method that reports health or metadata."""
        try:
            if method not in _PROBES:
                self._service.check_token(_headers(context).get("authorization"))
            request = parse(f"{method}Request", await _receive(context))
            return MESSAGES[f"{method}Response"](**lookup(request)).SerializeToString()
        except Exception as error:
            await self._abort(context, error)

    async def _infer(self, _: object, context: Any) -> Any:
        try:
            return (await self._score(partial(_receive, context), _headers(context))).SerializeToString()
        except Exception as error:
            await self._abort(context, error)

    async def _stream_infer(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        """Score a stream's requests concurrently, and respond in order. A bad request ends no stream."""
        headers = _headers(context)
        headers.pop("x-request-id", None)  # this header names the whole stream, and proxies add it unasked
        try:
            self._service.check_token(headers.get("authorization"))
        except Exception as error:
            await self._abort(context, error)
        responses: asyncio.Queue[Awaitable[bytes] | None] = asyncio.Queue(STREAM_WINDOW)

        async def respond(data: bytes) -> bytes:
            try:
                scored = await self._score(data, headers)
                response = MESSAGES["ModelStreamInferResponse"](infer_response=scored)
            except Exception as error:
                self._service.log_server_error(error)
                response = stream_error(data, error)
            return bytes(response.SerializeToString())

        async def read() -> None:
            async for data in requests:
                await responses.put(asyncio.ensure_future(respond(data)))
            await responses.put(None)

        reading = asyncio.ensure_future(read())
        try:
            while response := await responses.get():
                yield await response
        finally:
            reading.cancel()

    async def _score(self, message: bytes | Callable[[], Awaitable[bytes]], headers: dict[str, str]) -> Any:
        """Score one request, count it in the metrics, and return its `ModelInferResponse`.

        `message` is the request, or a function that receives it and is called only if the token is right.
        """
        started = time.perf_counter()
        try:
            self._service.check_token(headers.get("authorization"))
            data = message if isinstance(message, bytes) else await message()
            scored = await self._service.score(pending_request(data, headers))
        except BaseException as error:
            self._service.count_request("grpc", started, error)
            raise
        self._service.count_request("grpc", started)
        return infer_response(scored)

    async def _abort(self, context: Any, error: Exception) -> None:
        self._service.log_server_error(error)
        code = _CODE_OF_STATUS.get(status_of(error), grpc.StatusCode.INTERNAL)
        await context.abort(code, message_of(error))


async def _receive(context: Any) -> bytes:
    """Wait for the one message of a unary call."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise too_slow() from None
    if not isinstance(data, bytes):
        raise InputError("The call ended without a message.")
    return data


def _headers(context: Any) -> dict[str, str]:
    return dict(tuple(pair) for pair in context.invocation_metadata() or ())


def _model(request: Any) -> tuple[str, str | None]:
    """The name and version that a request asks about. Protocol buffers send no version as empty text."""
    return request.name, request.version or None
