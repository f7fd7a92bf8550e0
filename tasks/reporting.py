"""The events and reports that a run leaves in Prefect, and the links between Prefect and MLflow."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.events import Event, Resource
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from ctrflow.config.operations import Notice
from ctrflow.dashboards import Dashboards, mlflow_ui_url
from ctrflow.data.sources.urls import without_secrets
from ctrflow.evaluation.reports.markdown import as_text, table
from ctrflow.registry.tracking import RunIds
from ctrflow.tasks.results import Result

log = logging.getLogger(__name__)

FLOW_RUN = "ctrflow.prefect_flow_run"  # the tag of an MLflow run that holds its flow run's id


def resource(name: str) -> str:
    """Returns the Prefect resource id that a model's events carry."""
    return f"ctrflow.model.{name}"


def announce(notice: Notice, name: str, version: int | None, reason: str) -> None:
    """Emits the Prefect event `ctrflow.<notice>` about a model. A failure only warns.

    The event is posted directly, since a short run may end before Prefect's background queue has sent it.
    """
    event = Event(
        event=f"ctrflow.{notice}",
        resource=Resource({"prefect.resource.id": resource(name), "prefect.resource.name": name}),
        payload={"version": version, "reason": reason, "link": flow_run_url() if flow_run.id else ""},
    )
    with _not_fatal(f"the {notice} event"), get_client(sync_client=True) as client:
        client.request("POST", "/events", json=[event.model_dump(mode="json")])


def flow_run_url() -> str:
    """Returns the address of the current flow run in Prefect's dashboard."""
    dashboard = get_current_settings().ui_url or Dashboards.find().prefect
    return without_secrets(f"{dashboard.rstrip('/')}/runs/flow-run/{flow_run.id}")


def run_url(place: RunIds) -> str:
    """Returns the address of a run in MLflow's UI."""
    # Without the query, MLflow shows its GenAI menu.
    page = f"experiments/{place.experiment}/runs/{place.run}?workflowType=machine_learning"
    return f"{without_secrets(mlflow_ui_url(Dashboards.find()))}/#/{page}"


def link_back() -> dict[str, str]:
    """Returns tags that link an MLflow run to the current flow run, with a note for the run's page."""
    note = f"Made by the Prefect run [{flow_run.flow_name}]({flow_run_url()})."
    return {FLOW_RUN: str(flow_run.id), "mlflow.note.content": note}


def leave_report(flow: str, result: Result, place: RunIds | None) -> None:
    """Leaves a flow's result in Prefect as a Markdown artifact, with a link to the MLflow run at `place`."""
    version = f", version {result.version}" if result.version else ""
    lines = [
        f"# {flow}: {as_text(result.name)}{version}: {result.verdict}",
        "",
        f"{as_text(result.sentence)}",
    ]
    if place:
        lines += ["", f"[Open its run in MLflow]({run_url(place)})"]
    if figures := result.figures():
        lines += table("Metrics", ["Metric", "Value"], figures.items())
    leave_artifact(
        flow,
        result.name,
        "\n".join([*lines, *result.details()]) + "\n",
        f"{result.headline}. {result.sentence}",
    )


def leave_artifact(kind: str, name: str, markdown: str, description: str) -> None:
    """Leaves Markdown in Prefect as the artifact `<kind>-<name>`. A failure only warns."""
    key = re.sub("[^a-z0-9]", "-", f"{kind}-{name}".lower())  # Prefect allows no other characters
    with _not_fatal("a report"):
        create_markdown_artifact(markdown, key, as_text(description[:1000]))


@contextmanager
def _not_fatal(what: str) -> Iterator[None]:
    """Turns any error into a warning. An alias may have moved by now, so the run must not look failed."""
    try:
        yield
    except Exception as error:
        log.warning("Warning: %s did not reach Prefect: %s", what, without_secrets(str(error)))
