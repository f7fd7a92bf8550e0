"""The states in which flow runs end, and what follows from those states."""

from typing import Any, TypeVar
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.runtime import flow_run as current_run
from prefect.states import Completed

from ctrflow.tasks.results import Result

R = TypeVar("R", bound=Result)

# Prefect gives every completed run the same colour, so this tag marks an outcome that needs a person.
ATTENTION = "needs-attention"
COMPLETED = "Completed"


def completed_state(result: R, message: str) -> State[R]:
    """The state of a run that has this result. Whoever calls the flow still gets the result itself."""
    name = COMPLETED if result.label == "done" else result.label[:1].upper() + result.label[1:]
    return Completed(name=name, message=message, data=result)


def tag_run(needs_attention: bool) -> None:
    """Give the current run the tag `ATTENTION` if it needs a person. A retried run may lose it."""
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(current_run.id))
        if (ATTENTION in run.tags) != needs_attention:
            client.update_flow_run(run.id, tags=sorted(set(run.tags) ^ {ATTENTION}))


def emit_completed(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """A hook that emits `prefect.flow-run.Completed` for a completed run whose state has another name.

    Prefect names a state's event after the state's name, so automations that wait for a run to complete
    would not fire. This event lacks the label `prefect.state-type`, so that an automation which matches on
    that label still fires only once.
    """
    if state.name != COMPLETED:
        run = {
            "prefect.resource.id": f"prefect.flow-run.{flow_run.id}",
            "prefect.resource.name": flow_run.name,
        }
        emit_event(f"prefect.flow-run.{COMPLETED}", run)
