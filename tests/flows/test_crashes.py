"""Crashed runs that could note nothing themselves, on a real Prefect server without a worker."""

import prefect
import pytest

from ctrflow.flows.crashes import note_crashes
from ctrflow.flows.deploying import deploy
from ctrflow.flows.running import run_flow_once
from ctrflow.registry.notes import LastRun
from ctrflow.registry.versions import open_model
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import Result
from tests.flows.project import Project
from tests.processes import call_prefect
from tests.registry.versions import add_version

pytestmark = pytest.mark.slow


def test_the_next_run_notes_a_crash_unless_a_later_run_of_that_flow_has_ended(prefect_url, built, tmp_path):
    add_version(built, tmp_path, 1)
    projects = [Project(tmp_path / name, name=name) for name in ("ads", "another")]
    deploy([Pipeline.open(project.config) for project in projects], "crashes")

    def start(flow, name="ads", state="RUNNING"):
        deployment = call_prefect(f"{prefect_url}/deployments/name/ctrflow-{flow}/{name}")["id"]
        path = f"{prefect_url}/deployments/{deployment}/create_flow_run"
        return call_prefect(path, {"state": {"type": state}})["id"]

    def crash(run):
        state = {"type": "CRASHED", "message": "lost postgresql://user:s3cret@db/clicks"}
        call_prefect(f"{prefect_url}/flow_runs/{run}/set_state", {"state": state, "force": True})
        return run

    def finish(flow):
        result = Result(name="ads", version=None, reason="done")
        prefect.flow(lambda: run_flow_once(lambda: result), name=f"ctrflow-{flow}")()

    def noted(flow):
        with open_model("ads") as model:
            return LastRun.read(model, flow)

    def is_tagged(run):
        return "needs-attention" in call_prefect(f"{prefect_url}/flow_runs/{run}")["tags"]

    crash(start("retrain"))
    newest, never_started = crash(start("retrain")), crash(start("score", state="PENDING"))
    crash(start("tune", "another"))
    noticed_late = start("monitor")
    finish("monitor")
    for flow, run in (("retrain", newest), ("score", never_started)):
        assert (noted(flow).outcome, noted(flow).link[-36:], is_tagged(run)) == ("failed", run, True)
        assert noted(flow).reason.startswith("lost postgresql://") and "s3cret" not in noted(flow).reason
    assert noted("tune") is None

    crash(noticed_late)
    finish("retrain")
    note_crashes("ads")
    assert [noted(flow).outcome for flow in ("monitor", "retrain", "score")] == ["done", "done", "failed"]
