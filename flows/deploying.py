"""Creating and updating a pipeline's deployments and schedules on a Prefect server."""

import logging
import os
import pkgutil
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import (
    DeploymentCreate,
    DeploymentScheduleCreate,
    DeploymentUpdate,
    WorkPoolCreate,
)
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from ctrflow import __version__
from ctrflow.dashboards import Dashboards, api_of_up, is_same_api
from ctrflow.environment import home
from ctrflow.errors import quote
from ctrflow.flows.automations import set_automations
from ctrflow.flows.catalogue import FLOWS, QUEUES, tag
from ctrflow.flows.redacting import URL_WITH_SECRET
from ctrflow.flows.relocating import pull_steps, relocate, waiting_runs, with_home
from ctrflow.flows.schedules import schedules_of
from ctrflow.tasks.champion_card import update_champion_card
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.wording import counted

log = logging.getLogger(__name__)

SLUG = "config"  # the name in Prefect of the schedule that comes from the config


def deploy(pipelines: Sequence[Pipeline], pool: str) -> None:
    """Deploy every flow of each pipeline to the work pool `pool`, with its schedules and automations.

    Deploying can be repeated at any time. What was paused or added in the dashboard stays as it is.
    """
    schedules = [schedules_of(pipeline.written.schedule, pipeline.path) for pipeline in pipelines]
    with get_client(sync_client=True) as client:
        is_own_server = is_same_api(str(client.api_url), api_of_up())
        # With a team's server and registry, each worker has its own home. Otherwise the runs need this one.
        folder = home() if is_own_server or not os.environ.get("MLFLOW_TRACKING_URI") else None
        _create_pool(client, pool)
        has_own_database = is_own_server and not Dashboards.find().shares_database
        relocate(client, {pipeline.name: pipeline.path for pipeline in pipelines}, has_own_database)
        for pipeline, crons in zip(pipelines, schedules, strict=True):
            made = {flow: _deploy(client, pipeline, flow, crons.get(flow), pool, folder) for flow in FLOWS}
            set_automations(client, pipeline.written, made["retrain"])
            update_champion_card(pipeline.name)  # an alias may have moved while Prefect was down
            timed = [f"{flow} at {quote(schedule.cron)}" for flow, schedule in crons.items()]
            log.info(
                "%-9s %d flows of %s; %s",
                "deployed",
                len(made),
                pipeline.name,
                ", ".join(timed) or "none is scheduled",
            )


def _create_pool(client: SyncPrefectClient, pool: str) -> None:
    """Create the work pool and its queues. A pool or a queue that exists keeps its settings."""
    with suppress(ObjectAlreadyExists):
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    for priority, (name, limit) in enumerate(QUEUES.items(), 1):
        with suppress(ObjectAlreadyExists):
            client.create_work_queue(name, concurrency_limit=limit, priority=priority, work_pool_name=pool)


def _deploy(
    client: SyncPrefectClient,
    pipeline: Pipeline,
    name: str,
    cron: CronSchedule | None,
    pool: str,
    folder: Path | None,
) -> UUID:
    """Create the deployment of the flow `name`, or update it in place so that the dashboard's edits stay.

    `folder` is the CTRFLOW_HOME of its runs, or None for the worker's own. Returns the deployment's id.
    """
    flow = pkgutil.resolve_name(FLOWS[name].path)
    try:
        before = client.read_deployment_by_name(f"{flow.name}/{pipeline.name}")
    except ObjectNotFound:
        before = client.read_deployment(client.create_deployment(client.create_flow(flow), pipeline.name))
    takes_config = "config" in flow.parameters.properties
    own = {"config": str(pipeline.path)} if takes_config else {"name": pipeline.name}
    update = DeploymentUpdate(
        version=__version__,
        description=flow.description.partition("\n")[0],
        entrypoint=FLOWS[name].path,
        pull_steps=pull_steps(pipeline.base),
        parameters=_kept_defaults(before, flow.parameters.properties) | own,
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        tags=sorted({*before.tags, tag(pipeline.name)}),
        work_pool_name=pool,
        work_queue_name=FLOWS[name].queue,
        job_variables=with_home(before.job_variables, folder),
    )
    _set_schedule(client, before, cron)
    client.update_deployment(before.id, update)
    if dropped := _drop_missed_ticks(client, before, cron):
        runs = counted(dropped, "overdue scheduled run")
        log.info("%-9s %s of %s of %s", "dropped", runs, name, pipeline.name)
    return before.id


def _kept_defaults(deployment: DeploymentResponse, names: Collection[str]) -> dict[str, Any]:
    """The default parameters that were set in the dashboard, if the flow's schema still takes them."""
    kept = {name: value for name, value in deployment.parameters.items() if name in names}
    for name in [name for name, value in kept.items() if re.search(URL_WITH_SECRET, str(value))]:
        del kept[name]
        log.warning(
            "Warning: the default %s of a flow of %s is removed, since it is a URL with a secret. "
            "Put the URL in the config.",
            *(name, deployment.name),
        )
    return kept


def _set_schedule(
    client: SyncPrefectClient, deployment: DeploymentResponse, cron: CronSchedule | None
) -> None:
    """Make `cron` the schedule that comes from the config, and keep the deployment's other schedules."""
    known = next((schedule for schedule in deployment.schedules if schedule.slug == SLUG), None)
    if (known.schedule if known else None) == cron:
        return
    schedules = [
        DeploymentScheduleCreate(
            schedule=other.schedule, active=other.active, slug=other.slug, parameters=other.parameters
        )
        for other in deployment.schedules
        if other is not known
    ]
    if cron:
        schedules.append(DeploymentScheduleCreate(schedule=cron, slug=SLUG, active=not known or known.active))
    # This replaces the schedules and nothing else. Deleting a schedule would also delete a person's backfill.
    replacement = DeploymentCreate(name=deployment.name, flow_id=deployment.flow_id, schedules=schedules)
    client.request("POST", "/deployments/", json=replacement.model_dump(mode="json", exclude_unset=True))


def _drop_missed_ticks(
    client: SyncPrefectClient, before: DeploymentResponse, cron: CronSchedule | None
) -> int:
    """Delete the scheduler's overdue runs, and return how many were deleted.

    The last overdue run of each schedule stays, if that schedule is active and has not changed.
    """
    missed = [run for run in waiting_runs(client, before.id) if _is_missed_tick(run)]
    if not before.paused:
        active = {s.id for s in before.schedules if s.active and (s.slug != SLUG or s.schedule == cron)}
        last = {run.created_by.id: run.id for run in missed if run.created_by and run.created_by.id in active}
        missed = [run for run in missed if run.id not in last.values()]
    for run in missed:
        with suppress(ObjectNotFound):
            client.delete_flow_run(run.id)
    return len(missed)


def _is_missed_tick(run: FlowRun) -> bool:
    """Whether the scheduler made this run and it is overdue. A retried run has another state name."""
    is_due = bool(run.expected_start_time and run.expected_start_time <= datetime.now(UTC))
    return is_due and run.auto_scheduled and run.state_name in ("Scheduled", "Late") and not _is_backfill(run)


def _is_backfill(run: FlowRun) -> bool:
    """Prefect marks a person's backfill as auto-scheduled too, but the scheduler makes no run in the past."""
    return bool(run.created and (due := run.expected_start_time) and run.created - due > timedelta(minutes=1))
