"""The addresses of pages in Prefect's dashboard and in MLflow's UI. None of them holds a secret."""

from collections.abc import Mapping
from urllib.parse import quote
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from ctrflow.dashboards import Dashboards, form_page, mlflow_ui_url, prefect_page
from ctrflow.data.sources.urls import without_secrets
from ctrflow.registry.tracking import RunIds
from ctrflow.tasks.names import CHAMPION_CARD, PREFIX, artifact_key


def is_prefect_cloud() -> bool:
    """Whether the Prefect server is Prefect Cloud, whose dashboard has only one interface."""
    settings = get_current_settings()
    return (settings.api.url or "").startswith(settings.cloud.api_url)


def flow_run_url(run: UUID | None = None) -> str:
    """Returns the address of the flow run with the id `run`, or else of the current flow run."""
    return prefect_page(_dashboard(), f"runs/flow-run/{run or flow_run.id}")


def champion_card_url(name: str) -> str:
    """Returns the address of the artifact that says which version of a model is the champion now."""
    return prefect_page(_dashboard(), f"artifacts/key/{artifact_key(CHAMPION_CARD, name)}")


def form_url(flow: str, name: str, parameters: Mapping[str, object] | None = None) -> str | None:
    """Returns the address of the form that starts a flow of the model `name`, or None if it is not deployed.

    The form shows `parameters` in place of all the deployment's own.
    """
    deployment = deployment_id(flow, name)
    return form_page(_dashboard(), deployment, parameters) if deployment else None


def deployment_id(flow: str, name: str) -> UUID | None:
    """Returns the id of the deployment of one of the model's flows, or None if that flow is not deployed."""
    with get_client(sync_client=True) as client:
        try:
            return client.read_deployment_by_name(f"{PREFIX}{flow}/{name}").id
        except ObjectNotFound:
            return None


def mlflow_run_url(place: RunIds) -> str:
    """Returns the address of a run in MLflow's UI."""
    # Without the query, MLflow shows its GenAI menu.
    return _in_mlflow(f"experiments/{place.experiment}/runs/{place.run}?workflowType=machine_learning")


def mlflow_model_url(name: str) -> str:
    """Returns the address of the page in MLflow's UI that lists a model's versions."""
    return _in_mlflow(f"models/{quote(name, safe='')}")


def _dashboard() -> str:
    return without_secrets(get_current_settings().ui_url or Dashboards.find().prefect)


def _in_mlflow(path: str) -> str:
    return f"{without_secrets(mlflow_ui_url(Dashboards.find()))}/#/{path}"
