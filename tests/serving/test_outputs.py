"""A model with several outputs and a vector input, over each protocol."""

import csv
import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc
import tritonclient.http
from openapi_spec_validator import validate
from tritonclient.utils import InferenceServerException

import ctrflow
from ctrflow.bundle.scoring import Bundle
from ctrflow.evaluation.drift import window
from ctrflow.serving.triton.export import export_to_triton
from tests import processes
from tests.processes import call, missing, serving
from tests.serving.traffic import infer
from tests.triton_server import INSTALL, find_triton, triton_serving
from tests.videos import LENGTH, OUTPUTS, TITLES, build_videos, video_log

LOG = video_log(5, seed=3)
TENSORS = {
    "user": LOG["user"].cast("string").to_numpy(),
    "seconds": LOG["seconds"].to_numpy(),
    "title": np.where(np.arange(5)[:, None] == 3, np.nan, TITLES[:5]).astype(np.float32),  # one is null
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its side table is not carried, so every request must hold the vector."""
    folder, join = (
        tmp_path_factory.mktemp("outputs"),
        {"path": "videos.parquet", "key": "video", "bundle": False},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return build_videos(folder, video_log(2000), data={"join": [join]}, train={"epochs": 2}).bundle


@pytest.fixture(scope="module")
def expected(bundle):
    return ctrflow.load(bundle).predict_all(TENSORS)


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


def records():
    titles = [None if np.isnan(title[0]) else title.tolist() for title in TENSORS["title"]]
    return [row | {"title": title} for row, title in zip(LOG.to_pylist(), titles, strict=True)]


def assert_same(found, expected):
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=1e-6)


def test_invocations_gives_each_label_beside_the_predictions(server, expected):
    answer = call(f"{server.url}/invocations", {"dataframe_records": records()})[1]
    assert_same({"score": answer.pop("predictions"), **answer}, expected)
    status, error, _ = call(
        f"{server.url}/invocations", {"dataframe_records": [records()[0] | {"title": [1, 2]}]}
    )
    assert status == 400
    assert f"length 2, not {LENGTH}. Send {LENGTH} numbers, or null." in str(error)


@pytest.mark.parametrize(("library", "binary"), [(tritonclient.http, True), (tritonclient.grpc, None)])
def test_the_protocol_gives_all_outputs_or_those_asked_for(server, expected, library, binary):
    address = server.grpc if library is tritonclient.grpc else server.url.removeprefix("http://")
    with library.InferenceServerClient(address) as client:
        result = infer(library, client, TENSORS, binary=binary)
        assert_same({name: result.as_numpy(name) for name in OUTPUTS}, expected)
        result = infer(library, client, TENSORS, outputs=[library.InferRequestedOutput("score_liked")])
        np.testing.assert_allclose(result.as_numpy("score_liked"), expected["score_liked"], atol=1e-6)
        assert result.as_numpy("score") is None
        with pytest.raises(InferenceServerException, match='Did you mean "score_liked"'):
            infer(library, client, TENSORS, outputs=[library.InferRequestedOutput("score_like")])


def test_the_metadata_and_openapi_follow_the_signature(server):
    metadata = call(f"{server.url}/v2/models/ads")[1]
    assert {"name": "title", "datatype": "FP32", "shape": [-1, LENGTH]} in metadata["inputs"]
    assert [output["name"] for output in metadata["outputs"]] == OUTPUTS
    validate(document := call(f"{server.url}/openapi.json")[1])
    for path in ("/invocations", "/v2/models/ads/infer"):
        example = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert call(server.url + path, example)[0] == 200


def test_the_request_log_keeps_the_vectors_and_every_score(bundle, expected, tmp_path):
    with serving(bundle, "--request-log", tmp_path / "log") as server:
        version = call(f"{server.url}/invocations", {"dataframe_records": records()})[2]["X-Model-Version"]
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            infer(tritonclient.grpc, client, TENSORS)
    twice, logged = {name: np.tile(own, 2) for name, own in expected.items()}, pq.read_table(tmp_path / "log")
    assert_same({name: logged[f"ctrflow_{name}"].to_numpy() for name in OUTPUTS}, twice)
    rows = window.from_request_log(
        model := Bundle(bundle), [version], window.files_so_far("log", tmp_path), 100
    ).rows
    assert_same(model.signature.by_name(model.score_table(rows)), twice)


def test_predict_writes_a_column_for_each_output(bundle, expected, tmp_path):
    pq.write_table(
        LOG.append_column("title", [[row["title"] for row in records()]]), tmp_path / "rows.parquet"
    )
    names, *lines = csv.reader(
        io.StringIO(processes.ctrflow("predict", bundle, tmp_path / "rows.parquet").stdout)
    )
    assert_same(dict(zip(names, np.array(lines, float).T, strict=True)), expected)


@pytest.mark.slow
def test_triton_inference_server_takes_the_vector_and_gives_each_output(bundle, expected, tmp_path):
    if not find_triton():
        missing(f"needs Triton's server: {INSTALL}")
    export_to_triton(str(bundle), tmp_path / "models")
    with (
        triton_serving(tmp_path / "models", tmp_path) as addresses,
        tritonclient.http.InferenceServerClient(addresses[0]) as client,
    ):
        result = infer(tritonclient.http, client, {name: own.reshape(5, -1) for name, own in TENSORS.items()})
    assert_same({name: result.as_numpy(name)[:, 0] for name in OUTPUTS}, expected)
