"""Several real processes against one. On a GPU, one process uses NCCL, and more share the card over Gloo."""

import json
import shutil

import numpy as np
import pytest
import torch

from ctrflow.training.checkpoints.checkpoint import CheckpointIndex
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart
from tests.training.placed import COLUMNS, arrays_of, assert_same_weights, twenty_steps, write_placed_shards
from tests.training.workers import job_in, run_alone, run_together

SPLIT, WHOLE, REPLICATED = (dict.fromkeys(COLUMNS, place) for place in ("split", "whole", "replicated"))
MIXED = {"user": "whole", "history": "split", "city": "replicated", "sixes": "split", "tags": "replicated"}
ALWAYS = {"seconds": 1e-9}
# Checkpoints are written after steps 1, 6, 12 and 18, and the last stays.
STATEFUL = {
    "embedding_optimizer": "adam",
    "embedding_weight_decay": 0.1,
    "average": True,
    "validate_every": 6,
}
STATEFUL |= {"embedding_learning_rate": 0.01, "checkpoint_every": ALWAYS}
FEWEST = 1 if torch.cuda.is_available() else 2
PROCESS_COUNTS = [FEWEST, *(pytest.param(FEWEST + more, marks=pytest.mark.slow) for more in (1, 2))]
CASES = {
    "planned": {},
    "split": {"sharding": SPLIT},
    "whole": {"sharding": WHOLE, "model": {"type": "dlrm"}},
    "replicated": {"sharding": REPLICATED, "model": {"type": "deepfm"}, "embedding_optimizer": "momentum"},
    "spare columns": {"sharding": MIXED, "model": {"linear": False, "bottom": (8,)}},
    "clipped": {"sharding": MIXED, "clip_norm": 0.05, "model": {"type": "dcn"}},
    "stateful": {"sharding": MIXED, **STATEFUL},
    "one process gets ids": {"sharding": REPLICATED | {"sixes": "split"}, "model": {"type": "wide_deep"}},
    "one process has a table": {"sharding": REPLICATED | {"tags": "whole"}, "model": {"type": "dlrm"}},
    "fewer rows than processes": {"sharding": MIXED, "batch_size": 1},
}
OTHERS = {
    "bf16 on the wire": {"sharding": MIXED, "wire": "bf16"},
    "fp16": {"sharding": MIXED, "precision": "fp16", "loss_scale": 64},
    "overflow": {"sharding": MIXED, "precision": "fp16", "loss_scale": 2**24, "embedding_optimizer": "adam"},
    "best weights on disk": {"sharding": MIXED, **STATEFUL},
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_placed_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="module")
def alone(shards, tmp_path_factory):
    """One process's folder for each case. It also goes on from the stateful one."""
    folder = tmp_path_factory.mktemp("alone")
    found = {
        name: run_alone(job_in(folder / name, shards, *twenty_steps(**case)))
        for name, case in (CASES | OTHERS).items()
    }
    return found | {"warm": run_alone(warm_job(folder / "warm", shards, found["stateful"]))}


def warm_job(folder, shards, earlier, **changes):
    start = WarmStart(earlier, earlier, earlier / OPTIMIZER, TrainingReport.read(earlier))
    return job_in(folder, shards, *twenty_steps(**CASES["stateful"], **changes), start)


@pytest.fixture(scope="module", params=PROCESS_COUNTS)
def together(request, shards, alone, tmp_path_factory):
    """Each case's job, once it has run."""
    folder, sharded = (
        tmp_path_factory.mktemp("together"),
        {"placement": "sharded", "processes": request.param},
    )

    def job(name, case, **options):
        return job_in(folder / name, shards, *twenty_steps(**case | sharded), **options)

    jobs = {
        name: job(name, case, **({"best_weights": "disk"} if "disk" in name else {}))
        for name, case in (CASES | OTHERS).items()
    }
    jobs["warm"] = warm_job(folder / "warm", shards, alone["stateful"], **sharded)
    resumed = CASES["stateful"] | {"sharding": SPLIT}
    of_one = shutil.copytree(alone["stateful"] / "checkpoint", folder / "of one")  # resuming changes it
    jobs["resumed from one"] = job("from one", resumed, checkpoints=of_one)
    jobs["resumed"] = job("resumed", resumed | {"sharding": WHOLE}, checkpoints=jobs["stateful"].checkpoints)
    random = CASES["stateful"] | {"model": {"dropout": 0.3}}
    jobs["dropout"] = job("dropout", random)
    jobs["dropout, resumed"] = job("again", random, checkpoints=jobs["dropout"].checkpoints)
    run_together(list(jobs.values()), folder)
    return jobs


def steps_taken(job):
    """Rather than resumed."""
    return json.loads((job.folder / "sent-0.json").read_text())["steps"]


@pytest.mark.parametrize("name", [*CASES, "warm", "best weights on disk"])
def test_several_processes_give_the_weights_of_one(together, alone, name):
    assert_same_weights(together[name].folder, alone[name])
    ours, expected = (TrainingReport.read(folder) for folder in (together[name].folder, alone[name]))
    assert (ours.path.placement, ours.path.processes) == ("sharded", len(together[name].plan.processes))
    for one, other in zip(ours.history, expected.history, strict=True):
        assert one.train_logloss == pytest.approx(other.train_logloss, abs=1e-5)
        assert one.metrics.logloss == pytest.approx(other.metrics.logloss, abs=1e-5)


def test_twenty_steps_move_the_weights_far_more_than_that(alone, shards, tmp_path):
    before, after = map(
        arrays_of, (run_alone(job_in(tmp_path / "w", shards, *twenty_steps(max_steps=1))), alone["split"])
    )
    assert all(np.abs(after[name] - before[name]).max() > 1e-3 for name in before if name.startswith("table"))


@pytest.mark.parametrize("name", ["bf16 on the wire", "fp16"])
def test_sixteen_bits_stay_near(together, alone, name):
    ours, expected = arrays_of(together[name].folder), arrays_of(alone[name])
    assert 1e-7 < np.abs(ours["table-1.npy"] - expected["table-1.npy"]).max() < 0.01


def test_an_overflow_skips_the_step_of_every_table_and_process(together):
    ours = arrays_of(together["overflow"].folder)
    assert 0 < ours["adam-steps.npy"] == ours["adam-tables-steps.npy"] < 20
    assert all(np.isfinite(values).all() for values in ours.values())


@pytest.mark.parametrize("name", ["resumed from one", "resumed"])
def test_a_checkpoint_resumes_under_another_placement(together, alone, name):
    assert steps_taken(together[name]) == 2
    assert_same_weights(together[name].folder, alone["stateful"])


def test_a_checkpoint_of_several_processes_resumes_in_one(together, alone, shards, tmp_path, caplog):
    checkpoints = shutil.copytree(together["stateful"].checkpoints, tmp_path / "copy")  # resuming changes it
    assert len(CheckpointIndex.read(checkpoints).files) == len(together["stateful"].plan.processes)
    with caplog.at_level("INFO", "ctrflow"):
        resumed = run_alone(
            job_in(tmp_path / "w", shards, *twenty_steps(**STATEFUL), checkpoints=checkpoints)
        )
    assert "resumed at step 19" in caplog.text  # where the job that resumed it has left it
    assert_same_weights(resumed, alone["stateful"])


def test_the_same_processes_resume_bit_for_bit(together):
    assert steps_taken(together["dropout, resumed"]) == 2
    assert_same_weights(together["dropout, resumed"].folder, together["dropout"].folder, tolerance=0)


@pytest.mark.parametrize("name", ["planned", "split", "spare columns", "bf16 on the wire"])
def test_the_plan_counts_the_bytes_that_are_sent(together, name):
    job = together[name]
    if (count := len(job.plan.processes)) == 1:
        return pytest.skip("one process sends nothing")
    for rank, planned in enumerate(job.plan.processes):
        sent = json.loads((job.folder / f"sent-{rank}.json").read_text())
        assert sent["vectors"] / 20 == planned.sent_vectors
        assert sent["ids"] / 20 == pytest.approx(planned.sent_ids, rel=0.2)
        # The dense buffer pads each parameter, which shows in a model this small.
        assert sent["summed"] / 20 * 2 * (count - 1) / count == pytest.approx(planned.sent_sums, rel=0.15)
