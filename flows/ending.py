"""What the end of a flow run leaves in Prefect, in MLflow and in the registry.

The run's work is over by then, so a failure to record it only warns.
"""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from prefect import Flow
from prefect.client.schemas.objects import FlowRun, State
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Failed

from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import CtrflowError, InputError
from ctrflow.flows.api import ask, end_tasks
from ctrflow.flows.crashes import note_crashes
from ctrflow.flows.naming import flow_name, model_name
from ctrflow.flows.states import completed_state, tag_run
from ctrflow.registry.amending import run_of
from ctrflow.registry.client import connect
from ctrflow.registry.notes import Deployments, LastRun
from ctrflow.registry.tracking import Point, RunIds, RunLog, log_run, operations_experiment
from ctrflow.registry.versions import NoSuchModel, open_model
from ctrflow.tasks.champion_card import update_champion_card
from ctrflow.tasks.links import deployment_id, flow_run_url
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.provenance import FLOW_RUN, provenance
from ctrflow.tasks.reporting import not_fatal
from ctrflow.tasks.results import Result, RunResult
from ctrflow.tasks.run_report import for_dashboard, leave_failure_report, leave_report

R = TypeVar("R", bound=Result)
_LINKED_FLOWS = ("train", "retrain", "promote", "rollback")  # the status page links to their forms


def end_with_result(result: R, pipeline: Pipeline | None) -> State[R]:
    """Record the current run's result, and return the run's final state."""
    place = None
    with not_fatal("the report", "MLflow"):
        place = _log_to_mlflow(result, pipeline)
    reason = for_dashboard(result.reason, pipeline.base if pipeline else None)
    shown = result.model_copy(update={"reason": reason})
    message, logger = f"{shown.headline}. {shown.sentence}", get_run_logger()
    (logger.warning if result.needs_attention else logger.info)("%s", message)
    with not_fatal("the run's tag"):
        tag_run(result.needs_attention)
    leave_report(flow_name(), shown, place)
    last = LastRun(
        time=datetime.now(UTC),
        outcome=result.verdict,
        reason=reason,
        version=result.version,
        is_held=isinstance(result, RunResult) and result.is_held,
        link=flow_run_url(),
    )
    _note_end(result.name, flow_name(), last)
    return completed_state(result, message)


def end_with_error(error: Exception) -> State[Any]:
    """Record the current run's failure, and return its final state, which raises `error` in the caller.

    An error that ctrflow explains is logged as its message, and any other error with its traceback.
    """
    name, config = model_name(), flow_run.parameters.get("config")
    text = str(error) if isinstance(error, CtrflowError) else f"{type(error).__name__}: {error}"
    cause = for_dashboard(text, Path(config).absolute().parent if config else None)
    get_run_logger().error("%s", text, exc_info=None if isinstance(error, CtrflowError) else error)
    with not_fatal("the run's tag"):
        tag_run(needs_attention=True)
    leave_failure_report(
        flow_name(), name, cause, _logged_run(name) if isinstance(error, InputError) else None
    )
    last = LastRun(time=datetime.now(UTC), outcome="failed", reason=cause, link=flow_run_url())
    _note_end(name, flow_name(), last)
    if (safe := without_secrets(str(error))) != str(error):  # Prefect may store the error, or its text
        error = (InputError if isinstance(error, InputError) else CtrflowError)(safe)
    return Failed(message=cause, data=error)


def end_crashed_run(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """A hook that a worker calls when a run's process has died. Prefect would leave its tasks running."""
    if not flow_run.deployment_id:
        return
    api, reason = str(get_current_settings().api.url), without_secrets(state.message or "the run crashed")
    end_tasks(api, str(flow_run.id), "CRASHED", reason)
    name = flow_run.parameters.get("name") or ask(api, f"/deployments/{flow_run.deployment_id}")["name"]
    _update_model_notes(name)


def _note_end(name: str, flow: str, last: LastRun) -> None:
    """Note a run's end on its model, if that is registered."""
    with not_fatal("the run's outcome", "the registry"), suppress(NoSuchModel), open_model(name) as model:
        last.write(model, flow)
    _update_model_notes(name)


def _update_model_notes(name: str) -> None:
    """Note the model's deployments and crashed runs in the registry, and update the champion's card."""
    with not_fatal("the deployments' ids", "the registry"), suppress(NoSuchModel), open_model(name) as model:
        ids = {linked: found for linked in _LINKED_FLOWS if (found := deployment_id(linked, name))}
        if ids and Deployments(ids=ids) != Deployments.read(model):
            Deployments(ids=ids).write(model)
    note_crashes(name)
    update_champion_card(name)


def _log_to_mlflow(result: Result, pipeline: Pipeline | None) -> RunIds | None:
    """Return the result's MLflow run, which is its version's or else a new one in `NAME operations`."""
    if result.has_own_run and result.version:
        return run_of(result.name, result.version)
    tags = {"ctrflow.outcome": result.verdict, "ctrflow.reason": result.reason}
    points = [Point(name, value) for name, value in result.figures().items()]
    documents = {"result.json": result.model_dump_json(indent=1)}
    run = RunLog({"version": result.version}, provenance(pipeline) | tags, points, documents, {})
    return log_run(operations_experiment(result.name), flow_name(), run)


def _logged_run(name: str) -> RunIds | None:
    """The MLflow run that the current flow run has logged, such as that with the plots of refused data."""
    with suppress(CtrflowError, OSError), open_model(name), connect() as client:
        if experiment := client.get_experiment_by_name(name):
            for run in client.search_runs([experiment.experiment_id], f"tags.`{FLOW_RUN}` = '{flow_run.id}'"):
                return RunIds(experiment=experiment.experiment_id, run=run.info.run_id)
    return None
