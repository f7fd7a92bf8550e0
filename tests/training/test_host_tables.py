"""Tables in host memory against tables on the device. Without a GPU, Triton's interpreter runs the cache."""

import time

import numpy as np
import pytest
import torch

from ctrflow import InputError
from ctrflow.training.report import OPTIMIZER, TrainingReport, WarmStart
from tests.training.placed import assert_same_weights, twenty_steps, write_placed_shards
from tests.training.workers import job_in, run_alone

TINY = {"placement": "host", "gpu_percent": 0.01}  # so it has the fewest slots that it may
STATEFUL = {"embedding_optimizer": "adam", "embedding_weight_decay": 0.1, "embedding_learning_rate": 0.01}
STATEFUL |= {"average": True, "validate_every": 6, "checkpoint_every": {"seconds": 1e-9}}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_placed_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture(autouse=True)
def triton(on_triton):
    pass


def trained(folder, shards, case, **options):
    return run_alone(job_in(folder, shards, *twenty_steps(**case), **options))


@pytest.mark.parametrize(
    "case",
    [
        {"embedding_weight_decay": 0.1},
        {"model": {"linear": False, "embedding_dim": 5}, "embedding_optimizer": "sgd", "clip_norm": 0.05},
        pytest.param({"max_steps": 600, "epochs": 60, "embedding_learning_rate": 0.002}, marks=on_gpu),
    ],
    ids=str,
)
def test_a_cache_that_evicts_constantly_gives_the_weights_of_the_device(shards, tmp_path, case):
    case |= {"learning_rate": 1e-4} if "max_steps" in case else {}
    job = job_in(tmp_path / "host", shards, *twenty_steps(**case | TINY), best_weights="disk")
    assert_same_weights(run_alone(job), trained(tmp_path / "device", shards, case))
    cached = [table for table in job.plan.tables if table.place == "host"]
    fetched = (1 - TrainingReport.read(job.folder).hit_rate) * 20 * 23 * sum(t.ids_per_row for t in cached)
    assert len(job.plan.pools) == 2 and fetched > 1.5 * sum(pool.slots for pool in job.plan.pools)


@pytest.mark.slow
def test_checkpoints_and_warm_starts_pass_between_host_and_device(shards, tmp_path, caplog):
    caplog.set_level("INFO", "ctrflow")
    device, host = (trained(tmp_path / str(n), shards, STATEFUL | more) for n, more in enumerate(({}, TINY)))
    assert_same_weights(host, device)
    for name, case, source in (("a", STATEFUL, host), ("b", STATEFUL | TINY, device)):
        assert_same_weights(trained(tmp_path / name, shards, case, checkpoints=source / "checkpoint"), device)
    assert caplog.text.count("resumed at step 18") == 2
    start, case = (
        WarmStart(device, device, device / OPTIMIZER, TrainingReport.read(device)),
        STATEFUL | {"average": False},
    )
    assert_same_weights(
        *(trained(tmp_path / n, shards, c, start=start) for n, c in (("c", case), ("d", case | TINY)))
    )


@pytest.mark.slow
def test_decay_waits_for_evicted_rows_that_are_still_on_their_way(shards, tmp_path, monkeypatch):
    """The average reads the weights straight after a step."""
    from ctrflow.training.tables import host_rows

    def late(*arguments, copy=host_rows._copy):
        *_, gathers, _ = arguments
        time.sleep(0 if gathers else 0.15)
        copy(*arguments)

    monkeypatch.setattr(host_rows, "_copy", late)
    case = {"embedding_weight_decay": 0.1, "average": True, "max_steps": 9}
    assert_same_weights(
        trained(tmp_path / "host", shards, case | TINY), trained(tmp_path / "device", shards, case)
    )


def test_a_batch_that_outgrows_the_cache_is_an_error(shards, tmp_path):
    job = job_in(tmp_path / "w", shards, *twenty_steps(**TINY))
    pools = tuple(pool.model_copy(update={"slots": 30}) for pool in job.plan.pools)
    with pytest.raises(InputError, match=r"\d+ of a batch's rows found no slot.*train.gpu_percent"):
        run_alone(job.model_copy(update={"plan": job.plan.model_copy(update={"pools": pools})}))
    assert not list(job.folder.glob("*.json"))


def test_host_tables_need_a_gpu(shards, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="there is none to train on"):
        job_in(tmp_path / "w", shards, *twenty_steps(**TINY, device="cpu"))


def test_weights_differ_without_the_write_back(shards, tmp_path, monkeypatch):
    """So the tests above do see the rows that are cached at the end."""
    from ctrflow.training.tables.row_cache import RowCache

    monkeypatch.setattr(RowCache, "write_back", lambda cache: None)
    host, device = (
        trained(tmp_path / str(n), shards, {"max_steps": 2} | more) for n, more in enumerate((TINY, {}))
    )
    assert np.abs(np.load(host / "table-0.npy") - np.load(device / "table-0.npy")).max() > 1e-4
