"""POST /invocations, in each of MLflow's forms."""

import asyncio
import gzip
import http.client
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrflow
from ctrflow.serving.http import scoring
from ctrflow.serving.protocol.limits import Refusal
from tests.processes import call
from tests.serving.traffic import JSON, LOG, ROWS, arrays

COLUMNS = LOG.to_pydict()


@pytest.fixture
def url(server):
    return f"{server.url}/invocations"


def test_every_form_gives_the_bundles_scores(url, expected):
    split = {"columns": list(ROWS[0])[::-1], "data": [list(row.values())[::-1] for row in ROWS]}
    forms = {"dataframe_records": ROWS, "dataframe_split": split, "inputs": COLUMNS, "instances": ROWS}
    for name, rows in forms.items():
        np.testing.assert_array_equal(call(url, {name: rows})[1]["predictions"], expected)
    for nothing in ({"dataframe_records": []}, {"dataframe_split": split | {"data": []}}):
        assert call(url, nothing)[1] == {"predictions": []}


def test_csv_is_scored_as_json_is(url, expected):
    frame = LOG.to_pandas().assign(unused='a,"b"\n' * 30_000)[:2]
    for rows, end in ((LOG.to_pandas(), "\n"), (frame, "\r\n")):
        body = rows.to_csv(lineterminator=end).encode()
        answer = call(url, body, {"Content-Type": "text/csv; charset=utf-8"})[1]
        np.testing.assert_allclose(answer["predictions"], expected[: len(rows)], atol=1e-6)
    assert call(url, b"PAR1", {"Content-Type": "application/vnd.apache.parquet"})[0] == 415


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"1,2,a,b\n\n1,2,a,b", "row 2: give a list of 4 values"),
        (b'1,2,"a,b', "not CSV, in line 2"),
        (b"1,2,\xe9,b", "row 1, column city"),
        (b"," * 5_000_000, "over 5,000,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_csv_gets_a_400_with_the_cause(url, rows, message):
    status, answer, _ = call(url, b"price,user,city,tags\n" + rows, {"Content-Type": "text/csv"})
    assert status == 400
    assert message in answer["message"]


def test_mlflows_own_client_is_served(server, expected):
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    client = ScoringServerClient(*server.url.removeprefix("http://").split(":"))
    client.ping()
    assert client.get_version() == ctrflow.__version__
    for rows in (LOG.to_pandas(), ROWS, arrays()):
        np.testing.assert_array_equal(client.invoke(rows, params={})["predictions"], expected)


def test_errors_have_codes_that_mlflow_knows(url, server):
    from mlflow.exceptions import RestException

    for (status, body, _), code in (
        (call(url), (405, "BAD_REQUEST")),
        (call(url, b"{}", {"Content-Encoding": "br"}), (415, "BAD_REQUEST")),
        (call(f"{server.url}/predict"), (404, "ENDPOINT_NOT_FOUND")),
    ):
        assert (status, RestException(body).error_code) == code


def test_a_context_is_shared_by_its_candidates(url, model):
    answer = call(url, {"inputs": COLUMNS | {"user": [7], "tags": [["t1", "t5"]]}})[1]
    repeated = [row | {"user": 7, "tags": "t1|t5"} for row in ROWS]
    np.testing.assert_allclose(answer["predictions"], model.predict(repeated), atol=1e-6)


def test_bodies_may_be_compressed_chunked_or_marked(url, server, expected):
    body = json.dumps({"dataframe_records": ROWS * 700}).encode()  # for the queue of large requests
    sent = [
        (gzip.compress(body), "gzip"),
        (zlib.compress(body), "deflate"),
        (b"\xef\xbb\xbf" + body, "identity"),
    ]
    answers = [call(url, data, {"Content-Encoding": name})[1] for data, name in sent]
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/invocations", iter([body[:9], body[9:]]))
    for answer in (*answers, json.load(connection.getresponse())):
        np.testing.assert_allclose(answer["predictions"], np.tile(expected, 700), atol=1e-6)
    connection.close()


def test_a_request_keeps_its_id_or_is_given_one(url):
    body = {"dataframe_records": ROWS}
    assert call(url, body, {"X-Request-Id": "page 7"})[2]["X-Request-Id"] == "page 7"
    assert len({call(url, body)[2]["X-Request-Id"] for _ in range(3)}) == 3
    assert "X-Request-Id must be" in call(url, body, {"X-Request-Id": "x" * 129})[1]["message"]


def one(**changes):
    return {"dataframe_records": [ROWS[0] | changes]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not JSON"),
        (b"", "not JSON"),
        (b"\xff\xff", "not JSON"),
        (b"[" * 100_000, "nests 100,000 levels deep, and the limit is 200"),
        (b"[" * 201 + b"1" + b"]" * 201, "nests 201 levels"),
        (one(city=json.loads("[" * 196 + "]" * 196)), "column city"),
        (b'{"inputs":[' + b"[]," * 5_000_000, "over 5,000,000 values"),
        (ROWS, 'must be a JSON object, such as {"dataframe_records": [...]}'),
        (one(tags={}), 'column tags: "{}" is a dict, but a bag takes a list of ids'),
        *(
            (
                json.dumps({"instances": [ROWS[0] | {"user": "?"}] * rows}).replace('"?"', user).encode(),
                message,
            )
            for rows in (1, 200)  # the larger body is read as a table, if it is strict JSON
            for user, message in [
                ("9" * 5000, "an integer of over 4,300 digits. Send it as text."),
                ("1e39", "has lost digits"),
            ]
        ),
        ({"rows": ROWS}, "exactly one of"),
        ({"dataframe_records": {}}, "must be a list"),
        ({"dataframe_records": [5]}, "row 1"),
        ({"dataframe_records": [{}] * 100_001}, "the limit is 100,000"),
        ({"inputs": {"price": [1] * 100_001, "user": [1], "city": [1], "tags": [1]}}, "100,001 rows"),
        ({"inputs": COLUMNS | {"user": [1, 2]}}, "user has 2"),
        ({"inputs": {"price": [1], "user": [1], "city": [1], "tags": []}}, "column tags: it has no rows"),
        ({"inputs": COLUMNS | {"user": 7}}, "column user: give a list"),
        ({"dataframe_records": [ROWS[0], {"user": 1}]}, 'row 2, has no column "price"'),
        (one(price="12 EUR"), 'row 1, column price: "12 EUR" is not a number. Send a number or null.'),
        (one(price=10**400), "too large"),
        (one(city={"a": 1}), "column city"),
        (one(city="\ud800"), "row 1, column city"),
        (json.dumps(one(city="?")).encode().replace(b"?", b"\xe9"), "column city: "),
        (one(tags=[1] * 100_001), "column tags"),
        ({"dataframe_split": {"data": [[1]]}}, 'needs "columns"'),
        ({"dataframe_split": {"columns": [["a"]], "data": []}}, "only names"),
        ({"dataframe_split": {"columns": ["a", "a"], "data": []}}, "more than once"),
        ({"dataframe_split": {"columns": ["a"], "data": [[1], [1, 2]]}}, "row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_with_the_cause(url, body, message):
    status, answer, _ = call(url, body)
    assert status == 400
    assert message in answer["message"]


def test_brackets_and_commas_in_text_are_no_nesting(url):
    assert call(url, one(city='a\\"' + "[," * 50))[0] == 200


def test_a_body_that_never_begins_times_out(monkeypatch):
    monkeypatch.setattr(scoring, "BODY_SECONDS", 0.01)
    with pytest.raises(Refusal, match="did not arrive"):
        asyncio.run(asyncio.wait_for(scoring.BodyReader().read({}, asyncio.Event().wait), 30))


def test_a_huge_body_is_refused(url, server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/invocations", headers={"Content-Length": str(10**10)})
    assert connection.getresponse().status == 413  # unread
    connection.close()
    connection.request("POST", "/invocations", iter([b" " * 2**20] * 33))
    assert connection.getresponse().status == 413
    connection.close()
    assert call(url, gzip.compress(b" " * 2**26, 1), {"Content-Encoding": "gzip"})[0] == 413
    assert call(url, gzip.compress(b"{}")[:-3], {"Content-Encoding": "gzip"})[0] == 400
    assert call(url, b"{}", {"Content-Encoding": "br"})[0] == 415


def test_concurrent_requests_get_their_own_scores_and_their_own_errors(url, expected):
    bodies = [one(price="x") if n % 5 == 0 else {"instances": ROWS[n % 19 :][:2]} for n in range(300)]
    with ThreadPoolExecutor(16) as pool:
        for n, (status, answer, _) in enumerate(pool.map(lambda body: call(url, body), bodies)):
            assert status == (400 if n % 5 == 0 else 200)
            if n % 5:
                np.testing.assert_allclose(answer["predictions"], expected[n % 19 :][:2], atol=1e-6)


@settings(max_examples=150)
@given(st.sampled_from(list(COLUMNS)), JSON)
def test_no_value_is_the_servers_fault(server, name, value):
    for body in (one(**{name: value}), {"inputs": COLUMNS | {name: value}}, {"dataframe_split": value}):
        assert call(f"{server.url}/invocations", body)[0] in (200, 400)
