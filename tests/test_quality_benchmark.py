"""The quality benchmark finds its sets, and judges figures as it says."""

import importlib
import json
from pathlib import Path

import pytest

from tests.synthetic import click_log, settings, write_log


@pytest.fixture
def quality(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("quality")


def test_sets_come_from_configs_known_files_and_drafts(quality, tmp_path, capsys):
    write_log(folder := tmp_path / "data", click_log(500))
    for name in ("adult.csv.gz", "other.csv"):
        (folder / name).write_bytes((folder / "clicks.csv").read_bytes())
    (folder / "ads.yaml").write_text(json.dumps(settings()))
    assert list(quality.find_sets(folder, [], tmp_path)) == ["ads", "adult"]
    assert "Left out other.csv" in capsys.readouterr().err
    assert quality.find_sets(folder, ["absent", "clicked"], tmp_path)["other"].data.label == "clicked"


@pytest.mark.parametrize(
    ("aucs", "word", "behind"),
    [((0.79, 0.83), "PASS", "none"), ((0.77, 0.9), "FAIL", "a"), ((0.79, 0.8), "FAIL", "none")],
)
def test_the_verdict_needs_a_lead_and_no_set_far_behind(quality, aucs, word, behind):
    baselines = {"weak": quality.Run(0.6, 0, 0), "strong": quality.Run(0.8, 0, 0)}
    results = {
        name: quality.Result(1000, 500, {"fp32": [quality.Run(auc, 0, 0)]}, baselines)
        for name, auc in zip("ab", aucs, strict=True)
    }
    assert results["a"].standard_error == pytest.approx(0.014, abs=0.0002)
    (line,) = quality.verdicts(results)
    assert line.startswith(word)
    assert line.endswith(f"behind on {behind}.")
