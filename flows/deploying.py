"""A pipeline's deployments and their schedules, in a Prefect work pool."""

import logging
import os
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from ctrflow import __version__
from ctrflow.environment import home
from ctrflow.errors import quote
from ctrflow.flows.automations import set_automations
from ctrflow.flows.catalogue import FLOWS, QUEUES, tag
from ctrflow.flows.schedules import schedules_of
from ctrflow.tasks.pipelines import Pipeline

log = logging.getLogger(__name__)

SLUG = "config"  # of the schedule that comes from the config


def deploy(pipelines: Sequence[Pipeline], pool: str) -> None:
    """It can be done again at any time. What was paused in the dashboard stays paused."""
    schedules = [schedules_of(pipeline.written.schedule, pipeline.path) for pipeline in pipelines]
    with get_client(sync_client=True) as client:
        _create_pool(client, pool)
        for pipeline, its in zip(pipelines, schedules, strict=True):
            made = {flow: _deploy(client, pipeline, flow, its.get(flow), pool) for flow in FLOWS}
            set_automations(client, pipeline.written, made["retrain"])
            timed = [f"{flow} at {quote(schedule.cron)}" for flow, schedule in its.items()]
            log.info(
                "%-9s %d flows of %s; %s",
                "deployed",
                len(made),
                pipeline.name,
                ", ".join(timed) or "none is scheduled",
            )


def _create_pool(client: SyncPrefectClient, pool: str) -> None:
    """A pool or a queue that is there already keeps its settings."""
    with suppress(ObjectAlreadyExists):
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    for priority, (name, limit) in enumerate(QUEUES.items(), 1):
        with suppress(ObjectAlreadyExists):
            client.create_work_queue(name, concurrency_limit=limit, priority=priority, work_pool_name=pool)


def _deploy(
    client: SyncPrefectClient, pipeline: Pipeline, name: str, cron: CronSchedule | None, pool: str
) -> UUID:
    flow, before = pkgutil.resolve_name(FLOWS[name].path), None
    with suppress(ObjectNotFound):
        before = client.read_deployment_by_name(f"{flow.name}/{pipeline.name}")
    is_active = not before or all(its.active for its in before.schedules if its.slug == SLUG)
    takes_config = "config" in flow.parameters.properties
    deployment = client.create_deployment(
        client.create_flow(flow),
        pipeline.name,
        version=__version__,
        description=flow.description.partition("\n")[0],
        entrypoint=FLOWS[name].path,
        # Without a step, a worker would copy its own folder for every run.
        pull_steps=[{"prefect.deployments.steps.set_working_directory": {"directory": str(pipeline.base)}}],
        parameters={"config": str(pipeline.path)} if takes_config else {"name": pipeline.name},
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        schedules=[DeploymentScheduleCreate(schedule=cron, slug=SLUG, active=is_active)] if cron else [],
        paused=bool(before and before.paused),
        tags=[tag(pipeline.name)],
        work_pool_name=pool,
        work_queue_name=FLOWS[name].queue,
        # With a registry of the team's, each worker has its own home. Otherwise the registry is in this one.
        job_variables={} if os.environ.get("MLFLOW_TRACKING_URI") else {"env": {"CTRFLOW_HOME": str(home())}},
    )
    if before and (dropped := _drop_missed_ticks(client, before)):
        log.info("%-9s %d overdue scheduled run(s) of %s of %s", "dropped", dropped, name, pipeline.name)
    return deployment


def _drop_missed_ticks(client: SyncPrefectClient, before: DeploymentResponse) -> int:
    """All but the last of a schedule that goes on unchanged. It returns how many.

    Deploying replaces every schedule with one of a new id, and Prefect then deletes only those runs of the
    old ones that are not yet due.
    """
    if not (ticks := _waiting_ticks(client, before.id)):
        return 0
    current = client.read_deployment_schedules(before.id)
    missed = [run for run in ticks if not (run.created_by and run.created_by.id in {s.id for s in current})]
    earlier = [its.schedule for its in before.schedules if its.slug == SLUG]
    if not before.paused and any(its.active and its.schedule in earlier for its in current):
        last = [run for run in missed if run.created_by and run.created_by.display_value == SLUG][-1:]
        missed = [run for run in missed if run not in last]
    for run in missed:
        with suppress(ObjectNotFound):
            client.delete_flow_run(run.id)
    return len(missed)


def _waiting_ticks(client: SyncPrefectClient, deployment: UUID) -> list[FlowRun]:
    """The scheduler's runs, oldest first. One that a person has retried is in a state of another name."""
    waiting = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [deployment]}, "state": {"name": {"any_": ["Scheduled", "Late"]}}}
    )
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(
        flow_run_filter=waiting, sort=FlowRunSort.EXPECTED_START_TIME_ASC, offset=len(runs)
    ):
        runs += page
    return [run for run in runs if run.auto_scheduled and not _is_backfill(run)]


def _is_backfill(run: FlowRun) -> bool:
    """Prefect marks a person's backfill as the scheduler's too, but that makes no run in the past."""
    return bool(run.created and (due := run.expected_start_time) and run.created - due > timedelta(minutes=1))
