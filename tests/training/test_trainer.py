"""On a GPU these run captured, with the Triton kernels."""

import logging
import signal
import subprocess
import sys
from itertools import count, islice

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from ctrflow import CtrflowError, InputError
from ctrflow.config.train import TrainConfig
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.training.checkpoints import checkpoint
from ctrflow.training.loading import loader
from ctrflow.training.loading.sampling import sample_negatives
from ctrflow.training.loop import cuda_graph as capture
from ctrflow.training.loop import trainer
from ctrflow.training.loop.schedule import rate_share
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.report import TrainingReport
from tests.training.shards import configs, files_of, train, validation_scores, write_shards

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ALWAYS = {"seconds": 1e-9}
# All that has state: dropout, lazy decay, Adam, a schedule and the best weights.
STATEFUL = {
    "model": {"dropout": 0.2},
    "embedding_weight_decay": 0.1,
    "warmup_steps": 4,
    "validate_every": 4,
    "patience": 99,
    "checkpoint_every": ALWAYS,
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def open_trainer(shards, model=None, **changes):
    torch.manual_seed(0)
    model, config = configs(model, **changes)
    return trainer.Trainer(shards, shards, model, config, pick_device(config))


def weights_after(opened, steps):
    opened.train_on(islice(opened.loader.shuffled(0), steps))
    return torch.cat([weight.values.flatten() for weight in opened.network.weights().values()])


def test_validation_is_weighted_and_matches_scikit_learn(tmp_path):
    shards = write_shards(tmp_path / "s", weigh=lambda inputs, _: inputs.ids[:, 1] % 4 * 1e-9)
    weights = train(shards, {"linear": False}, calibrate=False, precision="fp32")
    labels, sample_weights, scores = validation_scores(shards, weights)
    metrics = TrainingReport.read(weights).best.metrics
    assert metrics.logloss == pytest.approx(log_loss(labels, scores, sample_weight=sample_weights), abs=1e-6)
    assert metrics.auc == pytest.approx(roc_auc_score(labels, scores, sample_weight=sample_weights), abs=1e-4)
    assert metrics.auc > 0.75


def test_weights_count_as_repeated_rows(tmp_path):
    """So clicks of weight 5 give the scores of data with five times the clicks."""
    shards = write_shards(tmp_path / "s", bias=-2, weigh=lambda _, labels: 1 + 4 * labels)
    labels, weights, scores = validation_scores(shards, train(shards, epochs=4, calibrate=False))
    assert np.average(labels, weights=weights) > labels.mean() + 0.25
    assert np.average(scores, weights=weights) == pytest.approx(np.average(labels, weights=weights), abs=0.06)


@pytest.mark.parametrize("calibrate", [False, True])
def test_down_sampled_scores_are_corrected(tmp_path, calibrate):
    shards = write_shards(tmp_path / "s", rows=3000, bias=-3.5)
    weights = train(shards, negative_rate=0.1, epochs=6, calibrate=calibrate)
    labels, _, scores = validation_scores(shards, weights)
    assert scores.mean() == pytest.approx(labels.mean(), rel=0.03 if calibrate else 0.25)


def test_down_sampling_keeps_every_click_with_its_own_values(tmp_path):
    shards = write_shards(tmp_path / "s", bias=-3, weigh=lambda inputs, _: inputs.ids[:, 0])

    def rows(folder):
        return {
            (
                float(s.inputs.dense[n, 0]),
                s.labels[n, 0],
                s.weights[n, 0],
                tuple(s.inputs.bags[0].take(np.array([n])).indices),
            )
            for s in map(read_shard, shard_paths(folder, "train"))
            for n in range(len(s.labels))
        }

    whole, kept = rows(shards), rows(sample_negatives(shards, 0.2, 0))
    clicks = {row for row in whole if row[1]}
    assert clicks < kept < whole
    assert len(kept - clicks) / len(whole - clicks) == pytest.approx(0.2, abs=0.03)
    with pytest.raises(InputError, match="nothing but clicks"):
        sample_negatives(shards, 1e-9, 0)


def test_calibration_mends_an_undertrained_model(tmp_path):
    shards = write_shards(tmp_path / "s", bias=-3)
    (labels, _, raw), (_, _, calibrated) = (
        validation_scores(shards, train(shards, max_steps=3, calibrate=on)) for on in (False, True)
    )
    assert raw.mean() > 2 * labels.mean()
    assert calibrated.mean() == pytest.approx(labels.mean(), rel=0.05)
    assert roc_auc_score(labels, calibrated) == pytest.approx(roc_auc_score(labels, raw), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"decay": "none", "warmup_steps": 4}, [0.25, 0.75, 1, 1, 1]),
        ({"decay": "plateau"}, [0.25] * 5),
        ({"decay": "cosine", "warmup_steps": 2}, [0.5, 1, 0.5 + 0.125**0.5, 0.5, 0]),
        ({"decay": "polynomial", "decay_floor": 0.5}, [1, 0.9, 0.8, 0.7, 0.5]),
        ({"decay": "polynomial", "decay_start": 2, "decay_steps": 4, "decay_power": 2}, [1, 1, 0.25, 0, 0]),
    ],
)
def test_schedules(options, shares):
    config = TrainConfig(**{"warmup_steps": 0, "decay_floor": 0} | options)
    assert [
        rate_share(config, step, config.warmup_steps, 10, 2) for step in (0, 2, 4, 6, 10)
    ] == pytest.approx(shares)


SGD = {"optimizer": "sgd", "embedding_optimizer": "sgd", "learning_rate": 1, "embedding_learning_rate": 1}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_and_warm_up_bound_the_whole_step(shards, precision):
    opened = open_trainer(shards, **SGD, clip_norm=0.01, warmup_steps=4, precision=precision)
    before = weights_after(opened, 0)
    assert float((weights_after(opened, 1) - before).norm()) == pytest.approx(0.01 / 4, rel=1e-3)


@pytest.mark.parametrize("kind", ["dcn_v2", "dlrm", "deepfm"])
@pytest.mark.parametrize(
    "changes", [{"precision": "bf16"}, {"precision": "fp16"}, {"clip_norm": 1e9}], ids=str
)
def test_every_way_of_stepping_follows_plain_fp32(shards, kind, changes):
    plain = open_trainer(shards, {"type": kind}, **SGD | {"learning_rate": 0.1}, precision="fp32")
    start, expected = weights_after(plain, 0), weights_after(plain, 4)
    other = open_trainer(
        shards, {"type": kind}, **SGD | {"learning_rate": 0.1, "precision": "fp32"} | changes
    )
    error = (weights_after(other, 4) - expected).norm() / (expected - start).norm()
    assert error < {"bf16": 0.1, "fp16": 0.03, None: 1e-5}[changes.get("precision")]


def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(shards):
    opened = open_trainer(shards, precision="fp16", loss_scale=2**24)
    opened.step.state()["scale"].mul_(16)
    before = weights_after(opened, 0)
    assert torch.equal(weights_after(opened, 1), before)
    assert opened.step.state()["scale"] == 2**27
    after = weights_after(opened, 14)
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.parametrize(
    "changes", [{"learning_rate": 1e30}, {"embedding_learning_rate": 1e30, "clip_norm": 1}]
)
def test_divergence_leaves_no_model_and_no_checkpoint(shards, home, changes):
    with pytest.raises(CtrflowError, match=r"diverged (in|by) step.*not finite"):
        train(shards, checkpoint_every=ALWAYS, **changes)
    assert [path for path in home.rglob("*") if path.suffix in (".npy", ".safetensors")] == []


def test_a_decay_that_would_flip_the_weights_is_refused(shards):
    with pytest.raises(InputError, match=r"embedding_weight_decay times .* 20 and 0.05"):
        train(shards, embedding_weight_decay=20)


def test_tables_that_cannot_fit_are_refused_with_their_sizes(tmp_path):
    shards = write_shards(tmp_path / "s", rows=10, table_rows=2**30)
    with pytest.raises(InputError, match=r'4,398.0 GB.*"user" \(1,073,741,82\d rows of 1024.*max_size'):
        train(shards, {"embedding_dim": 1024, "linear": False})


def test_layers_that_cannot_be_allocated_are_refused(shards):
    with pytest.raises(InputError, match=r"model\.hidden\. You tried to allocate \d+ bytes"):
        train(shards, {"hidden": [1, 10**15]})


@pytest.mark.parametrize(("steps", "warmup", "warns"), [(3, 0, True), (25, 100, True), (25, 5, False)])
def test_a_run_too_short_to_learn_gets_a_warning(shards, caplog, steps, warmup, warns):
    train(shards, epochs=25, max_steps=steps, warmup_steps=warmup)
    assert (f"ends after {steps} steps" in caplog.text) == warns


def interrupt(shards, monkeypatch, saves, **options):
    calls = count(1)

    def save(*arguments):
        checkpoint.save_checkpoint(*arguments)
        if next(calls) == saves:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "save_checkpoint", save)
        train(shards, **options)


@pytest.mark.parametrize(
    "changes", [{}, {"precision": "fp16", "clip_norm": 1, "negative_rate": 0.9}], ids=str
)
def test_a_run_that_is_resumed_often_gives_the_same_model(shards, tmp_path, monkeypatch, caplog, changes):
    monkeypatch.setattr(loader, "WINDOW_SHARDS", 1)
    monkeypatch.setattr(trainer, "STEPS_PER_CHECK", 3)
    whole = train(shards, **STATEFUL, **changes)
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "other"))
    for saves in (1, 4, 5):
        interrupt(shards, monkeypatch, saves, **STATEFUL, **changes)
    with caplog.at_level(logging.INFO, "ctrflow"):
        resumed = train(shards, **STATEFUL | {"checkpoint_every": "1h"}, **changes)
    assert "resumed at step" in caplog.text
    assert files_of(resumed) == files_of(whole)
    ours, theirs = TrainingReport.read(resumed), TrainingReport.read(whole)
    assert (ours.history, ours.calibration) == (theirs.history, theirs.calibration)
    assert not list(tmp_path.rglob("*.checkpoint"))


def test_a_process_killed_while_it_writes_a_checkpoint_resumes_from_the_one_before(
    shards, tmp_path, monkeypatch, caplog
):
    code = f"""
import os, pathlib, torch
from ctrflow.training.checkpoints import checkpoint
from tests.training.shards import train
def save(tensors, path, real=checkpoint.save_file):
    real(tensors, path)
    if "step-12-" in str(path):
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)
checkpoint.save_file = save
train(pathlib.Path({str(shards)!r}), **{STATEFUL!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    with caplog.at_level(logging.INFO, "ctrflow"):
        resumed = train(shards, **STATEFUL)
    assert "resumed at step 8" in caplog.text
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "other"))
    assert files_of(resumed) == files_of(train(shards, **STATEFUL))


def test_a_damaged_checkpoint_is_passed_over_and_a_newer_one_refused(shards, home, monkeypatch, caplog):
    interrupt(shards, monkeypatch, 1, **STATEFUL)
    (path,) = home.rglob("index.json")
    path.write_bytes(path.read_bytes().replace(b'"format": 3', b'"format": 4'))
    with pytest.raises(InputError, match="has format 4"):
        train(shards, **STATEFUL)
    path.write_bytes(path.read_bytes()[:-9])
    assert TrainingReport.read(train(shards, **STATEFUL)).history[0].step == 4
    assert "is damaged, so training starts again" in caplog.text


@needs_gpu
@pytest.mark.parametrize("kind", ["dcn_v2", "dcn", "dlrm", "deepfm", "wide_deep"])
def test_a_captured_step_equals_an_eager_one_also_as_bags_outgrow_it(shards, monkeypatch, kind):
    monkeypatch.setattr(capture, "HEADROOM", 1)
    model = {"type": kind, "dropout": 0.1, "cross_rank": 8}
    eager, captured = (weights_after(open_trainer(shards, model, cuda_graph=on), 40) for on in (False, True))
    assert torch.equal(eager, captured)


@needs_gpu
@pytest.mark.parametrize("kind", ["dcn_v2", "dcn", "dlrm", "deepfm", "wide_deep"])
def test_the_gpu_takes_the_cpus_steps(shards, kind):
    cpu, gpu = (
        open_trainer(shards, {"type": kind}, precision="fp32", device=device) for device in ("cpu", "cuda")
    )
    for name, weight in gpu.network.weights().items():
        weight.values.copy_(cpu.network.weights()[name].values)
    start, expected = weights_after(cpu, 0), weights_after(cpu, 20)
    assert (weights_after(gpu, 20).cpu() - expected).norm() < 2e-3 * (expected - start).norm()


@needs_gpu
def test_a_model_that_cannot_be_captured_is_told_the_way_out(shards):
    """In a process of its own, since a failed capture leaves the random generator unusable."""
    code = f"""
import pathlib
from ctrflow.models.dcn_v2 import DCNv2
from tests.training.shards import train
forward = DCNv2.forward
DCNv2.forward = lambda self, batch: (logits := forward(self, batch)) + logits[0, 0].item()
print(train(pathlib.Path({str(shards)!r}), cuda_graph=False).name)
train(pathlib.Path({str(shards)!r}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("train-") and "set train.cuda_graph: false" in done.stderr
