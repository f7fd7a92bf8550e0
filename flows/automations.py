"""A pipeline's Prefect automations: a retrain on drift, notifications, and an end to runs that have died.

Automations run in Prefect's server, so they also act when a run is killed and can do nothing itself.
"""

import logging
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, RunDeployment, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectNotFound

from ctrflow.config.operations import Notice
from ctrflow.config.schema import Config
from ctrflow.flows.catalogue import WORK_ENDED, tag
from ctrflow.tasks.links import is_prefect_cloud
from ctrflow.tasks.reporting import resource

log = logging.getLogger(__name__)

SILENCE = timedelta(minutes=10)  # a run sends a heartbeat every three minutes
# How long a dead run stays in the state `UNRESPONSIVE`. Prefect looks for cancelled runs every 20 seconds.
TIME_TO_END_TASKS = timedelta(seconds=60)
SILENT, UNRESPONSIVE = "Silent", "Unresponsive"  # the states that a dead run passes through
_RUN = "prefect.flow-run."
# The states in which a run sends no heartbeats.
_WITHOUT_HEARTBEATS = (
    "Completed",
    "Failed",
    "Cancelled",
    "Crashed",
    "Suspended",
    "Scheduled",
    "AwaitingRetry",
)
_SUBJECTS: dict[Notice, str] = {
    "failure": "{{ flow.name }} {{ flow_run.state.name|lower }}",
    "promotion": "version {{ event.payload.version }} is the champion",
    "approval": "version {{ event.payload.version }} waits for approval",
    "rollback": "rolled back to version {{ event.payload.version }}",
    "drift": "drift",
    "held": "version {{ event.payload.version }} is held: the data looks wrong",
    "stuck": "retraining is stuck",
    "errors": "too many requests fail",
    "ab_test": "the A/B test of version {{ event.payload.version }} has a result",
}


def set_automations(client: SyncPrefectClient, config: Config, retrain: UUID) -> None:
    """Create, update and delete the pipeline's automations so that they match its config.

    `retrain` is the id of the deployment that drift starts. An automation that was switched off in the
    dashboard stays off.
    """
    wanted = {automation.name: automation for automation in _automations(client, config, retrain)}
    notifications = (f"notify of {notice}" for notice in _SUBJECTS)
    of_dead_runs = ("end dead runs", "end the tasks of dead runs", "mark dead runs as crashed")
    for title in ("retrain on drift", *of_dead_runs, *notifications):
        name = f"{config.name}: {title}"
        known, automation = client.read_automations_by_name(name), wanted.get(name)
        if automation and known:
            # An update sends only the fields that are set.
            fields = automation.model_dump(exclude={"owner_resource"}) | {"enabled": known[0].enabled}
            client.update_automation(known[0].id, AutomationCore.model_validate(fields))
        elif automation:
            client.create_automation(automation)
        elif known:
            client.delete_automation(known[0].id)


def _automations(client: SyncPrefectClient, config: Config, retrain: UUID) -> Iterator[AutomationCore]:
    def automation(title: str, trigger: EventTrigger, *actions: Any) -> AutomationCore:
        note = "Set from the config. Deploying it again undoes edits, but for switching this off."
        return AutomationCore(
            name=f"{config.name}: {title}", description=note, trigger=trigger, actions=list(actions)
        )

    if config.monitor.retrain:
        yield automation(
            "retrain on drift",
            _on("drift", config),
            RunDeployment(source="selected", deployment_id=retrain, parameters=None, job_variables=None),
        )
    # Only a run that has sent a heartbeat is watched: a pending one may be waiting for a machine.
    silence = EventTrigger(
        **_of_runs(config),
        posture=Posture.Proactive,
        after={f"{_RUN}heartbeat"},
        expect={f"{_RUN}heartbeat", WORK_ENDED, *(_RUN + state for state in _WITHOUT_HEARTBEATS)},
        for_each={"prefect.resource.id"},
        within=SILENCE,
    )
    message = "It sent no heartbeat for ten minutes, so its process is taken to be dead."
    # Prefect refuses to turn a run that has finished into a crashed one, so a lost event does no harm here.
    yield automation(
        "end dead runs",
        silence,
        ChangeFlowRunState(name=SILENT, state=StateType.CRASHED, message=message, force=False),
    )
    # No automation can end a task, and Prefect's server ends only the tasks of a cancelled run. So a dead
    # run is next cancelled, under a name of its own, and is marked as crashed once its tasks have ended.
    yield automation(
        "end the tasks of dead runs",
        EventTrigger(**_of_runs(config), expect={_RUN + SILENT}, for_each={"prefect.resource.id"}),
        ChangeFlowRunState(name=UNRESPONSIVE, state=StateType.CANCELLED, message=message, force=True),
    )
    still_dead = EventTrigger(
        **_of_runs(config),
        posture=Posture.Proactive,
        after={_RUN + UNRESPONSIVE},
        expect={_RUN + state for state in _WITHOUT_HEARTBEATS},
        for_each={"prefect.resource.id"},
        within=TIME_TO_END_TASKS,
    )
    yield automation(
        "mark dead runs as crashed",
        still_dead,
        ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=True),
    )
    for notice in config.notify.events if (blocks := list(_blocks(client, config))) else ():
        body = "{{ event.payload.reason }}\n{{ event.payload.link }}"
        if notice == "failure":
            body = "{{ flow_run.state.message }}\n" + _run_link()
        subject = f"{config.name}: {_SUBJECTS[notice]}"
        # Some blocks, such as Slack's, send no subject.
        actions = (
            SendNotification(block_document_id=b, subject=subject, body=f"{subject}\n{body}") for b in blocks
        )
        yield automation(f"notify of {notice}", _on(notice, config), *actions)


def _run_link() -> str:
    """The template of a flow run's address. Only the server knows its dashboard's address for certain.

    Its filter `ui_url` leads to the deprecated interface, unless that address ends in /v2.
    """
    if is_prefect_cloud():
        return "{{ flow_run|ui_url }}"
    page = "/runs/flow-run/"
    return f"{{{{ flow_run|ui_url|replace('/v2{page}', '{page}')|replace('{page}', '/v2{page}') }}}}"


def _on(notice: Notice, config: Config) -> EventTrigger:
    """The trigger that fires when this pipeline has the event behind `notice`."""
    if notice == "failure":
        return EventTrigger(**_of_runs(config), expect={f"{_RUN}Failed", f"{_RUN}Crashed"})
    # After a trigger has fired, Prefect ignores its events until the end of the window `within`.
    rest = timedelta(seconds=config.monitor.cool_down.seconds if notice in ("drift", "errors") else 0)
    return EventTrigger(
        match={"prefect.resource.id": resource(config.name)}, expect={f"ctrflow.{notice}"}, within=rest
    )


def _of_runs(config: Config) -> dict[str, Any]:
    """The fields that limit a trigger to the events of this pipeline's flow runs."""
    related = {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{tag(config.name)}"}
    return {"match": {"prefect.resource.id": f"{_RUN}*"}, "match_related": related}


def _blocks(client: SyncPrefectClient, config: Config) -> Iterator[UUID]:
    """Yield the ids of the notification blocks that the config names, and warn of those that are missing."""
    for block in config.notify.blocks:
        kind, _, name = block.partition("/")
        try:
            yield client.read_block_document_by_name(name, kind, include_secrets=False).id
        except ObjectNotFound:  # not an error: the dashboard that creates blocks may only be starting
            log.warning(
                "Warning: Prefect has no block %s, so it is not notified. Create it under Blocks in the "
                "dashboard, and then run `ctrflow deploy` with this config.",
                block,
            )
