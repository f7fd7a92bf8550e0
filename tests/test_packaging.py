"""The top-level code folders reach the package through links, which a build must turn into files."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.synthetic import click_log, settings, write_log

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_runs_a_pipeline_outside_the_checkout(tmp_path):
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
    assert (site / "ctrflow/cli/movielens.yaml").is_file()

    write_log(tmp_path, click_log())
    (tmp_path / "ads.yaml").write_text(json.dumps(settings()))
    code = """
import json, sys, ctrflow
promoted = ctrflow.run("ads.yaml").promoted
print(json.dumps([promoted, [m.__file__ for name, m in sys.modules.items() if name.startswith("ctrflow")]]))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    promoted, files = json.loads(output)
    assert promoted
    assert all(Path(file).is_relative_to(site) for file in files)
