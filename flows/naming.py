"""The names of the current flow run, of its flow and of its model."""

from pathlib import Path

from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run

from ctrflow.config.loading import load_config
from ctrflow.errors import InputError
from ctrflow.tasks.names import PREFIX


def flow_name() -> str:
    """The current flow as `FLOWS` names it, such as `retrain`."""
    return str(flow_run.flow_name).removeprefix(PREFIX)


def model_name() -> str:
    """The model that this flow run is about. If its config cannot be read, the deployment's name says."""
    if "name" in (parameters := flow_run.parameters):
        return str(parameters["name"])
    try:
        return load_config(Path(parameters["config"])).name
    except InputError:
        return str(deployment.name or Path(parameters["config"]).stem)


def run_name() -> str:
    """The name for a run that is starting: the one that it has if a person asked for it, or else its model's.

    Prefect does not record whether a name was typed or made up, but nobody names the run of a schedule, of
    an automation or of a ctrflow command.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    run = context.flow_run
    is_automatic = run.auto_scheduled or (run.created_by and run.created_by.type == "AUTOMATION")
    return run.name if run.deployment_id and not is_automatic else model_name()
