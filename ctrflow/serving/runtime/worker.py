"""A worker process: it serves HTTP and gRPC, does what its supervisor says, and drains when that is gone."""

import asyncio
import ctypes
import gc
import json
import logging
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import uvicorn
import uvloop

from ctrflow.errors import CtrflowError, InputError
from ctrflow.serving.grpc.server import start_grpc
from ctrflow.serving.http.connections import Connections, HttpConnection
from ctrflow.serving.http.inference import decode_inference
from ctrflow.serving.http.routes import Routes
from ctrflow.serving.protocol.limits import IDLE_SECONDS
from ctrflow.serving.runtime.commands import DRAIN_SECONDS, Command, Reply, WorkerConfig
from ctrflow.serving.runtime.loaded_models import LoadedModels
from ctrflow.serving.runtime.service import Service

LAME_DUCK_SECONDS = 1  # still answering, but not ready, and closing each connection after its next response
_SAMPLE = {"name": "a", "datatype": "BYTES", "shape": [0], "parameters": {"binary_data_size": 0}}


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class Worker:
    def __init__(self, start: WorkerConfig) -> None:
        self._start, self._service, self._loader = start, Service(start), ThreadPoolExecutor(1)
        self._prepared: LoadedModels | None = None
        self._grpc: Any = None
        self._routes, self._connections = Routes(self._service, start.is_loopback), Connections()
        config = uvicorn.Config(
            self._routes,
            http=partial(HttpConnection, self._connections),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_lame_duck=LAME_DUCK_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._http = _HttpServer(config)

    async def obey(self, order: Command) -> Reply:
        loop = asyncio.get_running_loop()
        if order.kind == "check":
            connections = len(self._http.server_state.connections)
            self._routes.surplus = connections - order.fair_connections
            return Reply(connections=connections, withdrawal=self._service.withdrawal)
        if order.model_set:
            self._prepared = await loop.run_in_executor(self._loader, self._service.load, order.model_set)
            return Reply()
        if order.kind == "commit" and self._prepared:
            self._service.swap(self._prepared)
            if not self._grpc:
                await self._listen()
        self._prepared = None
        loop.call_later(1, self._loader.submit, _give_memory_back)  # once the last batches have let go
        return Reply()

    async def _listen(self) -> None:
        gc.collect()
        gc.freeze()  # or each later collection would stop the worker to walk Numba's and torch's objects
        self._serving = asyncio.create_task(self._http.serve([socket.socket(fileno=self._start.listener)]))
        while not self._http.started:
            if self._serving.done():  # another server took the port while this one was loading
                raise InputError(
                    f"The port cannot be used: {self._serving.exception()}. Pick another with --port."
                )
            await asyncio.sleep(0.001)
        self._grpc = await start_grpc(self._service, self._start.grpc_address, self._connections.max_grpc)
        grpc_port = int(self._start.grpc_address.rpartition(":")[2])
        self._watching = asyncio.create_task(self._connections.watch(grpc_port))

    async def drain(self) -> None:
        self._service.is_ready, self._http.should_exit = False, True
        if self._grpc:
            await asyncio.gather(self._serving, self._grpc.stop(DRAIN_SECONDS))
        self._service.log.close()


async def _run(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, writer.close)
    if not (line := await reader.readline()):
        return
    worker = Worker(WorkerConfig.model_validate_json(line))
    # This compiles the readers. The byte order mark sends it the long way through them.
    decode_inference(json.dumps({"inputs": [_SAMPLE]}).encode("utf-8-sig"), None)
    try:
        while line := await reader.readline():
            try:
                reply = await worker.obey(Command.model_validate_json(line))
            except Exception as error:
                message = (
                    str(error) if isinstance(error, CtrflowError) else f"{type(error).__name__}: {error}"
                )
                reply = Reply(error=message, is_input_error=isinstance(error, InputError))
            if not writer.is_closing():
                writer.write(reply.model_dump_json().encode() + b"\n")
    except ConnectionError:
        pass  # the supervisor was killed
    finally:
        await worker.drain()


def _give_memory_back() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what old models held
        trim(0)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ctrflow.bundle").setLevel(logging.INFO)  # for the verdict of --cache measure
    gc.set_threshold(20_000)  # a parsed request is thousands of lists, none of them garbage
    sys.setswitchinterval(0.001)  # the event loop waits this long for a thread that is encoding
    uvloop.run(_run(socket.socket(fileno=int(sys.argv[1]))))
