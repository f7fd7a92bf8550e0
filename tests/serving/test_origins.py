"""Requests as a browser sends them for other sites' pages, and as proxies pass them on."""

import http.client
import json
import os

import pytest

from tests.processes import call, serving
from tests.serving.traffic import ROWS

BODY = {"instances": ROWS}
FOREIGN = {"Host": "ads.example.com", "Origin": "https://shop.example.com"}


def statuses(server, headers):
    """Of scoring, a probe and the metrics."""
    routes = (("/invocations", BODY), ("/health", None), ("/metrics", None))
    return [call(server.url + path, body, headers)[0] for path, body in routes]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example:8000"},
        {"Host": "127.0.0.1.evil.example"},
        {"Host": "localhost.evil.example"},
        {"Host": "[bad"},
        {"Host": "evil.example", "Origin": "http://evil.example"},
        {"Host": "evil.example", "Origin": "http://evil.example", "X-Forwarded-For": "127.0.0.1"},
        {"Origin": "https://evil.example", "Content-Type": "text/plain"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_other_sites_are_refused(server, headers):
    assert statuses(server, headers) == [403] * 3
    status, answer, _ = call(f"{server.url}/v2/models/ads/infer", {}, headers)
    assert status == 403 and "CTRFLOW_TOKEN" in answer["error"]


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.:9000", "127.0.0.2:80", "[::1]:8000", "ads.localhost"]
)
def test_this_machines_names_and_the_servers_own_pages_are_let_in(server, host):
    assert statuses(server, {"Host": host}) == [200] * 3
    assert statuses(server, {"Host": host, "Origin": f"http://{host.lower()}"}) == [200] * 3


def test_a_proxy_that_keeps_the_host_can_score_and_probe(server):
    """Not the metrics: a rebound page can send this very GET."""
    assert statuses(server, {"Host": "ads.example.com", "X-Forwarded-For": "192.0.2.1"}) == [200, 200, 403]


def test_the_grpc_port_does_not_answer_what_a_browser_can_send(server):
    connection = http.client.HTTPConnection(server.grpc, timeout=30)
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        connection.request("POST", "/inference.GRPCInferenceService/ModelInfer", json.dumps(BODY), FOREIGN)
        connection.getresponse()
    connection.close()


@pytest.mark.slow
def test_with_a_token_or_no_auth_any_host_and_origin_will_do(built):
    token = "0123456789abcdef"
    with serving(built.bundle, env=os.environ | {"CTRFLOW_TOKEN": token}) as server:
        assert statuses(server, FOREIGN) == [401, 200, 401]
        assert statuses(server, FOREIGN | {"Authorization": f"Bearer {token}"}) == [200] * 3
    with serving(built.bundle, "--no-auth") as server:
        assert statuses(server, FOREIGN) == [200] * 3
