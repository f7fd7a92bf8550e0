import re
import runpy
import shutil
import sys

import numpy as np
import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.loading import check_config, load_config
from ctrflow.training.report import TrainingReport
from ctrflow.training.resolving import resolve_config
from tests.manual import IN_THE_CONFIG, PAGES, ROOT, code, parse_yaml
from tests.synthetic import build, click_log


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
    assert np.isfinite(Bundle(built.bundle).score_rows(click_log(1))).all()
    for name in ("model.onnx", "manifest.json"):
        assert b"attention.py" not in (built.bundle / name).read_bytes()


def test_the_model_on_the_models_page_passes_the_checks_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_models.py").write_text(*code("models", "python"))
    (tmp_path / "ads.yaml").write_text(*(text for text in code("models", "yaml") if "my_models" in text))
    config = resolve_config(load_config(tmp_path / "ads.yaml"), tmp_path)
    assert sys.modules.pop("my_models").Net(1, 2, 16, **config.model.options).layers[0].out_features == 128


def test_the_code_on_the_kernels_page_runs():
    names = {}
    exec("".join(code("kernels", "python")), names)
    assert names["out"].shape == (2, 24)
    assert not names["skipped"]


def test_the_caches_example_gives_the_same_sums_from_fewer_rows():
    exec("".join(code("cache", "python")), n := {})
    assert len(n["fewer"]) < len(n["indices"])
    assert n["table"][n["fewer"]].sum() == pytest.approx(n["weight"][n["indices"]].sum())


def test_the_configs_in_the_docs_load():
    configs = [text for page in PAGES for text in code(page, "yaml")]
    assert len(configs) >= 2
    for text in configs:
        if not text.startswith(IN_THE_CONFIG):  # those are loaded as their pages are followed
            fields = parse_yaml(text)  # one without a name replaces a few sections of the README's
            whole = fields if "name" in fields else parse_yaml(configs[0]) | fields
            assert check_config(whole, text).name in ("ads", "news")
