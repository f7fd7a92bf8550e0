"""Pointing a Prefect server's deployments at the right files, after a config or a home was moved or copied.

Deployments, their schedules and their waiting runs hold absolute paths. In a copied home the paths still name
the original, whose versions a scheduled `clean` would then delete.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

from ctrflow.environment import home
from ctrflow.flows.catalogue import FLOWS

log = logging.getLogger(__name__)

_HOME = "CTRFLOW_HOME"


def pull_steps(folder: Path) -> list[dict[str, Any]]:
    """The pull steps that start a run in `folder`. With no step, a worker copies its folder for each run."""
    return [{"prefect.deployments.steps.set_working_directory": {"directory": str(folder)}}]


def with_home(job_variables: Mapping[str, Any] | None, folder: Path | None) -> dict[str, Any]:
    """The job variables, with CTRFLOW_HOME set to `folder`, or left to the worker if that is None."""
    variables = dict(job_variables or {})
    environment = {key: value for key, value in (variables.pop("env", None) or {}).items() if key != _HOME}
    if folder:
        environment[_HOME] = str(folder)
    return variables | ({"env": environment} if environment else {})


def waiting_runs(client: SyncPrefectClient, deployment: UUID) -> list[FlowRun]:
    """The deployment's runs that no worker has taken yet, the earliest first."""
    waiting = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    )
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(
        flow_run_filter=waiting, sort=FlowRunSort.EXPECTED_START_TIME_ASC, offset=len(runs)
    ):
        runs += page
    return runs


def relocate(client: SyncPrefectClient, configs: Mapping[str, Path], has_own_database: bool) -> None:
    """Update the paths in ctrflow's deployments.

    Args:
        client: A client of the Prefect server.
        configs: The path of each config that is being deployed, by its model's name.
        has_own_database: Whether the server's database is in this home, so that all its deployments are this
            home's. On a user's server, only those of `configs` are touched.
    """
    for name, deployments in _deployments_by_model(client):
        old = Path(deployments[-1].parameters["config"])
        old_home = _home_of(deployments[-1]) or home()
        if configs.get(name, old) == old and (old_home == home() or not has_own_database):
            continue
        new = configs.get(name) or _config_of_this_home(old, old_home)
        for deployment in deployments:
            _update(client, deployment, old, new)
        if not new:
            log.warning(
                "Warning: the flows of %s are paused, since they were deployed in another home, %s, from %s. "
                "To run them here, give `ctrflow up` their config, and resume them in the dashboard.",
                name,
                old_home,
                old,
            )


def _deployments_by_model(client: SyncPrefectClient) -> Iterator[tuple[str, list[DeploymentResponse]]]:
    """Yield each model's name and deployments.

    Each list ends in a deployment that names the config. That one is updated last, so the next call of
    `relocate` notices an update that was interrupted.
    """
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(offset=len(found)):
        found += page
    ours = [deployment for deployment in found if deployment.entrypoint in {e.path for e in FLOWS.values()}]
    ours.sort(key=lambda deployment: "config" in deployment.parameters)
    for name in sorted({deployment.name for deployment in ours if "config" in deployment.parameters}):
        yield name, [deployment for deployment in ours if deployment.name == name]


def _home_of(deployment: DeploymentResponse) -> Path | None:
    folder = ((deployment.job_variables or {}).get("env") or {}).get(_HOME)
    return Path(folder) if folder else None


def _config_of_this_home(old: Path, old_home: Path) -> Path | None:
    """Find the config that came along with this home, or that stayed behind when the home was moved.

    Returns None if the only config is that of an original home which still exists.
    """
    beside = Path(os.path.normpath(home() / os.path.relpath(old, old_home)))
    if beside != old and beside.is_file():
        return beside
    return old if old.is_file() and not old_home.exists() else None


def _update(client: SyncPrefectClient, deployment: DeploymentResponse, old: Path, new: Path | None) -> None:
    """Replace the config path `old` by `new`. Without `new`, pause the deployment and delete its runs."""
    # Data and outputs follow the config only if the whole project has moved, and its home with it.
    has_project_moved = _home_of(deployment) not in (None, home())

    def moved(parameters: Mapping[str, Any]) -> dict[str, Any]:
        changed = dict(parameters)
        if new and changed.get("config") == str(old):
            changed["config"] = str(new)
        for key in ("data", "output"):
            if (
                new
                and has_project_moved
                and (path := Path(changed.get(key) or "")).is_relative_to(old.parent)
            ):
                changed[key] = str(new.parent / path.relative_to(old.parent))
        return changed

    for schedule in deployment.schedules:
        if schedule.parameters and moved(schedule.parameters) != schedule.parameters:
            client.update_deployment_schedule(
                deployment.id, schedule.id, parameters=moved(schedule.parameters)
            )
    for run in waiting_runs(client, deployment.id):
        with suppress(ObjectNotFound):
            if new:
                client.update_flow_run(run.id, parameters=moved(run.parameters))
            else:
                client.delete_flow_run(run.id)
    update = DeploymentUpdate(
        parameters=moved(deployment.parameters),
        pull_steps=pull_steps((new or old).parent),
        job_variables=with_home(deployment.job_variables, home() if _home_of(deployment) else None),
        paused=deployment.paused or not new,
    )
    client.update_deployment(deployment.id, update)
