"""A worker process, which serves HTTP and gRPC and executes the supervisor's commands.

The worker drains and exits on SIGTERM, or when the supervisor closes its end of their socket pair.
"""

import asyncio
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

from ctrflow.allocator import release_freed_memory
from ctrflow.errors import CtrflowError, InputError
from ctrflow.serving.grpc.server import start_grpc
from ctrflow.serving.http.app import HttpApp
from ctrflow.serving.http.connections import Connections, HttpConnection
from ctrflow.serving.http.inference import decode_inference
from ctrflow.serving.http.invocations import decode_table
from ctrflow.serving.protocol.limits import IDLE_SECONDS
from ctrflow.serving.runtime.commands import DRAIN_SECONDS, Command, Reply, WorkerConfig
from ctrflow.serving.runtime.loaded_models import LoadedModels
from ctrflow.serving.runtime.service import Service
from ctrflow.warning_feed import feed_warnings_to_up

# For this long a stopping worker still answers, but fails readiness and closes each connection it answers.
LAME_DUCK_SECONDS = 1
_WARM_UP_TENSOR = {"name": "a", "datatype": "BYTES", "shape": [0], "parameters": {"binary_data_size": 0}}
_WARM_UP_TABLE = b'{"instances": [{"a": 0.5}]}'


class _HttpServer(uvicorn.Server):
    """uvicorn's server without its signal handlers, since the worker must drain gRPC too."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class Worker:
    """The two servers of one process, and the `Service` behind them."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._service, self._loader = config, Service(config), ThreadPoolExecutor(1)
        self._prepared: LoadedModels | None = None
        self._grpc: Any = None
        self._app, self._connections = HttpApp(self._service, config), Connections()
        http_config = uvicorn.Config(
            self._app,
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
        self._http = _HttpServer(http_config)

    async def execute(self, command: Command) -> Reply:
        """Carry out one command. Models load in a thread, so requests are answered meanwhile."""
        loop = asyncio.get_running_loop()
        if command.kind == "check":
            connections = len(self._http.server_state.connections)
            self._app.scoring.surplus_connections = connections - command.fair_connections
            return Reply(connections=connections, withdrawal_reason=self._service.withdrawal_reason)
        if command.kind == "listen":
            await self._listen()
            return Reply()
        if command.model_set:
            self._prepared = await loop.run_in_executor(self._loader, self._service.load, command.model_set)
            return Reply()
        if command.kind == "commit" and self._prepared:
            if not self._service.is_ready:
                gc.collect()
                gc.freeze()  # or later collections would stop the worker to walk Numba's and torch's objects
            self._service.swap(self._prepared)
            await self._listen()
        self._prepared = None
        loop.call_later(1, self._loader.submit, _give_memory_back)  # by then no batch holds the old models
        return Reply()

    async def _listen(self) -> None:
        if self._grpc:
            return
        self._serving = asyncio.create_task(self._http.serve([socket.socket(fileno=self._config.listener)]))
        while not self._http.started:
            if self._serving.done():  # another server took the port while this one was loading
                raise InputError(
                    f"The port cannot be used: {self._serving.exception()}. Pick another with --port."
                )
            await asyncio.sleep(0.001)
        self._grpc = await start_grpc(self._service, self._config.grpc_address, self._connections.max_grpc)
        grpc_port = int(self._config.grpc_address.rpartition(":")[2])
        self._watching = asyncio.create_task(self._connections.watch(grpc_port))
        self._recording = asyncio.create_task(self._service.traffic.keep_writing())

    async def drain(self) -> None:
        """Stop listening, finish the requests that have begun, and write what is left to record."""
        self._service.is_stopping = self._http.should_exit = True
        if self._grpc:
            await asyncio.gather(self._serving, self._grpc.stop(DRAIN_SECONDS))
            await self._service.traffic.write()
        self._service.request_log.close()


async def _run(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, writer.close)
    if not (line := await reader.readline()):
        return
    worker = Worker(WorkerConfig.model_validate_json(line))
    # This compiles the decoders. The byte order mark makes the JSON reader run its compiled check too.
    decode_inference(json.dumps({"inputs": [_WARM_UP_TENSOR]}).encode("utf-8-sig"), None)
    decode_table(_WARM_UP_TABLE)
    try:
        while line := await reader.readline():
            try:
                reply = await worker.execute(Command.model_validate_json(line))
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
    release_freed_memory()  # which old models held


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    feed_warnings_to_up()
    logging.getLogger("ctrflow.bundle").setLevel(logging.INFO)  # for the verdict of --cache measure
    gc.set_threshold(20_000)  # a parsed request is thousands of lists, none of them garbage
    sys.setswitchinterval(0.001)  # the event loop waits this long for a thread that is encoding
    uvloop.run(_run(socket.socket(fileno=int(sys.argv[1]))))
