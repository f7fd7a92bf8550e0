"""Runs whose process dies, on a Prefect server with all its services."""

import os
import signal
import sys
from datetime import timedelta
from subprocess import DEVNULL

import psutil
import pytest
from prefect.settings import temporary_settings

from ctrflow.dashboards import read_secret
from ctrflow.flows import automations
from ctrflow.flows.deploying import deploy
from ctrflow.flows.guard import client_settings
from ctrflow.registry.notes import Deployments, LastRun
from ctrflow.registry.versions import open_model
from ctrflow.tasks.pipelines import Pipeline
from tests.flows.project import Project
from tests.processes import running, wait_for
from tests.registry.versions import add_version
from tests.stack.running_up import call, running_up

pytestmark = pytest.mark.slow


def test_a_killed_runs_tasks_end_whether_or_not_its_worker_lives(built, tmp_path, monkeypatch):
    # A retrain stays in its first task for `settle`, while it watches whether the new file grows.
    (project := Project(tmp_path / "project", retrain={"settle": "1h"})).add_day(0)
    add_version(built, tmp_path, 1)
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_CANCELLATION_CLEANUP_LOOP_SECONDS", "2")
    with running_up(project) as up:

        def task_states(run):
            found = call(f"{up.api}/task_runs/filter", {"task_runs": {"flow_run_id": {"any_": [run]}}})[1]
            return [task["state_type"] for task in found]

        def start_a_retrain():
            run = call(f"{up.deployment('retrain')}/create_flow_run", {})[1]["id"]
            wait_for(lambda: task_states(run) == ["RUNNING"], pause=0.5)
            return run

        def state(run):
            return call(f"{up.api}/flow_runs/{run}")[1]["state"]

        def last_run():
            with open_model("ads") as model:
                return LastRun.read(model, "retrain")

        run = start_a_retrain()
        started = psutil.Process(up.process.pid).children(recursive=True)
        (process,) = [p for p in started if p.environ().get("PREFECT__FLOW_ENTRYPOINT") and not p.children()]
        process.kill()
        last = wait_for(last_run, pause=0.5)
        assert (state(run)["type"], task_states(run)) == ("CRASHED", ["CRASHED"])
        assert (last.outcome, last.link) == ("failed", f"{up.prefect}/v2/runs/flow-run/{run}")

        with open_model("ads") as model:  # the status page links to the form that runs it again
            assert up.deployment("retrain").endswith(str(Deployments.read(model).ids["retrain"]))

        # A team's worker has a pool of its own, which `ctrflow up` does not look after.
        monkeypatch.setattr(automations, "SILENCE", timedelta(seconds=10))  # the least that Prefect allows
        monkeypatch.setattr(automations, "TIME_TO_END_TASKS", timedelta(seconds=10))
        login = {"PREFECT_API_URL": up.api, **client_settings(read_secret())}
        with temporary_settings(login):
            deploy([Pipeline.open(project.config)], "team")
        worker = [
            sys.executable,
            "-m",
            "prefect",
            "worker",
            "start",
            "--pool",
            "team",
            "--install-policy=never",
        ]
        environment = os.environ | login | {"PREFECT_HOME": str(tmp_path / "worker")}
        environment["PREFECT_WORKER_QUERY_SECONDS"] = "1"
        with running(worker, env=environment, stdout=DEVNULL, start_new_session=True) as team:
            run = start_a_retrain()
            for process in [(parent := psutil.Process(team.pid)), *parent.children(recursive=True)]:
                process.send_signal(signal.SIGKILL)
        wait_for(lambda: state(run)["name"] == "Crashed", pause=0.5)
        assert "no heartbeat" in state(run)["message"]
        assert task_states(run) == ["CANCELLED"]
