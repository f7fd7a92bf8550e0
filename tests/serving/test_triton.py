"""The export for Triton Inference Server, and the real server running it."""

import shutil

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException

import ctrflow
from ctrflow.registry.versions import open_model
from ctrflow.serving.triton.export import export_to_triton
from tests import processes
from tests.news import DAYS
from tests.processes import missing
from tests.registry.versions import add_bundle
from tests.serving.traffic import LOG, arrays, infer
from tests.synthetic import NVTABULAR_IF_INSTALLED, build, click_log
from tests.triton_server import INSTALL, find_triton, triton_serving

ODD_NAME = 'the "city" \\ Łódź'


def config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())


@pytest.mark.slow
def test_the_real_server_scores_raw_values_as_the_bundle_does(tmp_path):
    if not find_triton():
        missing(f"needs Triton's server: {INSTALL}")

    def renamed(log):
        return log.rename_columns([ODD_NAME if name == "city" else name for name in log.column_names])

    features = {"categorical": ["user", ODD_NAME]}
    features |= NVTABULAR_IF_INSTALLED
    bundle = build(tmp_path / "data", renamed(click_log(1000)), features=features, train={"epochs": 1}).bundle
    expected = ctrflow.load(bundle).predict(renamed(LOG))
    assert processes.ctrflow("export", bundle, "--to", "triton", cwd=tmp_path).returncode == 0
    shutil.rmtree(bundle)
    repository = (tmp_path / "model_repository").rename(tmp_path / "moved")
    files = set(repository.rglob("*"))

    tensors = {ODD_NAME if name == "city" else name: values[:, None] for name, values in arrays().items()}
    with triton_serving(repository, tmp_path) as addresses:
        for library, address in zip((tritonclient.http, tritonclient.grpc), addresses, strict=True):
            with library.InferenceServerClient(address) as client:
                np.testing.assert_allclose(
                    infer(library, client, tensors).as_numpy("score")[:, 0], expected, atol=1e-6
                )
                with pytest.raises(InferenceServerException, match="row 1, column price"):
                    infer(library, client, tensors | {"price": np.full((20, 1), np.inf)})
        with tritonclient.http.InferenceServerClient(addresses[0], concurrency=20) as client:
            client.infer = client.async_infer  # so that Triton batches them
            coming = [
                infer(tritonclient.http, client, {n: v[row:] for n, v in tensors.items()})
                for row in range(20)
            ]
            for row, result in enumerate(coming):
                np.testing.assert_allclose(
                    result.get_result().as_numpy("score")[:, 0], expected[row:], atol=1e-6
                )
    assert set(repository.rglob("*")) - files <= {
        *(own := repository / "ads/1/__pycache__").glob("model.*"),
        own,
    }


@pytest.mark.slow
def test_the_real_server_reads_live_features_from_the_bundle(news, tmp_path):
    if not find_triton():
        missing(f"needs Triton's server: {INSTALL}")
    log = DAYS[1][:8].drop_columns(["request", "clicked"])
    export_to_triton(str(news.bundle), tmp_path / "models")
    with (
        triton_serving(tmp_path / "models", tmp_path) as addresses,
        tritonclient.grpc.InferenceServerClient(addresses[1]) as client,
    ):
        inputs = []
        for name in log.column_names:
            inputs.append(tritonclient.grpc.InferInput(name, [len(log), 1], "BYTES"))
            inputs[-1].set_data_from_numpy(
                np.array([[str(value)] for value in log[name].to_pylist()], object)
            )
        scores = client.infer("news", inputs).as_numpy("score")[:, 0]
    np.testing.assert_allclose(scores, ctrflow.load(news.bundle).predict(log), atol=1e-6)


def test_the_last_export_is_served_and_nothing_is_overwritten(built, every_operator, tmp_path):
    for source, version, inputs in ((built, 1, 4), (every_operator, 2, 5), (built, 1, 5)):
        written = config(folder := export_to_triton(str(source.bundle), tmp_path))
        assert (list(written.version_policy.specific.versions), len(written.input)) == ([version], inputs)
    assert [tensor.name for tensor in written.input if tensor.optional] == [
        "time"
    ]  # callers may still send it
    (folder / "7").mkdir()
    with pytest.raises(ctrflow.InputError, match="ctrflow did not write"):
        export_to_triton(str(built.bundle), tmp_path)


@pytest.mark.slow
def test_the_champions_export_takes_the_challengers_new_column(built, every_operator, expected, tmp_path):
    for version in (built, every_operator):
        add_bundle(version.bundle)
    with open_model("ads") as model:
        model.promote(1)
        assert len(config(export_to_triton("ads", tmp_path / "models")).input) == 4
        model.make_challenger(2)
    written = config(export_to_triton("ads", tmp_path / "models"))
    assert [tensor.name for tensor in written.input if tensor.optional] == ["time"]
    if not find_triton():
        missing(f"needs Triton's server: {INSTALL}")
    tensors = {name: values[:, None] for name, values in arrays().items()}
    with (
        triton_serving(tmp_path / "models", tmp_path) as addresses,
        tritonclient.grpc.InferenceServerClient(addresses[1]) as client,
    ):
        for more in ({}, {"time": np.full((20, 1), "2030-01-31", object)}):
            scores = infer(tritonclient.grpc, client, tensors | more).as_numpy("score")
            np.testing.assert_allclose(scores[:, 0], expected, atol=1e-6)
