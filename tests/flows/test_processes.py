"""A pipeline that trains in several processes, one of which is killed."""

import psutil
import pytest

from tests.flows.project import Project
from tests.processes import wait_for


@pytest.mark.slow
def test_a_killed_process_ends_the_job_and_the_retry_resumes_it(tmp_path, home, prefect_url):
    train = {
        "processes": 2,
        "checkpoint_every": "0.001s",
        "batch_size": 64,
        "epochs": 3,
        "validate_every": 10,
    }
    (project := Project(tmp_path / "project", train=train | {"patience": 99}, retries=["0.1s"])).add_day(0)
    command = project.start("run")
    wait_for(lambda: list(home.glob("stages/.train-*.checkpoint/index.json")))
    started = psutil.Process(command.process.pid).children()
    workers = [process for process in started if process.cmdline()[-1].endswith("distributed.worker")]
    workers[0].suspend()  # so it cannot end by itself, as if it waited in NCCL
    workers[1].kill()
    wait_for(lambda: "Retry 1 of 1" in command.log, seconds=30)
    assert len(workers) == 2 and not any(process.is_running() for process in workers)

    result = command.result()
    assert "was ended by SIGKILL" in command.log and "resumed at step" in command.log
    assert result["promoted"] and result["metrics"]["auc"] > 0.75
    assert (result["trained_on"]["placement"], result["trained_on"]["processes"]) == ("sharded", 2)
