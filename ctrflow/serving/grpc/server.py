"""The Open Inference Protocol over gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from ctrflow.errors import InputError, quote
from ctrflow.serving.grpc.messages import DATA_TYPES, MESSAGES, SERVICE
from ctrflow.serving.observability.metrics import CANCELLED
from ctrflow.serving.protocol import metadata
from ctrflow.serving.protocol.limits import (
    BODY_SECONDS,
    HEADER_SECONDS,
    IDLE_SECONDS,
    MAX_BODY_BYTES,
    MAX_HEADER_BYTES,
    check_id,
    check_values,
    message_of,
    status_of,
    too_slow,
)
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest
from ctrflow.serving.protocol.tensors import (
    NULL_INTEGER,
    OUTPUT,
    Tensor,
    check_output,
    decode_texts,
    to_columns,
)
from ctrflow.serving.runtime.service import Service

MAX_CALLS, STREAM_WINDOW = 8192, 64
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CONTENTS = {
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


async def start_grpc(service: Service, address: str, max_connections: int) -> grpc.aio.Server:
    """Every worker listens on the same port, and the system shares the connections out."""
    options = [
        ("grpc.so_reuseport", 1),
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.max_metadata_size", MAX_HEADER_BYTES),
        ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
        ("grpc.server_handshake_timeout_ms", 1000 * HEADER_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * IDLE_SECONDS),
        ("grpc.keepalive_time_ms", 1000 * IDLE_SECONDS),  # pings find the open streams of vanished clients
    ]
    server = grpc.aio.server(
        handlers=[_Methods(service).handler()], options=options, maximum_concurrent_rpcs=MAX_CALLS
    )
    server.add_insecure_port(address)
    await server.start()
    return server


class _Methods:
    """Each takes and gives bytes, so that a message that cannot be parsed is the client's error."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        service, flag = self._service, MESSAGES["Flag"]
        health: dict[str, Callable[[bytes], Any]] = {
            "ServerLive": lambda _: flag(flag=True),
            "ServerReady": lambda _: flag(flag=service.is_ready),
            "ModelReady": lambda data: flag(flag=service.is_ready and service.loaded.has(*_model(data))),
        }
        facts: dict[str, Callable[[bytes], Any]] = {
            "ServerMetadata": lambda _: MESSAGES["ServerMetadata"](**metadata.of_server()),
            "ModelMetadata": lambda data: MESSAGES["ModelMetadata"](
                **metadata.of_model(service.loaded, *_model(data))
            ),
            "ModelConfig": self._config,
            "RepositoryIndex": lambda _: MESSAGES["Index"](models=metadata.index(service.loaded)),
        }
        # The same on the wire as a unary method, but gRPC would wait for that one's message for ever.
        unary = grpc.stream_unary_rpc_method_handler
        methods = {
            name: unary(partial(self._tell, tell, name in health)) for name, tell in (health | facts).items()
        }
        methods["ModelInfer"] = unary(self._infer)
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _tell(self, tell: Callable[[bytes], Any], is_open: bool, _: object, context: Any) -> Any:
        try:
            if not is_open:
                self._service.check_access(_headers(context).get("authorization"))
            return tell(await _receive(context)).SerializeToString()
        except Exception as error:
            await self._abort(context, error)

    def _config(self, data: bytes) -> Any:
        config = metadata.config(self._service.loaded.find(*_model(data)))
        for tensor in (*config["input"], *config["output"]):
            tensor["data_type"] = DATA_TYPES[tensor["data_type"]]
        return MESSAGES["ConfigResponse"](config=config)

    async def _infer(self, _: object, context: Any) -> Any:
        try:
            return (await self._answer(partial(_receive, context), _headers(context))).SerializeToString()
        except Exception as error:
            await self._abort(context, error)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        """Requests are scored side by side, and answered in order. A bad one does not end the stream."""
        headers = _headers(context)
        headers.pop("x-request-id", None)  # it names the stream, and proxies add one unasked
        try:
            self._service.check_access(headers.get("authorization"))
        except Exception as error:
            await self._abort(context, error)
        answers: asyncio.Queue[Awaitable[bytes] | None] = asyncio.Queue(STREAM_WINDOW)

        async def answer(data: bytes) -> bytes:
            try:
                response = MESSAGES["StreamResponse"](infer_response=await self._answer(data, headers))
            except Exception as error:
                self._service.report(error)
                response = _stream_error(data, error)
            return bytes(response.SerializeToString())

        async def read() -> None:
            async for data in requests:
                await answers.put(asyncio.ensure_future(answer(data)))
            await answers.put(None)

        reading = asyncio.ensure_future(read())
        try:
            while coming := await answers.get():
                yield await coming
        finally:
            reading.cancel()

    async def _answer(self, message: bytes | Callable[[], Awaitable[bytes]], headers: dict[str, str]) -> Any:
        """A message that is yet to be received is not read for a caller without the token."""
        started, status = time.perf_counter(), 200
        try:
            self._service.check_access(headers.get("authorization"))
            data = message if isinstance(message, bytes) else await message()
            address = _parse("InferAddress", data)
            call = PendingRequest(partial(_decode, data), len(data), key=headers.get("x-routing-key"))
            call.id = check_id(address.id or headers.get("x-request-id"), "id")
            call.name, call.version = address.model_name, address.model_version or None
            answer = await self._service.answer(call)
        except BaseException as error:
            status = status_of(error) if isinstance(error, Exception) else CANCELLED
            raise
        finally:
            self._service.metrics.count_request("grpc", status, time.perf_counter() - started)
        return MESSAGES["InferResponse"](
            model_name=answer.name,
            model_version=answer.version,
            id=answer.id,
            outputs=[{"name": OUTPUT, "datatype": "FP32", "shape": [len(answer.scores)]}],
            raw_output_contents=[answer.scores.tobytes()],
        )

    async def _abort(self, context: Any, error: Exception) -> None:
        self._service.report(error)
        await context.abort(_CODES.get(status_of(error), grpc.StatusCode.INTERNAL), message_of(error))


async def _receive(context: Any) -> bytes:
    """The one message of a unary call."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise too_slow() from None
    if not isinstance(data, bytes):
        raise InputError("The call ended without a message.")
    return data


def _stream_error(data: bytes, error: Exception) -> Any:
    """The id is in the text too, since that is all that tritonclient's Python callback is given."""
    try:
        request_id = check_id(_parse("InferAddress", data).id, "id")
    except InputError:
        request_id = None
    text = f"[request id: {request_id}] {message_of(error)}" if request_id else message_of(error)
    return MESSAGES["StreamResponse"](error_message=text, infer_response={"id": request_id})


def _headers(context: Any) -> dict[str, str]:
    return dict(tuple(pair) for pair in context.invocation_metadata() or ())


def _parse(message: str, data: bytes) -> Any:
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError:
        raise InputError("The message is not the protocol buffer that this method takes.") from None


def _model(data: bytes) -> tuple[str, str | None]:
    model = _parse("Model", data)
    return model.name, model.version or None


def _decode(data: bytes) -> DecodedRequest:
    request = _parse("InferRequest", data)
    inputs, raw = request.inputs, request.raw_input_contents
    if raw and _parse("MergedInputs", data).inputs.HasField("contents"):
        name = next(tensor.name for tensor in inputs if tensor.HasField("contents"))
        raise InputError(f"Input {quote(name)}: give all inputs as contents, or all as raw_input_contents.")
    if raw and len(raw) != len(inputs):
        raise InputError(
            f"raw_input_contents has {len(raw):,} entries, but there are {len(inputs):,} inputs."
        )
    for output in request.outputs:
        check_output(output.name, {entry.key: _parameter(entry) for entry in output.parameters})
    null = None
    for entry in request.parameters:
        if entry.key == NULL_INTEGER:
            null = _parameter(entry)
    pairs = zip(inputs, raw or map(_contents, inputs), strict=True)
    return DecodedRequest(
        to_columns((Tensor(t.name, t.datatype, t.shape[:], values) for t, values in pairs), null)
    )


def _parameter(entry: Any) -> object:
    return getattr(entry.value, entry.value.WhichOneof("choice") or "string_param")


def _contents(tensor: Any) -> list[Any] | bytes:
    if tensor.datatype not in _CONTENTS:
        raise InputError(f"Input {quote(tensor.name)}: contents cannot hold {quote(tensor.datatype)}.")
    values = getattr(tensor.contents, _CONTENTS[tensor.datatype])
    check_values(len(values), f"Input {quote(tensor.name)}")
    if tensor.datatype == "BYTES":
        return decode_texts(tensor.name, values)
    return np.array(values, "<f4").tobytes() if tensor.datatype == "FP32" else list(values)
