"""The test rows are scored once for each bundle, on a GPU where that pays."""

import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.promotion import PromotionConfig
from ctrflow.data.splitting.stage import partitions, read_part
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.partitions import read_partition, write_partition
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


def zero_one_score(path):
    np.load(path, mmap_mode="r+")[1] = 0  # a row that the CPU's sample leaves out


@pytest.mark.parametrize(
    "damage", [zero_one_score, lambda path: os.truncate(path, 200), Path.unlink], ids=["row", "cut", "gone"]
)
def test_damaged_scores_of_either_model_do_not_change_the_verdict(
    built, every_operator, home, damage, caplog
):
    def log_losses():
        verdict = judge(built.bundle, every_operator.bundle, built.source, built.split, PromotionConfig())
        return verdict.outcome, {name: value for name, value in verdict.figures.items() if "logloss" in name}

    expected = log_losses()
    assert {"challenger_logloss", "champion_logloss"} <= set(expected[1])
    files = list((home / "stages").glob("scores-*/scores.npy"))
    assert len(files) == 2
    for path in files:
        damage(path)
        assert log_losses() == expected
    assert caplog.text.count("so the CPU scores the rows again") == 2


@pytest.mark.parametrize(("error", "is_kept"), [(5e-5, True), (3e-3, False), (np.nan, False)])
def test_scores_that_a_gpu_got_wrong_in_the_last_partition_are_made_again(
    built, home, tmp_path, error, is_kept
):
    bundle, split = Bundle(built.bundle), shutil.copytree(built.split, tmp_path / "split")
    [path] = partitions(split, "test")
    rows = read_partition(path)
    for number, some in enumerate(np.array_split(np.arange(len(rows)), 20)):
        write_partition(compact(rows.take(some)), path.with_name(f"piece-{number:02}.arrow"))
    path.unlink()

    class FaultyGpu(Bundle):
        def score_tables(self, tables):
            *others, last = super().score_tables(tables)
            return [*others, last + np.float32(error)]

    scorer = SplitScorer(bundle, split, "cpu")
    scorer.bundle = FaultyGpu(built.bundle)
    gap = np.abs(scorer.test_scores() - bundle.score_table(rows)).max()
    assert gap == pytest.approx(error if is_kept else 0, abs=1e-6)
    assert (scorer.bundle is bundle) != is_kept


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
