"""The guard's rules, in front of a small app. test_up.py has it in front of Prefect and MLflow."""

import base64
import http.client
import os
import socket
import sys
import threading

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ctrflow.flows.guard import Guard

SECRET = "the-secret"
BEARER = {"Authorization": f"Bearer {SECRET}"}
LINK = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}


async def greet(websocket):
    await websocket.accept()
    await websocket.send_text("in")
    await websocket.close()


@pytest.fixture(scope="module")
def port():
    page = Route("/{path:path}", lambda request: PlainTextResponse("in"), methods=["GET", "POST"])
    app = Guard(Starlette(routes=[page, WebSocketRoute("/events", greet)]), SECRET, "https://ml.example")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def answer(port, method, path, headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    connection.close()
    return response


def sign_in(port):
    response = answer(port, "GET", f"/?secret={SECRET}", LINK)
    cookie = response.headers["Set-Cookie"]
    assert (response.status, response.headers["Location"]) == (303, "./")
    assert "HttpOnly" in cookie and SECRET not in cookie
    return {"Cookie": cookie.partition(";")[0]}


def basic(text):
    return {"Authorization": f"Basic {base64.b64encode(text.encode()).decode()}"}


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", "/api/flows", BEARER, 200),
        ("POST", "/api/flows", basic(SECRET), 200),
        ("POST", "/api/flows", basic(f"me:{SECRET}"), 200),
        ("GET", "/api/health", {}, 200),
        ("POST", "/api/health", {}, 401),
        ("GET", "/api/variables/name/health", {}, 401),
        ("GET", "/", {}, 401),
        ("GET", "/?secret=", {}, 401),
        ("GET", "/?secret=%C3%A9", {}, 401),
        ("POST", f"/api/flows?secret={SECRET}", {}, 401),
        ("POST", "/api/flows", {"Authorization": "Bearer é"}, 401),
        ("POST", "/api/flows", {"Authorization": "Basic é"}, 401),
        ("POST", "/api/flows", basic(f"{SECRET}:"), 401),
        ("POST", "/api/flows", BEARER | {"Host": "elsewhere.example"}, 403),
        ("POST", "/api/flows", BEARER | {"Host": "127.0.0.1.elsewhere.example:4200"}, 403),
        ("POST", "/api/flows", BEARER | {"Origin": "http://elsewhere.example"}, 403),
        ("POST", "/api/flows", BEARER | {"Origin": "http://127.0.0.1:1"}, 403),
        ("POST", "/api/flows", BEARER | {"Origin": "null"}, 403),
        ("POST", "/api/flows", BEARER | {"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ("POST", "/api/flows", BEARER | {"Host": "ml.example", "Origin": "https://ml.example"}, 200),
        ("GET", "/runs", BEARER | LINK, 200),
        ("POST", "/runs", BEARER | LINK, 403),
        ("GET", "/runs", BEARER | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_who_gets_in(port, method, path, headers, status):
    assert answer(port, method, path, headers).status == status


def test_a_cookie_lets_its_browser_in_but_no_other_page(port):
    cookie = sign_in(port)
    assert answer(port, "POST", "/api/flows", cookie | {"Origin": f"http://127.0.0.1:{port}"}).status == 200
    assert answer(port, "POST", "/api/flows", cookie | {"Origin": "http://127.0.0.1:1"}).status == 403
    assert answer(port, "POST", "/api/flows", {"Cookie": cookie["Cookie"] + "0"}).status == 401


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, for a second account")
def test_a_cookie_is_of_no_use_to_another_account(port):
    cookie = sign_in(port)
    os.seteuid(65534)  # a socket belongs to the account that made it
    try:
        statuses = [answer(port, "GET", "/", headers).status for headers in (cookie, sign_in(port))]
    finally:
        os.seteuid(0)
    assert statuses == [401, 200]


def test_websockets_follow_the_same_rules(port):
    def greeting(headers):
        with connect(f"ws://127.0.0.1:{port}/events", additional_headers=headers, proxy=None) as websocket:
            return websocket.recv()

    assert greeting(BEARER) == greeting(sign_in(port)) == "in"
    for headers in ({}, sign_in(port) | {"Origin": "http://127.0.0.1:1"}):
        with pytest.raises(InvalidStatus, match="403"):
            greeting(headers)
