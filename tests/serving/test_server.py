import http.client
import socket
import sys

import numpy as np
import pytest

import ctrflow
from ctrflow.registry.versions import open_model
from ctrflow.serving.following import Follower
from tests import processes
from tests.processes import call, serving, wait_for
from tests.registry.versions import add_version
from tests.synthetic import click_log

ROWS = click_log(20, seed=3).to_pylist()
# `import x` fails when sys.modules holds None for it.
WITHOUT_THE_TRAINING_STACK = """
import sys
sys.modules.update(dict.fromkeys(["torch", "prefect", "mlflow", "nvtabular", "polars", "triton"]))
from ctrflow.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def url(built):
    with serving(built.bundle, [sys.executable, "-c", WITHOUT_THE_TRAINING_STACK]) as address:
        yield f"{address}/invocations"


def test_a_folder_is_served_without_torch_prefect_or_mlflow(url, built):
    split = {"columns": list(ROWS[0])[::-1], "data": [list(row.values())[::-1] for row in ROWS]}
    for body in ({"dataframe_records": ROWS}, {"dataframe_split": split}):
        status, answer, _ = call(url, body)
        assert status == 200
        np.testing.assert_array_equal(answer["predictions"], ctrflow.load(built.bundle).predict(ROWS))
    assert call(url, {"dataframe_records": []})[1] == {"predictions": []}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not JSON"),
        (b"\xff\xff", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        ([], "exactly one of"),
        ({"dataframe_records": {}}, "must be a list"),
        ({"dataframe_records": [5]}, "row 1"),
        ({"dataframe_records": [{}] * 100_001}, "the limit is 100,000"),
        ({"dataframe_records": [ROWS[0], {"user": 1}]}, 'row 2, has no column "price"'),
        ({"dataframe_records": [ROWS[0] | {"price": "12 EUR"}]}, 'row 1, column price: "12 EUR"'),
        ({"dataframe_records": [ROWS[0] | {"price": 10**400}]}, "too large"),
        ({"dataframe_records": [ROWS[0] | {"city": {"a": 1}}]}, "column city"),
        ({"dataframe_records": [ROWS[0] | {"city": "\ud800"}]}, "column city"),
        ({"dataframe_split": {"data": [[1]]}}, 'needs "columns"'),
        ({"dataframe_split": {"columns": ["a", "a"], "data": []}}, "more than once"),
        ({"dataframe_split": {"columns": ["a"], "data": [[1], [1, 2]]}}, "row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_with_the_cause(url, body, message):
    status, answer, _ = call(url, body)
    assert status == 400
    assert message in answer["message"]


def test_a_huge_body_is_refused_unread(url):
    connection = http.client.HTTPConnection(url.split("/")[2], timeout=30)
    connection.request("POST", "/invocations", headers={"Content-Length": str(10**10)})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_port_in_use_is_named(built):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = processes.ctrflow("serve", built.bundle, "--port", port)
    assert done.returncode == 2
    assert f"Port {port} cannot be used" in done.stderr


def test_a_name_follows_its_champion_and_outlasts_a_damaged_one(built, tmp_path):
    for number in (1, 2, 3):
        add_version(built, tmp_path, number)
    with open_model("ads") as model:
        model.promote(1)
        with serving("ads") as address:

            def version():
                return call(f"{address}/invocations", {"dataframe_records": ROWS})[2]["X-Model-Version"]

            assert version() == "1"
            model.promote(2)
            wait_for(lambda: version() == "2")
            assert call(f"{address}/health")[1] == {"version": 2}

        follower = Follower("ads")
        model.promote(3)
        (model.bundle(3) / "model.onnx").write_bytes(b"damaged")
        follower.refresh()
        assert follower.current.location.version == 2
