"""Clients that stall, flood or send too much, against a server with 1,024 open files and short limits."""

import http.client
import json
import os
import resource
import socket
import threading
from contextlib import ExitStack, suppress

import grpc
import pytest
import tritonclient.grpc

from tests.processes import call, serving, wait_for
from tests.serving.traffic import ROWS, arrays, infer, score, under_load

SHORT_LIMITS = """
from ctrflow.serving.protocol import limits
limits.HEADER_SECONDS, limits.BODY_SECONDS, limits.IDLE_SECONDS = 3, 2, 5
"""
POST = b"POST /invocations HTTP/1.1\r\n"
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def limited(built, tmp_path_factory):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    folder = tmp_path_factory.mktemp("limits")
    (folder / "sitecustomize.py").write_text(SHORT_LIMITS)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    prefix = ["sh", "-c", 'ulimit -Sn 256 && ulimit -Hn 1024 && exec "$@"', "sh"]
    with serving(built.bundle, prefix=prefix, env=environment) as server:
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def connect(limited):
    with ExitStack() as stack:

        def connect(sent=b"", address=limited.url):
            port = int(address.rpartition(":")[2])
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            connection.sendall(sent)
            return connection

        yield connect


def until_closed(connection):
    """What the server said. It raises if the server keeps the connection open."""
    said = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            said += chunk
    return said


def channel(server):
    return grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)])


def test_more_silent_connections_than_open_files_keep_no_request_out(limited, connect):
    earlier = len(limited.log)  # other tests share the server

    def warnings(cause):
        return limited.log[earlier:].count(cause)

    with under_load(limited, clients=1) as seen:
        wait_for(lambda: seen)
        silent = [connect() for _ in range(1100)]
        score(limited)
        assert {until_closed(connection) for connection in silent} == {b""}
    assert [answer for answer in seen if isinstance(answer, Exception) or answer[0] != 200] == []
    causes = ("it has its limit of 512 HTTP connections", "their headers did not arrive within 3 s")
    wait_for(lambda: all(map(warnings, causes)), 30)
    assert sum(map(warnings, causes)) < 10


def test_connections_that_have_begun_a_request_are_limited_too(limited, connect):
    (worker,) = limited.workers()
    worker.suspend()  # so that none of them has stalled for a second when the last arrives
    try:
        begun = [connect(POST + b"Content-Length: 9\r\n\r\n") for _ in range(600)]
    finally:
        worker.resume()
    statuses = [until_closed(connection)[9:12] for connection in begun]
    assert 0 < statuses.count(b"408") <= 512 and set(statuses) <= {b"408", b"503", b""}
    score(limited)


def test_silent_grpc_connections_leave_room_for_http_and_are_closed(limited, connect):
    silent = [connect(address=limited.grpc) for _ in range(1100)]
    score(limited)
    wait_for(lambda: "refuses new gRPC connections, since it has its limit of 256" in limited.log, 30)
    for connection in silent:
        until_closed(connection)
    with tritonclient.grpc.InferenceServerClient(limited.grpc) as client:
        assert len(infer(tritonclient.grpc, client, arrays()).as_numpy("score")) == len(ROWS)


@pytest.mark.slow
def test_every_way_of_stalling_ends(limited, connect):
    stop = threading.Event()
    trickling = [
        connect(POST + b"X-Slow: "),
        connect(b"GET /ping HTTP/1.1\r\n\r\n" + POST + b"X-Slow: "),
        connect(POST + b"Content-Length: 99999999\r\n\r\n"),  # refused at once, and then still sent
    ]

    def trickle():
        while not stop.wait(0.2):
            for connection in trickling:
                with suppress(OSError):
                    connection.sendall(b"a")

    def no_message():
        stop.wait()
        yield from ()

    body = connect(POST + b"Content-Length: 9\r\n\r\n{")
    idle = connect(b"GET /ping HTTP/1.1\r\n\r\n")
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
    idle_grpc = connect(preface, limited.grpc)
    threading.Thread(target=trickle, daemon=True).start()
    try:
        with channel(limited) as opened, pytest.raises(grpc.RpcError, match="did not arrive within 2 s"):
            opened.stream_unary(INFER)(no_message(), timeout=30)
        statuses = [until_closed(connection)[9:12] for connection in (*trickling, body, idle)]
        assert statuses == [b"", b"200", b"413", b"408", b"200"]
        idle_grpc.settimeout(90)  # gRPC waits 20 s for an answer to its farewell
        until_closed(idle_grpc)
    finally:
        stop.set()


@pytest.mark.slow
def test_a_client_that_reads_no_answers_is_dropped(limited, connect):
    body = json.dumps(
        {"inputs": {name: [value] for name, value in ROWS[0].items()} | {"price": [1] * 90_000}}
    )
    deaf = connect()
    with suppress(OSError):
        deaf.sendall((POST + f"Content-Length: {len(body)}\r\n\r\n{body}".encode()) * 8)
    (worker,) = limited.workers()
    wait_for(lambda: deaf.getsockname() not in [c.raddr for c in worker.net_connections()], 30)
    assert until_closed(deaf).count(b"HTTP/1.1 200") < 8


@pytest.mark.parametrize(
    "head",
    [
        POST + b"X-Large: " + b"a" * (40 << 20),
        POST + b"a: b\r\n" * (7 << 20),
        b"GET /" + b"a" * (40 << 20),
        POST + b"X-Large: " + b"a" * 33_000 + b"\r\n\r\n",
        POST + b"a: b\r\n" * 201 + b"\r\n",
    ],
    ids=["one value", "many fields", "the path", "just too long", "just too many"],
)
def test_large_headers_get_a_431_and_take_no_memory(limited, connect, head):
    (worker,) = limited.workers()
    before = worker.memory_info().rss
    assert until_closed(connect(head)).startswith(b"HTTP/1.1 431")
    assert worker.memory_info().rss - before < 20 << 20
    wait_for(lambda: "their headers were over 32 KiB" in limited.log, 30)


def test_endless_trailers_and_pipelines_are_cut_off(connect):
    for sent in (
        POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Large: " + b"a" * (40 << 20),
        b"GET /ping HTTP/1.1\r\n\r\n" * (2 << 20),
    ):
        with pytest.raises(ConnectionError):
            connect(sent)


def test_requests_within_the_limits_are_answered(limited, connect):
    assert len(score(limited, ROWS * 500, Cookie="a" * 30_000)[1]) == 10_000
    body = json.dumps({"instances": ROWS * 100}).encode()
    request = POST + b"Content-Length: %d\r\n\r\n" % len(body) + body
    last = b"GET /ping HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert until_closed(connect(request * 5 + last)).count(b"HTTP/1.1 200") == 6
    chunked = http.client.HTTPConnection(limited.url.removeprefix("http://"))
    chunked.request("POST", "/invocations", (body[at : at + 9] for at in range(0, len(body), 9)))
    assert len(json.load(chunked.getresponse())["predictions"]) == 2000
    chunked.close()
    assert call(f"{limited.url}/ping")[0] == 200


def test_grpc_limits_its_metadata(limited):
    with channel(limited) as opened:
        live = opened.unary_unary("/inference.GRPCInferenceService/ServerLive")
        assert live(b"", metadata=[("cookie", "a" * 30_000)])
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            live(b"", metadata=[("cookie", "a" * 33_000)])
