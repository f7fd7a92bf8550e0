"""The top-level code folders reach the package through links, which a build must turn into files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient

import ctrflow
from tests.processes import call, serving
from tests.synthetic import NVTABULAR_IF_INSTALLED, click_log, settings, write_log

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def files_in(package):
    return {
        Path(folder, name).relative_to(package): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


@pytest.fixture
def site(tmp_path):
    """A folder into which pip has installed a wheel that was built from the sdist."""
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    install = ["pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", *install, *source.glob("dist/*.whl")], check=True)
    shutil.rmtree(source)
    return site


def test_a_wheel_has_every_file_and_works_read_only_without_a_home(site, tmp_path):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "ctrflow"}
    assert files_in(site / "ctrflow") == files_in(ROOT / "ctrflow")

    # Neither the install nor the home can hold a cache. Files stand in the way, since root ignores modes.
    for folder in {path.parent for path in site.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (tmp_path / "user").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "NUMBA_"))}
    environment |= {"PYTHONPATH": str(site), "HOME": str(tmp_path / "user"), "TMPDIR": str(tmp_path)}
    code = """
import json, sys, ctrflow.cli.main, ctrflow.flows.pipeline, ctrflow.flows.upkeep, ctrflow.kernels
from ctrflow.serving.http.bodies import read_json
assert read_json(b"\\xef\\xbb\\xbf{}") == {}  # a byte order mark sends it through compiled code
print(json.dumps([m.__file__ for name, m in sys.modules.items() if name.startswith("ctrflow")]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert list(tmp_path.glob("ctrflow-cache-*/ctrflow.serving.http.bodies.*.nbc"))
    assert all(Path(file).is_relative_to(site) for file in json.loads(output))


def test_an_installed_wheel_runs_a_pipeline_and_serves_it_outside_the_checkout(site, tmp_path):
    write_log(tmp_path, log := click_log())
    (tmp_path / "ads.yaml").write_text(json.dumps(settings(features=NVTABULAR_IF_INSTALLED)))
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = """
import json, sys, ctrflow
promoted = ctrflow.run("ads.yaml").promoted
print(json.dumps([promoted, [m.__file__ for name, m in sys.modules.items() if name.startswith("ctrflow")]]))
"""
    promoted, files = json.loads(subprocess.check_output([sys.executable, "-c", code], **installed))
    assert promoted
    assert all(Path(file).is_relative_to(site) for file in files)
    status = subprocess.check_output([site / "bin/ctrflow", "status", "ads"], text=True, **installed)
    assert "the champion is version 1" in status

    rows = log[:5].select(["price", "user", "city", "tags"])
    with serving("ads", **installed) as server:
        answer = call(f"{server.url}/invocations", {"dataframe_records": rows.to_pylist()})[1]
        with InferenceServerClient(server.grpc, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
            inputs = client.get_model_metadata("ads").inputs  # the messages' descriptor is package data
    np.testing.assert_array_equal(np.float32(answer["predictions"]), ctrflow.load("ads").predict(rows))
    assert [tensor.name for tensor in inputs] == rows.column_names
