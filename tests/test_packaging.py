"""The top-level code folders reach the package through links, which a build must turn into files."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def files_in(package):
    return {
        Path(folder, name).relative_to(package): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


def test_a_wheel_built_from_the_sdist_has_every_file_and_works_read_only_without_a_home(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"),
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(source)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["ctrflow"]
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
