"""The test rows are scored once for each bundle, on a GPU where that pays."""

import logging
import shutil

import numpy as np
import pytest
import torch

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.splitting.stage import read_part
from ctrflow.evaluation.gate.judge import judge
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.evaluation.stage import evaluate_bundle
from ctrflow.features.devices import choosing


@pytest.fixture
def on_cpu(built):
    bundle = Bundle(built.bundle)
    return np.concatenate([bundle.score_table(table) for table in read_part(built.split, "test")])


def test_the_gate_reuses_the_evaluations_scores_for_a_copy_of_the_bundle(built, home, tmp_path, on_cpu):
    evaluate_bundle(built.bundle, built.split)
    [stage] = (home / "stages").glob("scores-*")
    np.testing.assert_array_equal(np.load(stage / "scores.npy"), on_cpu)
    copy = shutil.copytree(built.bundle, tmp_path / "registered")
    assert judge(copy, None, built.source, built.split, PromotionConfig()).outcome == "promoted"
    assert list((home / "stages").glob("scores-*")) == [stage]

    np.save(stage / "scores.npy", on_cpu + 0.001)  # as a faulty GPU might have given them
    verdict = judge(copy, None, built.source, built.split, PromotionConfig())
    assert verdict.outcome == "rejected"
    assert "the judged scores differ from the CPU's" in verdict.reason


def test_a_bundle_that_the_gpu_cannot_hold_is_scored_on_the_cpu(built, home, on_cpu, monkeypatch, caplog):
    def run_out(*_):
        raise torch.OutOfMemoryError

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(choosing, "MIN_GPU_ROWS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("ctrflow.bundle.gpu.backend.GpuBackend", run_out)
    np.testing.assert_array_equal(
        SplitScorer(Bundle(built.bundle), built.split, "auto").test_scores(), on_cpu
    )
    assert "on the CPU. The model does not fit in the GPU's free memory." in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_judges_as_the_cpu_does(built, home, on_cpu, monkeypatch):
    monkeypatch.setattr(choosing, "MIN_GPU_ROWS", 0)
    assert SplitScorer(Bundle(built.bundle), built.split, "cpu").bundle.backend.device == "cpu"
    scorer = SplitScorer(Bundle(built.bundle), built.split, "auto")
    assert scorer.bundle.backend.device == "cuda"
    np.testing.assert_allclose(scorer.test_scores(), on_cpu, atol=1e-5)
    assert judge(built.bundle, built.bundle, built.source, built.split, PromotionConfig()).passed
