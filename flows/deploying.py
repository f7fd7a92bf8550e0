"""A pipeline's deployments and their schedules, in a Prefect work pool."""

import logging
import os
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from ctrflow import __version__
from ctrflow.environment import home
from ctrflow.errors import InputError, quote
from ctrflow.flows.automations import set_automations
from ctrflow.flows.catalogue import FLOWS, QUEUES, tag
from ctrflow.tasks.pipelines import Pipeline

log = logging.getLogger(__name__)

SLUG = "config"  # of the schedule that comes from the config


def deploy(pipelines: Sequence[Pipeline], pool: str) -> None:
    """It can be done again at any time. What was paused in the dashboard stays paused."""
    schedules = [{flow: _schedules(pipeline, flow) for flow in FLOWS} for pipeline in pipelines]
    with get_client(sync_client=True) as client:
        _create_pool(client, pool)
        for pipeline, its in zip(pipelines, schedules, strict=True):
            made = {flow: _deploy(client, pipeline, flow, its[flow], pool) for flow in FLOWS}
            set_automations(client, pipeline.written, made["retrain"])
            timed = [
                f"{flow} at {quote(cron)}" for flow in FLOWS if (cron := pipeline.written.schedule.of(flow))
            ]
            log.info(
                "%-9s %d flows of %s; %s",
                "deployed",
                len(made),
                pipeline.name,
                ", ".join(timed) or "none is scheduled",
            )


def _schedules(pipeline: Pipeline, flow: str) -> list[DeploymentScheduleCreate]:
    section = pipeline.written.schedule
    if not (cron := section.of(flow)):
        return []
    try:
        schedule = CronSchedule(cron=cron, timezone=section.timezone)
    except ValueError:
        raise InputError(
            f'{pipeline.path}: the schedule of {flow}, {quote(cron)}, is no cron line such as "0 3 * * *".'
        ) from None
    return [DeploymentScheduleCreate(schedule=schedule, slug=SLUG)]


def _create_pool(client: SyncPrefectClient, pool: str) -> None:
    """A pool or a queue that is there already keeps its settings."""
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
    schedules: list[DeploymentScheduleCreate],
    pool: str,
) -> UUID:
    flow, is_paused = pkgutil.resolve_name(FLOWS[name].path), False
    with suppress(ObjectNotFound):
        before = client.read_deployment_by_name(f"{flow.name}/{pipeline.name}")
        is_paused, is_active = before.paused, all(its.active for its in before.schedules if its.slug == SLUG)
        schedules = [schedule.model_copy(update={"active": is_active}) for schedule in schedules]
    takes_config = "config" in flow.parameters.properties
    return client.create_deployment(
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
        schedules=schedules,
        paused=is_paused,
        tags=[tag(pipeline.name)],
        work_pool_name=pool,
        work_queue_name=FLOWS[name].queue,
        # With a registry of the team's, each worker has its own home. Otherwise the registry is in this one.
        job_variables={} if os.environ.get("MLFLOW_TRACKING_URI") else {"env": {"CTRFLOW_HOME": str(home())}},
    )
