"""Limits on a worker's connections: their number, the size of their headers, and how long they may stall.

A request pays only for a few assignments. Time is counted by one pass over the connections each second, so
no request sets a timer here, and a worker that was itself held up does not blame its clients.
"""

import asyncio
import logging
import os
import resource
import socket
import stat
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ctrflow.serving.protocol.limits import HEADER_SECONDS, IDLE_SECONDS, MAX_HEADER_BYTES, MAX_HEADERS

log = logging.getLogger(__name__)

MAX_FILES = 16_384  # half are for HTTP, a quarter for gRPC, and the rest for models and logs
MAX_PIPELINED = 64  # requests that a client may send ahead of their answers
WARNING_SECONDS = 10  # between two log lines with one cause
_TOO_LARGE = f"Headers are limited to {MAX_HEADER_BYTES >> 10} KiB and {MAX_HEADERS} fields."
_MORE_ROOM = "For more, raise the hard limit on open files (ulimit -Hn), or add workers."


class Connections:
    """All connections of one worker. Making this raises the process's limit on open files."""

    def __init__(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
        if 0 <= soft < files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        self.max_http, self.max_grpc = files // 2, files // 4
        self._http: set[HttpConnection] = set()
        self._closed, self._next_warnings = Counter[str](), dict[str, float]()

    def admit(self, connection: "HttpConnection") -> bool:
        """Count a new connection in, or return False if there is no room for it.

        At the limit, the connections that have stalled longest are closed to make room, several at a time.
        """
        if len(self._http) >= self.max_http:
            full = f"it has its limit of {self.max_http:,} HTTP connections. {_MORE_ROOM}"
            waiting = [other for other in self._http if other.is_dispensable]
            waiting.sort(key=lambda other: (-other.stalled_seconds, other.number))
            for other in waiting[: self.max_http // 16 + 1]:
                other.drop(full)
            if not waiting:
                self.count_closed(full)
                return False
        self._http.add(connection)
        return True

    def forget(self, connection: "HttpConnection") -> None:
        """Stop counting a connection that has closed."""
        self._http.discard(connection)

    def count_closed(self, cause: str) -> None:
        """Count a closed connection for the next warning. `cause` completes a sentence after "since"."""
        self._closed[cause] += 1

    async def watch(self, grpc_port: int) -> None:
        """Each second, enforce the time limits and log what was closed. This runs until it is cancelled."""
        while True:
            await asyncio.sleep(1)
            for connection in list(self._http):
                connection.tick()
            for cause, number in list(self._closed.items()):
                if self._is_time_to_warn(cause):
                    log.warning("Warning: a worker closed %d of its connections, since %s", number, cause)
                    del self._closed[cause]
            # gRPC refuses connections silently, and has no count of them, so its sockets are counted.
            is_full = await asyncio.to_thread(self._is_grpc_full, grpc_port)
            if is_full and self._is_time_to_warn("gRPC"):
                log.warning(
                    "Warning: a worker refuses new gRPC connections, since it has its limit of %d. %s",
                    *(self.max_grpc, _MORE_ROOM),
                )

    def _is_time_to_warn(self, cause: str) -> bool:
        if is_time := time.monotonic() >= self._next_warnings.get(cause, 0):
            self._next_warnings[cause] = time.monotonic() + WARNING_SECONDS
        return is_time

    def _is_grpc_full(self, port: int) -> bool:
        with suppress(OSError):
            files = os.listdir("/dev/fd")  # noqa: PTH208 (a Path for each would take ten times as long)
            if len(files) - len(self._http) >= self.max_grpc:
                return sum(_local_port(int(file)) == port for file in files) > self.max_grpc  # and a listener
        return False


def _local_port(file: int) -> int | None:
    with suppress(OSError):  # the file may have been closed meanwhile
        if stat.S_ISSOCK(os.fstat(file).st_mode):
            with socket.fromfd(file, socket.AF_INET6, socket.SOCK_STREAM) as copy:
                return name[1] if isinstance(name := copy.getsockname(), tuple) else None
    return None


_numbers = count()


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP connection with our limits added, since uvicorn limits only the pause after a response.

    The methods without a docstring extend the callbacks of asyncio, httptools and uvicorn.
    """

    def __init__(self, group: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._group, self.number = group, next(_numbers)
        self._header_bytes = 0  # received since the parser last handed over a request or some of its body
        self._header_seconds = self.stalled_seconds = 0
        self._progress: tuple[object, bool] = (None, False)  # at the last tick
        self._is_refused = False
        self._earlier: list[Any] = []  # pipelined requests before `self.cycle`, which is the newest

    @property
    def is_dispensable(self) -> bool:
        """Whether the client has yet to make a request, or has been stalling since the last tick."""
        return self.cycle is None or (self.stalled_seconds > 0 and self._is_stalled())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self._group.admit(self):
            self._refuse(503, "The server has too many connections. Try again shortly.")
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES or (self.headers and len(self.headers) > MAX_HEADERS):
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        if self._header_bytes > MAX_HEADER_BYTES or len(self.headers) > MAX_HEADERS:
            # The count may include some of the body, which came in the same read.
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEADER_BYTES or len(self.headers) > MAX_HEADERS:
                self._refuse_headers()
        if len(self.pipeline) >= MAX_PIPELINED:
            self.drop(f"they sent over {MAX_PIPELINED} requests ahead of the answers.")
        if self._is_refused:
            raise ConnectionAbortedError  # only an exception stops the parser within one read
        self._header_bytes = self._header_seconds = 0
        if self.cycle and not self.cycle.response_complete:
            self._earlier = [cycle for cycle in (*self._earlier, self.cycle) if not cycle.response_complete]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = self._header_seconds = 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if not self._is_refused:
            super().send_400_response(msg)

    def tick(self) -> None:
        """Count one second, and drop the connection if it has stalled for too long.

        The time for a body is limited where the body is read, so that the client gets a 408.
        """
        if not self._is_stalled():
            self._progress, self.stalled_seconds = self._current_progress(), 0
            return
        self.stalled_seconds += 1
        is_answered = self.cycle is None or self.cycle.response_complete
        self._header_seconds += self.cycle is None or (is_answered and self._header_bytes > 0)
        if self._header_seconds > HEADER_SECONDS:
            self.drop(f"their headers did not arrive within {HEADER_SECONDS} s.")
        elif self.stalled_seconds > IDLE_SECONDS:
            self.drop(f"they neither finished a request nor read its answer for {IDLE_SECONDS} s.")

    def drop(self, cause: str) -> None:
        """Close the connection at once, without an answer, and count it under `cause`."""
        if not self._is_refused:
            self._group.count_closed(cause)
        self._is_refused = True
        self._disconnect()
        self.transport.abort()  # `close` would wait for a client that does not read

    def _disconnect(self) -> None:
        """Mark every request as disconnected.

        uvicorn marks only the newest, so an earlier pipelined request would write to the closed socket.
        """
        self._group.forget(self)
        for cycle in filter(None, [*self._earlier, self.cycle]):
            cycle.disconnected = True

    def _current_progress(self) -> tuple[object, bool]:
        return self.cycle, bool(self.cycle and self.cycle.response_complete)

    def _is_stalled(self) -> bool:
        """Whether it is the client's turn, and no request has begun or been answered since the last tick."""
        is_our_turn = self.cycle and not (self.cycle.response_complete or self.cycle.more_body)
        is_unread = self.transport.get_write_buffer_size() > 0
        return self._current_progress() == self._progress and (is_unread or not is_our_turn)

    def _refuse_headers(self) -> None:
        cause = f"their headers were over {MAX_HEADER_BYTES >> 10} KiB or {MAX_HEADERS} fields."
        if self._is_refused or self.transport.is_closing():
            return
        if self.cycle and not self.cycle.response_complete:  # an answer now would come out of turn
            return self.drop(cause)
        self._group.count_closed(cause)
        self.headers, self.url = [], b""
        self._refuse(431, _TOO_LARGE)
        # The rest is read and dropped until the time limit, or the client would get a reset and no answer.
        self.transport.write_eof()

    def _refuse(self, status: int, text: str) -> None:
        self._is_refused = True
        head = f"content-type: text/plain\r\ncontent-length: {len(text)}\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + (head + text).encode())
