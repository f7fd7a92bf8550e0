"""A real Dask scheduler and real worker processes, on loopback."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ctrflow import CtrflowError, InputError
from ctrflow.data.storage import partitions
from ctrflow.features import executors as workers
from tests.features.fitting import ENGINES, contents, needs_nvtabular
from tests.processes import free_port, is_listening, running, wait_for
from tests.synthetic import EVERY_OPERATOR, click_log, prepare

distributed = pytest.importorskip("distributed", reason="Dask is not installed")

DASK = [sys.executable, "-m", "dask"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Makes an import fail in another process. A lambda is sent whole, so that one need not import the tests.
hide = lambda module: sys.modules.update({module: None})  # noqa: E731


@pytest.fixture
def cluster():
    """A client, and a function that starts a worker."""
    port = free_port()
    with ExitStack() as stack:
        scheduler = [*DASK, "scheduler", "--host", "127.0.0.1", "--port", port, "--no-dashboard"]
        stack.enter_context(running([*scheduler, "--dashboard-address", "127.0.0.1:0"], **QUIET))
        wait_for(lambda: is_listening(port))
        client = stack.enter_context(distributed.Client(f"tcp://127.0.0.1:{port}", set_as_default=False))

        def start_worker(name):
            flags = ["--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard", "--name", name]
            return stack.enter_context(running([*DASK, "worker", client.scheduler.address, *flags], **QUIET))

        yield client, start_worker


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_workers_killed_while_fitting_and_while_writing_change_nothing(
    cluster, tmp_path, monkeypatch, engine
):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 100)
    (client, start_worker), log = cluster, click_log(6000)
    processes = {name: start_worker(name) for name in "abc"}
    expected = contents(prepare(tmp_path, log, features=EVERY_OPERATOR | {"engine": engine}).shards)
    client.wait_for_workers(3)
    monkeypatch.setenv("CTRFLOW_HOME", str(home := tmp_path / "shared home"))
    features = EVERY_OPERATOR | {"engine": engine, "cluster": client.scheduler.address}

    def kill_a_worker_on(task):
        def busy(dask_scheduler):
            states = dask_scheduler.workers.values()
            return [state.name for state in states if any(task in str(t.key) for t in state.processing)]

        names = wait_for(lambda: run.done() or client.run_on_scheduler(busy))
        assert not run.done(), f"it ended before a worker had {task}: {run.exception()!r}"
        processes.pop(names[0]).kill()

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(prepare, tmp_path, log, features=features)
        kill_a_worker_on("in_turn" if engine == "polars" else "level_1")
        wait_for(lambda: run.done() or list(home.glob("stages/.features-*/train/*")))
        kill_a_worker_on("in_turn")  # which is the name of every pass over the batches
        assert contents(run.result().shards) == expected


def test_a_cluster_that_cannot_do_the_work_is_named(cluster, tmp_path, monkeypatch):
    client, start_worker = cluster
    monkeypatch.setattr(workers, "EMPTY_SECONDS", 1)
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 1)
    with pytest.raises(CtrflowError, match="No Dask scheduler answers"):
        prepare(tmp_path, click_log(200), features={"cluster": f"tcp://127.0.0.1:{free_port()}"})
    with pytest.raises(CtrflowError, match="had no workers for 1 s"):
        prepare(tmp_path, click_log(200), features={"cluster": client.scheduler.address})
    start_worker("a")
    client.wait_for_workers(1)
    with (
        pytest.raises(InputError, match="cannot see"),
        workers.open_executor(client.scheduler.address, tmp_path / "no"),
    ):
        pass
    client.run_on_scheduler(hide, "ctrflow")
    with pytest.raises(InputError, match=r"scheduler .* lacks ctrflow"):
        prepare(tmp_path, click_log(200), features={"cluster": client.scheduler.address})


@needs_nvtabular
def test_the_scheduler_has_the_cures_before_it_opens_a_graph(cluster):
    """A graph names its modules in an order that the hash seed sets, and `dask.dataframe` needs a cure."""
    from ctrflow.features.engines import nvtabular_patches

    (client, start_worker), name = cluster, nvtabular_patches.__name__
    client.run_on_scheduler(hide, "nvtabular")
    with pytest.raises(InputError, match="cannot import NVTabular"), nvtabular_patches.running_on(client):
        pass
    client.run_on_scheduler(lambda: sys.modules.pop("nvtabular"))
    assert not client.run_on_scheduler(lambda: name in sys.modules)
    with nvtabular_patches.running_on(client):
        assert client.run_on_scheduler(lambda: name in sys.modules)
    start_worker("a")
    client.wait_for_workers(1)
    client.run(hide, "nvtabular")
    with pytest.raises(InputError, match="cannot import NVTabular"), nvtabular_patches.running_on(client):
        pass
