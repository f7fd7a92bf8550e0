"""Several labels and a vector column, in every way that a model can be trained."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ctrflow
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.operators.vectors import VectorFeature
from ctrflow.features.shards.files import Shard, read_shard, shard_paths, write_shard
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart
from tests.synthetic import WITHOUT_SEQUENCES
from tests.test_tasks import known
from tests.training.placed import assert_same_weights, twenty_steps, write_placed_shards
from tests.training.test_host_tables import STATEFUL, TINY, on_gpu
from tests.training.test_sharded import MIXED
from tests.training.workers import job_in, run_alone, run_together
from tests.videos import LABELS, build_videos, video_log

LENGTH = 5
EIGHT_STEPS = STATEFUL | {"max_steps": 8}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The usual shards, with a vector and two more labels. A third of those labels are missing."""
    folder, rng = write_placed_shards(tmp_path_factory.mktemp("shards")), np.random.default_rng(1)
    features = FittedFeatures.read(folder / STATE)
    vector = VectorFeature(column=Column(name="title", role="vector", length=LENGTH), scale="none")
    (folder / STATE / features.FILE).unlink()
    features.model_copy(update={"vectors": (vector,)}).write(folder / STATE)
    for path in [*shard_paths(folder, "train"), *shard_paths(folder, "validation")]:
        inputs, labels, weights = read_shard(path)
        dense = np.hstack([inputs.dense, rng.normal(size=(len(labels), LENGTH)).astype(np.float32)])
        labels = np.hstack([labels, rng.integers(-1, 2, (len(labels), 2), np.int8)])
        write_shard(Shard(Inputs(dense, inputs.ids, inputs.bags), labels, weights), path)
    return folder


@pytest.fixture(scope="module")
def on_one_device(shards, tmp_path_factory):
    return run_alone(job_in(tmp_path_factory.mktemp("one") / "weights", shards, *twenty_steps(**EIGHT_STEPS)))


def test_a_resumed_training_ends_with_the_same_weights(shards, on_one_device, tmp_path, caplog):
    caplog.set_level("INFO", "ctrflow")
    checkpoints = on_one_device / "checkpoint"
    job = job_in(tmp_path / "resumed", shards, *twenty_steps(**EIGHT_STEPS), checkpoints=checkpoints)
    assert_same_weights(run_alone(job), on_one_device)
    assert "resumed at step 6" in caplog.text


def test_two_processes_train_and_retrain_as_one_does(shards, on_one_device, tmp_path):
    report = TrainingReport.read(on_one_device)
    assert len(report.calibrations) == 3
    start = WarmStart(on_one_device, on_one_device, on_one_device / OPTIMIZER, report)
    sharded = twenty_steps(**EIGHT_STEPS, placement="sharded", processes=2, sharding=MIXED)
    cold, warm = (
        job_in(tmp_path / "cold", shards, *sharded),
        job_in(tmp_path / "warm", shards, *sharded, start),
    )
    run_together([cold, warm], tmp_path)
    assert_same_weights(cold.folder, on_one_device)
    alone = job_in(tmp_path / "alone", shards, *twenty_steps(**EIGHT_STEPS), start)
    assert_same_weights(warm.folder, run_alone(alone))


@pytest.mark.slow
def test_tables_in_host_memory_give_the_same_weights(shards, on_one_device, tmp_path, on_triton):
    job = job_in(tmp_path / "host", shards, *twenty_steps(**EIGHT_STEPS | TINY))
    assert job.plan.pools
    assert_same_weights(run_alone(job), on_one_device)


@on_gpu
@pytest.mark.parametrize("kind", WITHOUT_SEQUENCES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_learns_each_task_as_the_cpu_does_and_scores_the_same(tmp_path, kind, precision):
    log, fresh, model = video_log(), video_log(5000, seed=3), {"type": kind}
    on_cpu = build_videos(tmp_path, log, model=model)
    built = build_videos(tmp_path, log, model=model, train={"device": "cuda", "precision": precision})
    assert TrainingReport.read(built.weights).path.precision == precision
    scores, expected = (ctrflow.load(one.bundle).predict_all(fresh) for one in (built, on_cpu))
    for label in LABELS:
        ours, theirs = (roc_auc_score(*known(fresh, label, found)) for found in (scores, expected))
        assert ours > max(0.75, theirs - 0.02), label
    for name, values in ctrflow.load(built.bundle, device="cuda").predict_all(fresh).items():
        np.testing.assert_allclose(values, scores[name], atol=1e-5)
