"""How a flow run's end shows in Prefect and in the registry, on a real Prefect server."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from uuid import uuid4

import prefect
import pytest
from prefect.client.orchestration import get_client
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.server.api.server import SubprocessASGIServer
from prefect.settings import temporary_settings

from ctrflow import InputError
from ctrflow.evaluation.gate.verdict import LEAK, Check, Verdict
from ctrflow.flows import upkeep
from ctrflow.flows.embedded import flush_prefect_queues
from ctrflow.flows.running import options, run_flow_once
from ctrflow.registry.notes import LastRun
from ctrflow.registry.stored_model import StoredModel
from ctrflow.registry.versions import open_model
from ctrflow.tasks.gate_notices import announce_verdict
from ctrflow.tasks.links import flow_run_url
from ctrflow.tasks.results import MoveResult
from tests.flows.project import events, newest_artifact
from tests.processes import call_prefect, free_port, wait_for
from tests.registry.versions import add_version

pytestmark = pytest.mark.slow


@pytest.fixture
def model(built, tmp_path):
    assert [add_version(built, tmp_path, number) for number in (1, 2)] == [1, 2]
    with open_model("ads") as model:
        yield model


def flow_that(work):
    return prefect.flow(**options("monitor"))(lambda name: run_flow_once(work))


def ending_in(outcome, reason="it is so"):
    return flow_that(lambda: MoveResult(name="ads", version=1, reason=reason, outcome=outcome))


def stored(server, state):
    """The flow run that ended in this state, and its log."""
    flush_prefect_queues()
    run = str(state.state_details.flow_run_id)
    logs = call_prefect(f"{server}/logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})
    return call_prefect(f"{server}/flow_runs/{run}"), json.dumps(logs)


def test_the_verdict_names_the_state_and_automations_on_completed_fire_once(model, prefect_url):
    by_type = {"prefect.state-type": "COMPLETED"}
    triggers = {
        "by name": EventTrigger(expect={"prefect.flow-run.Completed"}),
        "by type": EventTrigger(expect={"prefect.flow-run.*"}, match=by_type),
    }
    with get_client(sync_client=True) as client:
        for name, trigger in triggers.items():
            client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[DoNothing()]))

    expected = {
        "stuck": ("Stuck", ["needs-attention"]),
        "no drift": ("No drift", []),
        "done": ("Completed", []),
    }
    for outcome, (name, tags) in expected.items():
        state = ending_in(outcome)("ads", return_state=True)
        run, logs = stored(prefect_url, state)
        assert (run["name"], run["state_type"], run["state_name"], run["tags"]) == (
            "ads",
            "COMPLETED",
            name,
            tags,
        )
        assert run["state"]["message"] == f"{outcome} (version 1). It is so."
        assert f'"{run["state"]["message"]}"' in logs
        assert state.result().outcome == LastRun.read(model, "monitor").outcome == outcome

    def firings():
        fired = events(prefect_url, "prefect.automation.triggered")
        return sorted(event["resource"]["prefect.resource.name"] for event in fired)

    wait_for(lambda: len(firings()) >= 6, pause=0.5)
    assert firings() == ["by name"] * 3 + ["by type"] * 3
    assert len(events(prefect_url, "prefect.flow-run.Completed")) == 3


def test_a_threads_log_goes_to_the_runs_server_and_starts_no_other(model, prefect_url, monkeypatch):
    """A thread does not inherit Prefect's settings, and without an address Prefect starts an open server."""
    monkeypatch.setattr(SubprocessASGIServer, "start", start := Mock(side_effect=RuntimeError))

    def work():
        with ThreadPoolExecutor() as pool:
            pool.submit(logging.getLogger("ctrflow.reader").warning, "from a thread").result()
        return MoveResult(name="ads", version=1, reason="it is so", outcome="done")

    _, logs = stored(prefect_url, flow_that(work)("ads", return_state=True))
    assert "from a thread" in logs
    start.assert_not_called()


def test_only_a_bug_gets_a_traceback_and_the_caller_gets_the_error(model, prefect_url):
    for error, has_traceback in (
        (InputError("<b>s3://me:hush@logs/a</b> is bad."), False),
        (KeyError(7), True),
    ):

        def fail(error=error):
            raise error

        with pytest.raises(type(error)):
            flow_that(fail)("ads")
        run, logs = stored(prefect_url, flow_that(fail)("ads", return_state=True))
        last, report = LastRun.read(model, "monitor"), newest_artifact(prefect_url, "monitor-ads")
        assert (run["state_name"], "Traceback" in logs) == ("Failed", has_traceback)
        assert (last.outcome, last.reason) == ("failed", run["state"]["message"])
        assert last.link.endswith(f"/v2/runs/flow-run/{run['id']}")
        assert "hush" not in logs + last.reason + str(report) and "<b>" not in str(report)
    assert last.reason == "KeyError: 7"


def test_a_note_that_cannot_be_written_only_warns(model, prefect_url, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError("the registry is read-only")

    monkeypatch.setattr(StoredModel, "write_note", refuse)
    assert upkeep.promote("ads", 2).verdict == "promoted"
    assert "the run's outcome did not reach the registry" in caplog.text
    assert newest_artifact(prefect_url, "champion-ads")["description"] == "Version 2 is the champion now"


def test_a_version_is_announced_once_and_no_notice_is_lost(model, prefect_url):
    waiting, rejected = Verdict(outcome="waiting", reason="good"), Verdict(outcome="rejected", reason="bad")
    doubt = Check(name=LEAK, status="inconclusive", reason="a leak")
    held = Verdict(outcome="inconclusive", reason="a leak", checks=(doubt,))

    announce_verdict("ads", 1, rejected)
    with temporary_settings({"api.url": f"http://127.0.0.1:{free_port()}/api", "client.max_retries": 0}):
        announce_verdict("ads", 1, waiting)  # Prefect is down, so the notice stays due
    for version, verdict in [(1, waiting), (2, held)] * 3 + [(1, rejected), (1, waiting), (2, waiting)]:
        announce_verdict("ads", version, verdict)

    def versions(notice):
        return [event["payload"]["version"] for event in events(prefect_url, f"ctrflow.{notice}")]

    wait_for(lambda: 2 in versions("approval"), pause=0.5)
    assert (versions("approval"), versions("held")) == ([1, 1, 2], [2])


@pytest.mark.parametrize("address", ["https://team/prefect", "https://me:hush@team/prefect/v2/"])
def test_links_lead_to_the_current_interface(address):
    with temporary_settings({"ui_url": address}):
        assert flow_run_url(run := uuid4()) == f"https://team/prefect/v2/runs/flow-run/{run}"
