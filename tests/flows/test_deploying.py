"""Deploying again, on a real Prefect server without a worker."""

import sqlite3
from contextlib import closing

from prefect.client.orchestration import get_client
from prefect.client.schemas.schedules import CronSchedule

from ctrflow.flows.deploying import _deploy, deploy
from ctrflow.tasks.pipelines import Pipeline
from tests.flows.project import Project, keep_busy
from tests.processes import call_prefect

HOURLY = "0 * * * *"


def test_missed_ticks_collapse_or_go_with_their_schedule_and_asked_runs_stay(shared, server_home, tmp_path):
    schedule = dict.fromkeys(["cron", "train", "monitor", "clean"], HOURLY)
    project = Project(tmp_path / "project", name="ticks", schedule=schedule)
    deploy([Pipeline.open(project.config)], "ticks")
    ids = {
        flow: call_prefect(f"{shared}/deployments/name/ctrflow-{flow}/ticks")["id"]
        for flow in ("retrain", "train", "monitor", "clean")
    }

    def waiting(flow):
        query = {"deployments": {"id": {"any_": [ids[flow]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return [
            run["expected_start_time"][11:16] for run in call_prefect(f"{shared}/flow_runs/filter", query)
        ]

    def backfill(flow, first, last):
        hours = {"start_time": f"2020-01-01T{first}:00Z", "end_time": f"2020-01-01T{last}:00Z"}
        call_prefect(f"{shared}/deployments/{ids[flow]}/schedule", hours | {"min_runs": 9})

    call_prefect(f"{shared}/deployments/{ids['clean']}/schedules", [{"schedule": {"cron": "30 * * * *"}}])
    for flow in ids:
        backfill(flow, "01:00", "03:45")
    # The scheduler's runs differ from these only in that they were made before they were due.
    with closing(sqlite3.connect(server_home / "prefect.db", timeout=60)) as records, records:
        records.execute("UPDATE flow_run SET created = expected_start_time WHERE auto_scheduled")
    backfill("retrain", "05:00", "05:45")
    asked = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:10:00Z"}}}
    keep_busy(server_home / "prefect.db", 0.5)
    for flow in ("retrain", "monitor"):
        call_prefect(f"{shared}/deployments/{ids[flow]}/create_flow_run", asked)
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
        "clean": ["03:00"],
    }
    with get_client(sync_client=True) as client:  # the tick that was kept outlasts another restart
        _deploy(client, pipeline, "clean", CronSchedule(cron=HOURLY, timezone="UTC"), "ticks")
    assert waiting("clean") == ["03:00"]
