"""Noting crashed runs in the registry, from which the status page reads how each flow last ended.

A run that dies with its worker can note nothing itself, so another process copies its end from Prefect.
"""

from contextlib import suppress
from datetime import datetime

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort

from ctrflow.data.sources.urls import without_secrets
from ctrflow.flows.catalogue import FLOWS
from ctrflow.flows.states import ATTENTION
from ctrflow.registry.notes import LastRun
from ctrflow.registry.versions import NoSuchModel, open_model
from ctrflow.tasks.links import flow_run_url
from ctrflow.tasks.names import PREFIX
from ctrflow.tasks.reporting import not_fatal


def note_crashes(name: str) -> None:
    """Note and tag the newest crashed run of each of the model's deployments. A failure only warns.

    A crash is left out if another run of its flow has ended since the crashed one started. The start time is
    compared, and not the crash's, since Prefect may notice a dead run ten minutes late.
    """
    with not_fatal("the record of crashed runs", "the registry"), get_client(sync_client=True) as client:
        if not (crashes := _newest_crashes(client, name)):
            return
        with suppress(NoSuchModel), open_model(name) as model:
            for flow, run in crashes.items():
                if (last := LastRun.read(model, flow)) is None or last.time < _started(run):
                    client.update_flow_run(run.id, tags=sorted({*run.tags, ATTENTION}))
                    _as_note(run).write(model, flow)


def _newest_crashes(client: SyncPrefectClient, name: str) -> dict[str, FlowRun]:
    """The crashed run that started last, for each of the model's flows that has one."""
    of_ctrflow = FlowFilter.model_validate({"name": {"any_": [PREFIX + flow for flow in FLOWS]}})
    runs = client.read_flow_runs(
        flow_filter=of_ctrflow,
        deployment_filter=DeploymentFilter.model_validate({"name": {"any_": [name]}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": ["CRASHED"]}}}),
        sort=FlowRunSort.EXPECTED_START_TIME_DESC,
    )
    flows = {flow.id: flow.name for flow in client.read_flows(flow_filter=of_ctrflow)} if runs else {}
    return {flows[run.flow_id].removeprefix(PREFIX): run for run in sorted(runs, key=_started)}


def _started(run: FlowRun) -> datetime:
    """When the run started, or when it crashed if it never did start."""
    assert run.state
    return run.start_time or run.state.timestamp


def _as_note(run: FlowRun) -> LastRun:
    assert run.state
    return LastRun(
        time=max(run.state.timestamp, _started(run)),
        outcome="failed",
        reason=without_secrets(run.state.message or "the run crashed"),
        link=flow_run_url(run.id),
    )
