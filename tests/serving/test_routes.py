"""The HTTP routes that score nothing, and the answers to a wrong path or method."""

import http.client

import pytest

from tests.processes import call


def send(server, method, path):
    """The status, the headers and the body. Unlike `call`, this follows no redirect."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request(method, path)
    with connection.getresponse() as response:
        answer = response.status, response.headers, response.read()
    connection.close()
    return answer


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/invocations", "POST"),
        ("GET", "/v2/models/ads/versions/1/infer", "POST"),
        ("GET", "/v2/repository/index", "POST"),
        ("POST", "/ping", "GET, HEAD"),
        ("DELETE", "/v2/models/ads", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_told_the_right_one(server, method, path, allowed):
    status, headers, body = send(server, method, path)
    assert (status, headers["Allow"]) == (405, allowed)
    assert f"This route takes {allowed.split(',')[0]}." in body.decode()
    assert body.startswith(b'{"error":' if path.startswith("/v2") else b'{"error_code":')


@pytest.mark.parametrize("path", ["/predict", "/health/", "/v2/models/ads/", "/v2/models/ads/statistics"])
def test_an_unknown_path_gets_a_404_and_no_redirect(server, path):
    for method in ("GET", "POST"):
        status, headers, body = send(server, method, path)
        assert (status, headers["Content-Type"]) == (404, "application/json")
        assert b"There is no route" in body


def test_head_gives_the_headers_of_get(server):
    (status, headers, nothing), (_, _, body) = (send(server, method, "/health") for method in ("HEAD", "GET"))
    assert (status, int(headers["Content-Length"]), nothing) == (200, len(body), b"")


def test_the_openapi_document_is_valid_and_its_examples_fit_their_schemas(server):
    from jsonschema import validate as validate_instance
    from openapi_spec_validator import validate

    validate(document := call(f"{server.url}/openapi.json")[1])
    for path in ("/invocations", "/v2/models/ads/infer"):
        operation = document["paths"][path]["post"]
        request = operation["requestBody"]["content"]["application/json"]
        response = operation["responses"]["200"]["content"]["application/json"]
        validate_instance(request["example"], request["schema"])
        validate_instance(call(server.url + path, request["example"])[1], response["schema"])


def test_the_docs_examples_are_scored_and_their_routes_exist(server):
    document = call(f"{server.url}/openapi.json")[1]
    assert document["components"]["schemas"]["Row"]["required"] == ["price", "user", "city", "tags"]
    version = call(f"{server.url}/health")[1]["version"]
    for path, item in document["paths"].items():
        body = (
            item["post"]["requestBody"]["content"]["application/json"]["example"] if "post" in item else None
        )
        assert call(server.url + path.format(version=version), body)[0] == 200, path


def test_metrics_are_in_the_text_format_that_needs_no_asking(server):
    assert call(f"{server.url}/metrics")[2]["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
