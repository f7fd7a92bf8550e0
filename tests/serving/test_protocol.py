"""The Open Inference Protocol, through NVIDIA's own client."""

import json
import queue
from contextlib import suppress
from itertools import cycle

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import InferenceServerException

from tests.processes import call, wait_for
from tests.serving.traffic import JSON, LOG, ROWS, arrays, infer

BAGS = [row["tags"].split("|") if row["tags"] else [] for row in ROWS]


@pytest.fixture(params=["json", "binary", "grpc"])
def client(request, server):
    is_grpc = request.param == "grpc"
    library = tritonclient.grpc if is_grpc else tritonclient.http
    with library.InferenceServerClient(
        server.grpc if is_grpc else server.url.removeprefix("http://")
    ) as made:
        binary = None if is_grpc else request.param == "binary"
        made.ask = lambda tensors, **options: infer(library, made, tensors, binary=binary, **options)
        made.form, made.library, made.plain = request.param, library, {"as_json": True} if is_grpc else {}
        yield made


def test_health_metadata_and_versions(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ads")
    assert client.get_server_metadata(**client.plain)["name"] == "ctrflow"
    about = client.get_model_metadata("ads", **client.plain)
    types = {"price": "FP64", "user": "BYTES", "city": "BYTES", "tags": "BYTES"}
    assert {tensor["name"]: tensor["datatype"] for tensor in about["inputs"]} == types
    (version,) = about["versions"]
    assert client.is_model_ready("ads", version)
    assert not client.is_model_ready("ads", "9") and not client.is_model_ready("other")
    config = client.get_model_config("ads", **client.plain)
    assert config.get("config", config)["input"][1]["data_type"] == "TYPE_STRING"
    assert version in json.dumps(client.get_model_repository_index(**client.plain))

    response = client.ask(arrays(), model_version=version, request_id="r-1").get_response(**client.plain)
    assert (response["model_name"], response["model_version"], response["id"]) == ("ads", version, "r-1")
    for options, message in (({"model_version": "9"}, 'Version "9"'), ({"model": "other"}, "no model")):
        with pytest.raises(InferenceServerException, match=message) as caught:
            client.ask(arrays(), **options)
        assert caught.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_the_servers_metadata_is_also_where_the_openapi_file_puts_it(server):
    assert call(f"{server.url}/v2/")[:2] == call(f"{server.url}/v2")[:2]


def test_every_way_of_sending_rows_gives_the_same_scores(client, expected):
    padded = np.array([bag + [""] * (12 - len(bag)) for bag in BAGS], object)
    ragged = {
        "tags__values": np.array([tag for bag in BAGS for tag in bag], object),
        "tags__offsets": np.cumsum([0, *map(len, BAGS)], dtype=np.int32),
    }
    for tensors in (
        arrays(),
        {name: values[:, None] for name, values in arrays().items()},
        arrays() | {"user": LOG["user"].to_numpy().astype(np.uint8), "unused": np.zeros(3, bool)},
        arrays() | {name: LOG[name].to_numpy().astype(np.float32) for name in ("price", "user")},
        arrays() | {"tags": padded},
        {name: values for name, values in arrays().items() if name != "tags"} | ragged,
    ):
        np.testing.assert_allclose(client.ask(tensors).as_numpy("score"), expected, atol=1e-6)


def test_ranking_null_integers_and_other_scripts(client, model):
    context = {"user": np.array([-1]), "tags": np.array([["t3", "t4", "ü"]], object)}
    context["city"] = np.array(["Łódź"], object)
    got = client.ask(arrays() | context | {"price": np.array([3, -1, 5])}, parameters={"null_integer": -1})
    rows = [{"user": None, "tags": "t3|t4|ü", "city": "Łódź", "price": price} for price in (3, None, 5)]
    np.testing.assert_allclose(got.as_numpy("score"), model.predict(rows), atol=1e-6)


def test_a_null_integer_of_zero_leaves_offsets_alone(client, model):
    bags = {"tags__values": np.array([3, 0, 4]), "tags__offsets": np.array([0, 3, 3])}
    others = {name: values[:1] for name, values in arrays().items() if name != "tags"}
    got = client.ask(others | bags, parameters={"null_integer": 0}).as_numpy("score")
    np.testing.assert_array_equal(got, model.predict(others | {"tags": [[3, 4], []]}))


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_call_that_passes_its_deadline_is_no_success(client, server):
    large = {name: values[:1] for name, values in arrays().items()} | {"price": np.ones(100_000, "f4")}
    # The deadline must pass while the server works on the call, and machines differ in how long that takes.
    deadlines = cycle([0.05, 0.025, 0.012, 0.006, 0.003])

    def is_counted():
        with suppress(InferenceServerException):
            client.ask(large, client_timeout=next(deadlines))
        return server.metric("ctrflow_requests_total", protocol="grpc", status="499")

    wait_for(is_counted, 60)


def test_compression_and_named_outputs(client, expected):
    outputs = [
        client.library.InferRequestedOutput("score", *([] if client.plain else [client.form == "binary"]))
    ]
    compression = {("" if client.plain else "request_") + "compression_algorithm": "gzip"}
    np.testing.assert_array_equal(
        client.ask(arrays(), outputs=outputs, **compression).as_numpy("score"), expected
    )
    with pytest.raises(InferenceServerException, match='no output "logit"'):
        client.ask(arrays(), outputs=[client.library.InferRequestedOutput("logit")])
    with pytest.raises(InferenceServerException, match="no classification"):
        client.ask(arrays(), outputs=[client.library.InferRequestedOutput("score", class_count=2)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"price": np.array(["1", "12 EUR"] * 10, object)}, 'row 2, column price: "12 EUR"'),
        ({"city": np.array(["a", "b"], object)}, "city has 2"),
        ({"user": np.zeros((20, 2), np.int64)}, "row 1, column user"),
        ({"tags": np.zeros((20, 2, 2), np.int64)}, 'Input "tags": its shape'),
        ({"a__values": np.arange(3), "a__offsets": np.array([0, 2])}, 'Input "a__offsets".* from 0 to 3'),
    ],
)
def test_a_bad_tensor_is_named(client, changes, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        client.ask(arrays() | changes)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


@pytest.mark.parametrize("client", ["binary", "grpc"], indirect=True)
def test_binary_values_are_never_misread(client):
    with pytest.raises(InferenceServerException, match="row 1, column user"):
        client.ask(arrays() | {"user": np.full(20, 2**24 + 1, np.float32)})
    with pytest.raises(InferenceServerException, match='Input "city": value 2 is not UTF-8'):
        client.ask(arrays() | {"city": np.array([b"a", b"\xe9"] * 10, object)})


TENSOR = {"name": "city", "datatype": "BYTES", "shape": [1]}


@pytest.mark.parametrize(
    ("tensor", "tail", "message"),
    [
        ({"data": ["a", "b"]}, b"", "needs 1 values, but its data has 2"),
        ({"data": ["a"], "datatype": "TEXT"}, b"", 'the datatype "TEXT"'),
        ({"data": [], "shape": [-1]}, b"", "its shape must be"),
        ({"data": [], "shape": [10**12, 0]}, b"", "over 5,000,000 values"),
        ({"data": [["a"], ["b", "c", "d"]], "shape": [2, 2]}, b"", "must be a list of 2"),
        ({"data": ["a"]}, b"x", "1 bytes that no binary_data_size claims"),
        ({}, b"", 'give "data"'),
        ({"parameters": {"binary_data_size": 9}}, b"\1\0\0\0a", "at most the 5 bytes"),
        ({"parameters": {"binary_data_size": 5}}, b"\xff\xff\xff\xffa", "not 1 values"),
        ({"parameters": {"binary_data_size": 6}}, b"\1\0\0\0ab", "not 1 values"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "INT32"}, b"12345", "needs 4 bytes"),
    ],
)
def test_a_body_that_contradicts_itself_is_refused(server, tensor, tail, message):
    head = json.dumps({"inputs": [TENSOR | tensor]}).encode()
    length = {"Inference-Header-Content-Length": str(len(head))}
    status, answer, _ = call(f"{server.url}/v2/models/ads/infer", head + tail, length)
    assert status == 400
    assert message in answer["error"]


@settings(max_examples=150)
@given(st.sampled_from([*TENSOR, "data", "parameters", "inputs", "outputs", "id"]), JSON)
def test_no_field_is_the_servers_fault(server, field, value):
    inputs = [TENSOR | {"name": name, "data": [1]} for name in arrays()]
    for body in ({"inputs": inputs, field: value}, {"inputs": [inputs[0] | {field: value}, *inputs[1:]]}):
        assert call(f"{server.url}/v2/models/ads/infer", body)[0] in (200, 400)


def typed_request(**fields):
    request = service_pb2.ModelInferRequest(model_name="ads", **fields)
    request.inputs.add(name="price", datatype="FP32", shape=[2], contents={"fp32_contents": [1.5, 8]})
    request.inputs.add(name="user", datatype="INT16", shape=[2], contents={"int_contents": [3, 4]})
    for name in ("city", "tags"):
        request.inputs.add(name=name, datatype="BYTES", shape=[1], contents={"bytes_contents": [b"t1"]})
    return request


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def test_grpc_takes_typed_contents_and_refuses_other_messages(channel, model):
    (raw,) = GRPCInferenceServiceStub(channel).ModelInfer(typed_request()).raw_output_contents
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    columns = {"price": [1.5, 8], "user": [3, 4], "city": ["t1"], "tags": ["t1"]}
    np.testing.assert_array_equal(np.frombuffer(raw, np.float32), model.predict(columns))


def test_grpc_refuses_typed_contents_beside_raw_ones(channel):
    request = typed_request(raw_input_contents=[bytes(8), bytes(4), b"\1\0\0\0a", b"\1\0\0\0a"])
    for number in (0, 2, 3):
        request.inputs[number].ClearField("contents")
    with pytest.raises(grpc.RpcError, match='Input "user": give all inputs as contents, or all as raw'):
        GRPCInferenceServiceStub(channel).ModelInfer(request)


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_stream_answers_in_order_and_outlasts_a_bad_request(client, expected):
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result.as_numpy("score")))
    client.infer = client.async_stream_infer
    for row in range(20):
        client.ask(
            {name: values[row : row + 1] for name, values in arrays().items() if (name, row) != ("city", 5)}
        )
    got = [results.get(timeout=60) for _ in range(20)]
    client.stop_stream()
    assert 'no column "city"' in str(got.pop(5))
    np.testing.assert_allclose(np.concatenate(got), np.delete(expected, 5), atol=1e-6)


def test_each_request_of_a_stream_has_its_own_id_also_when_it_fails(channel):
    requests = [typed_request(), typed_request(), typed_request(id="r-3", outputs=[{"name": "logit"}])]
    stream = GRPCInferenceServiceStub(channel).ModelStreamInfer
    *good, bad = stream(iter(requests), metadata=[("x-request-id", "of the stream")], timeout=60)
    assert len({response.infer_response.id for response in good}) == 2
    assert bad.infer_response.id == "r-3"
    assert bad.error_message.startswith('[request id: r-3] There is no output "logit"')
