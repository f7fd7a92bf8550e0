"""The serving image's requirements, and a server in a fresh environment that has only those."""

import json
import re
import shutil
import signal
import subprocess
import tomllib

import numpy as np
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc as triton
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ctrflow.bundle.format.manifest import SCORING_PACKAGES
from tests.infra.files import INFRA
from tests.infra.images import ROOT
from tests.infra.team import TOKEN
from tests.news import DAYS, as_requests, replayed_scores
from tests.processes import call, is_listening, program, wait_for
from tests.registry.versions import add_version
from tests.serving.traffic import infer

# The dependencies that only training, the flows and their reports use. A new one goes here, or into the list.
LEFT_OUT = {"matplotlib", "mlflow", "onnxscript", "optuna", "polars", "prefect", "psutil", "scipy", "torch"}


def requirements(file):
    lines = (line.partition("#")[0].strip() for line in (INFRA / file).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def names(listed):
    return {canonicalize_name(requirement.name) for requirement in listed}


def run(install, *words):
    environment = {"PATH": str(install / "bin"), "CTRFLOW_HOME": "home"}
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)


def test_the_list_has_each_dependency_that_is_not_left_out_and_no_version_of_its_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, listed = (
        names(map(Requirement, project["dependencies"])),
        requirements("serving-requirements.txt"),
    )
    assert needed - names(listed) == LEFT_OUT
    assert names(listed) - needed == {"boto3", "mlflow-skinny"}  # from the extra `team`, and from mlflow
    assert set(SCORING_PACKAGES) <= names(listed) <= names(requirements("constraints.txt"))
    assert not any(requirement.specifier for requirement in listed)


@pytest.mark.slow
def test_the_install_has_only_pinned_packages_and_none_of_the_training_stack(serving_install):
    frozen = run(serving_install, "pip", "list", "--format=json").stdout
    installed = {canonicalize_name(package["name"]): package["version"] for package in json.loads(frozen)}
    assert not installed.keys() & {*LEFT_OUT, "nvtabular", "merlin-core", "triton", "dask", "pandas"}
    pinned = {(canonicalize_name(pin.name), str(pin.specifier)) for pin in requirements("constraints.txt")}
    unpinned = {name for name, version in installed.items() if (name, f"=={version}") not in pinned}
    assert unpinned - {"pip", "setuptools"} == {"ctrflow"}


@pytest.mark.slow
def test_every_module_of_the_server_and_the_registry_imports_there(serving_install, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
import importlib, pkgutil, ctrflow.registry, ctrflow.serving
for package in (ctrflow.registry, ctrflow.serving):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if module.name != "ctrflow.serving.triton.model":  # it runs inside Triton Inference Server
            print(importlib.import_module(module.name).__file__)
"""
    done = run(serving_install, "python", "-c", code)
    assert done.returncode == 0, done.stderr
    assert f"{serving_install}/" in next(line for line in done.stdout.split() if "supervisor" in line)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["run ads.yaml", "up ads.yaml", "plan ads.yaml", "serve ads --wait --port 0 --device cuda"]
)
def test_a_command_that_needs_more_says_where_to_run_it(serving_install, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(INFRA / "pipelines/ads.yaml", tmp_path)
    done = run(serving_install, "ctrflow", *command.split())
    assert done.returncode != 0
    assert re.fullmatch(r"ctrflow: .* needs .* the full image, or .*\n", done.stderr)


@pytest.mark.slow
def test_it_serves_live_features_and_a_canary_from_mlflow_s3_and_valkey(team, news, tmp_path, monkeypatch):
    program("valkey-server")
    team.start("valkey")
    team.start_backends("mlflow")
    with monkeypatch.context() as patch:
        for name, value in team.environment("worker").items():
            patch.setenv(name, value)
        assert [add_version(news, tmp_path, number) for number in (1, 2)] == [1, 2]
    assert len(team.s3().glob("models/**/manifest.json")) == 2

    def ctrflow(*words):
        options = {"env": team.environment("server"), "cwd": tmp_path, "capture_output": True, "text": True}
        done = subprocess.run(["ctrflow", *words], **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wait_until_served(champion, challenger=None):
        served = {"name": "ads", "version": champion, "challenger": challenger}
        wait_for(lambda: is_listening(team.ports["server"]) and call(f"{url}/health")[1] == served)

    assert "Version 1 is the champion" in ctrflow("promote", "ads", "1")
    flags = ["--workers=1", "--canary=50", "--max-slowdown=1000", f"--request-log={tmp_path}/requests"]
    server, url = team.start("server", after=flags), f"http://127.0.0.1:{team.ports['server']}"
    wait_until_served("1")

    log = DAYS[1][:200]
    body, expected = {"dataframe_records": as_requests(log)}, replayed_scores(news.bundle, log, tmp_path)
    assert not np.allclose(call(f"{url}/invocations", body, TOKEN)[1]["predictions"], expected, atol=1e-3)
    assert call(f"{url}/events", {"dataframe_records": log.to_pylist()}, TOKEN)[1] == {"accepted": 200}
    np.testing.assert_allclose(call(f"{url}/invocations", body, TOKEN)[1]["predictions"], expected, atol=1e-5)
    address = re.search(r"gRPC at (\S+)\.$", (tmp_path / "server.log").read_text(), re.MULTILINE)[1]
    with triton.InferenceServerClient(address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        columns = {name: log[name].to_numpy() for name in body["dataframe_records"][0]}
        answer = infer(triton, client, columns, headers={"authorization": TOKEN["Authorization"]})
    np.testing.assert_allclose(answer.as_numpy("score"), expected, atol=1e-5)
    assert "The store is redis://" in ctrflow("status", "ads")

    ctrflow("promote", "ads", "2", "--challenger")
    wait_until_served("1", "2")
    answers = [call(f"{url}/invocations", body, TOKEN | {"X-Routing-Key": str(key)}) for key in range(30)]
    assert {(status, headers["X-Model-Version"]) for status, _, headers in answers} == {
        (200, "1"),
        (200, "2"),
    }
    for page in ("/", "/docs", "/docs/swagger-ui-bundle.js", "/openapi.json", "/metrics"):
        assert call(url + page, None, TOKEN)[0] == 200, page
    ctrflow("promote", "ads", "2")
    wait_until_served("2")
    assert "Version 1 is the champion of ads again" in ctrflow("rollback", "ads")
    wait_until_served("1")

    server.send_signal(signal.SIGTERM)
    assert server.wait(60) == 0
    assert sum(pq.read_metadata(file).num_rows for file in tmp_path.glob("requests/*/*.parquet")) == 33 * 200
    assert "Traceback" not in (tmp_path / "server.log").read_text()
