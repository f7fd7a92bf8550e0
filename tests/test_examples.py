import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.loading import load_config
from ctrflow.training.report import TrainingReport
from ctrflow.training.resolving import resolve_config
from tests.synthetic import build, click_log

ROOT = Path(__file__).parents[1]


def test_the_embeddings_example(capsys):
    runpy.run_path(str(ROOT / "examples/embeddings.py"))
    output = capsys.readouterr().out
    loss, fewer, before = map(float, re.findall(r"[\d.]+", output))
    assert loss < 0.2
    assert fewer < 0.6 * before
    assert "same sums: True" in output


def test_the_own_model_example_learns_and_is_served_without_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(ROOT / "examples/own_model", tmp_path / "example")
    config = resolve_config(load_config(folder / "ads.yaml"), folder)
    built = build(folder, click_log(), **dict(config) | {"train": {}})
    (folder / "attention.py").unlink()
    del sys.modules["attention"]
    assert TrainingReport.read(built.weights).best.metrics.auc > 0.76
    assert np.isfinite(Bundle(built.bundle).predict(click_log(1))).all()
    for name in ("model.onnx", "manifest.json"):
        assert b"attention.py" not in (built.bundle / name).read_bytes()


def test_the_code_on_the_kernels_page_runs():
    names = {}
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)), names
    )
    assert names["out"].shape == (2, 24)
    assert not names["skipped"]


def test_the_caches_example_gives_the_same_sums_from_fewer_rows():
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/cache.md").read_text(), re.DOTALL)), n := {}
    )
    assert len(n["fewer"]) < len(n["indices"])
    assert n["table"][n["fewer"]].sum() == pytest.approx(n["weight"][n["indices"]].sum())


def test_the_configs_in_the_docs_load(tmp_path):
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    configs = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    assert len(configs) >= 2
    for text in configs:  # one without a name is a few sections of the README's
        (tmp_path / "c.yaml").write_text(
            text if re.search("^name:", text, re.MULTILINE) else configs[0] + text
        )
        assert load_config(tmp_path / "c.yaml").name == "ads"
