"""Deploying again, on a real Prefect server without a worker."""

import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from operator import itemgetter
from uuid import uuid4

import prefect
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import emit_event
from prefect.runtime import flow_run

from ctrflow.dashboards import Dashboards, marked_as_up
from ctrflow.flows import automations
from ctrflow.flows.deploying import _deploy, deploy
from ctrflow.flows.embedded import flush_prefect_queues
from ctrflow.flows.running import run_flow_once
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import Result
from tests.flows.project import Project, events, keep_busy
from tests.processes import call_prefect, wait_for

pytestmark = pytest.mark.slow

HOURLY = "0 * * * *"


def test_missed_ticks_collapse_or_go_with_their_schedule_and_asked_runs_stay(
    prefect_url, server_home, tmp_path
):
    schedule = dict.fromkeys(["cron", "train", "monitor", "clean"], HOURLY)
    project = Project(tmp_path / "project", name="ticks", schedule=schedule)
    deploy([Pipeline.open(project.config)], "ticks")
    ids = {
        flow: call_prefect(f"{prefect_url}/deployments/name/ctrflow-{flow}/ticks")["id"]
        for flow in ("retrain", "train", "monitor", "clean")
    }

    def waiting(flow):
        query = {"deployments": {"id": {"any_": [ids[flow]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return [
            run["expected_start_time"][11:16]
            for run in call_prefect(f"{prefect_url}/flow_runs/filter", query)
        ]

    def backfill(flow, first, last):
        hours = {"start_time": f"2020-01-01T{first}:00Z", "end_time": f"2020-01-01T{last}:00Z"}
        call_prefect(f"{prefect_url}/deployments/{ids[flow]}/schedule", hours | {"min_runs": 9})

    call_prefect(
        f"{prefect_url}/deployments/{ids['clean']}/schedules", [{"schedule": {"cron": "30 * * * *"}}]
    )
    for flow in ids:
        backfill(flow, "01:00", "03:45")
    # The scheduler's runs differ from these only in that they were made before they were due.
    with closing(sqlite3.connect(server_home / "prefect.db", timeout=60)) as records, records:
        records.execute("UPDATE flow_run SET created = expected_start_time WHERE auto_scheduled")
    backfill("retrain", "05:00", "05:45")
    asked = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:10:00Z"}}}
    keep_busy(server_home / "prefect.db", 0.5)
    for flow in ("retrain", "monitor"):
        call_prefect(f"{prefect_url}/deployments/{ids[flow]}/create_flow_run", asked)
    assert waiting("retrain") == ["00:10", "01:00", "02:00", "03:00", "05:00"]
    assert waiting("train") == ["01:00", "02:00", "03:00"]
    assert waiting("monitor") == ["00:10", "01:00", "02:00", "03:00"]
    assert waiting("clean") == ["01:00", "01:30", "02:00", "02:30", "03:00", "03:30"]

    project.configure(name="ticks", schedule={"train": "5 * * * *", "monitor": HOURLY, "clean": HOURLY})
    deploy([pipeline := Pipeline.open(project.config)], "ticks")
    assert {flow: waiting(flow) for flow in ids} == {
        "retrain": ["00:10", "05:00"],
        "train": [],
        "monitor": ["00:10", "03:00"],
        "clean": ["03:00", "03:30"],
    }
    with get_client(sync_client=True) as client:  # the ticks that were kept outlast another restart
        _deploy(client, pipeline, "clean", CronSchedule(cron=HOURLY, timezone="UTC"), "ticks", None)
    assert waiting("clean") == ["03:00", "03:30"]


def test_what_was_added_in_the_dashboard_stays(prefect_url, tmp_path):
    project = Project(tmp_path / "project", name="edited", schedule={"tune": HOURLY})
    deploy([Pipeline.open(project.config)], "edited")

    def read():
        return call_prefect(f"{prefect_url}/deployments/name/ctrflow-tune/edited")

    added = [
        {"schedule": {"cron": "0 4 * * *"}, "active": False},
        {"schedule": {"interval": 7200}, "slug": "mine", "parameters": {"trials": 5}},
    ]
    settings = itemgetter("schedule", "active", "slug", "parameters")
    added = list(map(settings, call_prefect(f"{prefect_url}/deployments/{read()['id']}/schedules", added)))
    with get_client(sync_client=True) as client:
        edits = {"parameters": read()["parameters"] | {"trials": 3}, "job_variables": {"env": {"A": "1"}}}
        client.update_deployment(read()["id"], DeploymentUpdate(**edits, tags=["mine"], paused=True))
    for schedule in ({"tune": HOURLY}, {"tune": "5 * * * *"}, {}):
        project.configure(name="edited", schedule=schedule)
        deploy([Pipeline.open(project.config)], "edited")
        found = read()
        assert all(its in map(settings, found["schedules"]) for its in added)
        ours = [its["schedule"]["cron"] for its in found["schedules"] if settings(its) not in added]
        assert ours == list(schedule.values())
    assert (found["parameters"]["trials"], found["job_variables"]["env"]["A"]) == (3, "1")
    assert (found["tags"], found["paused"]) == (["ctrflow:edited", "mine"], True)


def test_a_default_location_stays_although_it_names_an_account(prefect_url, tmp_path):
    pipeline = Pipeline.open(Project(tmp_path / "project", name="located").config)
    deploy([pipeline], "located")
    before = call_prefect(address := f"{prefect_url}/deployments/name/ctrflow-score/located")
    parameters = before["parameters"] | {"data": "abfss://logs@account/day.parquet"}
    with get_client(sync_client=True) as client:
        client.update_deployment(before["id"], DeploymentUpdate(parameters=parameters))
    deploy([pipeline], "located")
    assert call_prefect(address)["parameters"] == parameters


def test_homes_that_share_a_prefect_database_leave_each_other_alone(prefect_url, tmp_path, monkeypatch):
    for name in ("first-home", "second-home"):
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / name / ".ctrflow"))
        with marked_as_up(Dashboards(api=prefect_url, shares_database=True), "secret"):
            deploy([Pipeline.open(Project(tmp_path / name, name=name).config)], "sharing")
    first = call_prefect(f"{prefect_url}/deployments/name/ctrflow-retrain/first-home")
    assert (first["paused"], "second-home" in str(first)) == (False, False)


def test_only_a_run_whose_heartbeats_stop_is_taken_for_dead(prefect_url, tmp_path, monkeypatch):
    monkeypatch.setattr(automations, "SILENCE", timedelta(seconds=10))  # the least that Prefect allows
    monkeypatch.setattr(automations, "TIME_TO_END_TASKS", timedelta(seconds=10))
    config = Pipeline.open(Project(tmp_path / "project", name="watched", monitor={"retrain": False}).config)
    with get_client(sync_client=True) as client:
        automations.set_automations(client, config.written, uuid4())
    flow_id, tag = call_prefect(f"{prefect_url}/flows/", {"name": "watched"})["id"], "ctrflow:watched"

    def start(state):
        return call_prefect(
            f"{prefect_url}/flow_runs/", {"flow_id": flow_id, "tags": [tag], "state": {"type": state}}
        )["id"]

    def state(run):
        return call_prefect(f"{prefect_url}/flow_runs/{run}")["state_type"]

    def beat(run):
        related = [{"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{tag}"}]
        emit_event(
            "prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run}"}, related=related
        )

    def complete_before_the_last_heartbeat():
        """That is the order in which a server sees them when the worker's clock is ahead."""
        call_prefect(f"{prefect_url}/flow_runs/{flow_run.id}/set_state", {"state": {"type": "COMPLETED"}})
        beat(flow_run.id)
        return Result(name="watched", version=None, reason="done")

    pending = start("PENDING")
    with prefect.tags(tag):
        prefect.flow(lambda: run_flow_once(complete_before_the_last_heartbeat), name="watched")()
    beat(dead := start("RUNNING"))
    flush_prefect_queues()

    def firings():
        found = events(prefect_url, "prefect.automation.triggered")
        return [its for its in found if its["resource"]["prefect.resource.name"] == "watched: end dead runs"]

    fired = wait_for(firings, pause=1)
    assert [event["payload"]["triggering_labels"] for event in fired] == [
        {"prefect.resource.id": f"prefect.flow-run.{dead}"}
    ]
    wait_for(lambda: state(dead) == "CRASHED", pause=0.5)
    assert state(pending) == "PENDING"


def test_the_deployments_in_a_copied_home_touch_only_the_copy(prefect_url, tmp_path, monkeypatch):
    """The copy's Prefect database starts as the original's, so one server stands for both."""
    api, original, copy = prefect_url, tmp_path / "original", tmp_path / "copy"

    def start_up(folder, *configs):
        monkeypatch.setenv("CTRFLOW_HOME", str(folder / ".ctrflow"))
        with marked_as_up(Dashboards(api=api), "secret"):
            deploy([Pipeline.open(config) for config in configs], "copied")

    def records(name):
        query = {"deployments": {"name": {"any_": [name]}}}
        return [call_prefect(f"{api}/{kind}/filter", query) for kind in ("deployments", "flow_runs")]

    folders = {
        "given": original / "given",
        "left-out": original / "left-out",
        "outside": tmp_path / "outside",
    }
    start_up(original, *(Project(folder, name=name).config for name, folder in folders.items()))
    for name, folder in folders.items():
        score = call_prefect(f"{api}/deployments/name/ctrflow-score/{name}")["id"]
        parameters = {"parameters": {"output": str(folder / "scores.parquet")}}
        call_prefect(f"{api}/deployments/{score}/create_flow_run", parameters)
        call_prefect(f"{api}/deployments/{score}/schedules", [{"schedule": {"cron": HOURLY}, **parameters}])

    shutil.copytree(original, copy)
    start_up(copy, copy / "given/ads.yaml")
    for name in folders:
        deployments, runs = records(name)
        assert str(original) not in str([deployments, runs])
        assert {its["job_variables"]["env"]["CTRFLOW_HOME"] for its in deployments} == {
            str(copy / ".ctrflow")
        }
        assert {its["paused"] for its in deployments} == {name == "outside"}
        expected = {"config": str(copy / name / "ads.yaml"), "output": str(copy / name / "scores.parquet")}
        assert [run["parameters"] for run in runs] == ([] if name == "outside" else [expected])
