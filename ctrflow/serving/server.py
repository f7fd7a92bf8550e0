"""The HTTP routes, and the process that serves them on loopback."""

import logging
import os
import socket
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ctrflow.errors import CtrflowError, InputError
from ctrflow.serving.following import Follower
from ctrflow.serving.invocations import parse_rows

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_BODY_BYTES = 32 << 20


def create_app(follower: Follower) -> Starlette:
    def score(body: bytes) -> Response:
        bundle, location = follower.current
        try:
            scores = bundle.predict(parse_rows(body))
        except InputError as error:
            return _error(400, "BAD_REQUEST", str(error))
        except CtrflowError as error:
            return _error(500, "INTERNAL_ERROR", str(error))
        headers = {"X-Model-Version": str(location.version)} if location.version else None
        return JSONResponse({"predictions": scores.tolist()}, headers=headers)

    async def invocations(request: Request) -> Response:
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    return _too_large()
        except ClientDisconnect:
            return Response(status_code=400)
        return await run_in_threadpool(score, bytes(body))

    async def health(request: Request) -> Response:
        return JSONResponse({"version": follower.current.location.version})

    routes = [
        Route("/invocations", invocations, methods=["POST"]),
        Route("/ping", health),
        Route("/health", health),
    ]
    return Starlette(routes=routes)


def serve(model: str, port: int) -> None:
    follower = Follower(model)
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Pick another with --port."
        ) from error
    # Accepted sockets inherit this. Without it, a reply's body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    version = follower.current.location.version
    name = f"{model} (version {version})" if version else model
    log.info("Serving %s at http://%s:%d/invocations", name, HOST, listener.getsockname()[1])
    stop = threading.Event()
    threading.Thread(target=follower.follow, args=[stop], daemon=True).start()
    try:
        uvicorn.Server(uvicorn.Config(create_app(follower), log_level="warning")).run([listener])
    finally:
        stop.set()


def _too_large() -> Response:
    return _error(413, "BAD_REQUEST", "The body is over the limit of 32 MB. Send several requests.")


def _error(status: int, code: str, message: str) -> Response:
    """In the shape that MLflow's own server uses."""
    return JSONResponse({"error_code": code, "message": message}, status)
