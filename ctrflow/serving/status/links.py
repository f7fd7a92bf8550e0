"""The status page's links into Prefect and MLflow. Each is None where no dashboard is known to run."""

import json
import os
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from ctrflow.dashboards import Dashboards, form_page, is_up, mlflow_ui_url, prefect_page
from ctrflow.data.sources.urls import without_secrets
from ctrflow.registry.notes import Deployments


@dataclass(frozen=True)
class Links:
    """The pages about the model `name`, in the dashboards at these two addresses."""

    name: str
    prefect: str | None
    mlflow: str | None
    deployments: Deployments | None = None

    @classmethod
    def find(cls, name: str, deployments: Deployments | None = None) -> "Links":
        """Takes the addresses from the environment, or else from the `ctrflow up` that runs in this home."""
        dashboards, has_up = Dashboards.find(), is_up()
        prefect = os.environ.get("PREFECT_UI_URL") or (dashboards.prefect if has_up else None)
        mlflow = mlflow_ui_url(dashboards)
        has_mlflow = has_up or mlflow != dashboards.mlflow or "CTRFLOW_MLFLOW_UI_URL" in os.environ
        return cls(
            name,
            prefect and without_secrets(prefect),
            without_secrets(mlflow) if has_mlflow else None,
            deployments,
        )

    def deployment_list(self, flow: str = "") -> str | None:
        """The list of the model's deployments, or of that of one flow."""
        query = {"tags": json.dumps([f"ctrflow:{self.name}"]), "flowOrDeploymentName": f"ctrflow-{flow}"}
        return self.prefect and prefect_page(self.prefect, f"deployments?{urlencode(query)}")

    def form(self, flow: str, **parameters: object) -> str | None:
        """The form that starts a flow, or the flow's place in the list if no run has noted its id."""
        if not (self.prefect and self.deployments and flow in self.deployments.ids):
            return self.deployment_list(flow)
        given = {"name": self.name, **parameters} if parameters else None
        return form_page(self.prefect, self.deployments.ids[flow], given)

    def model(self, version: int | None = None) -> str | None:
        """The page of the registered model in MLflow, or of one of its versions."""
        page = f"models/{quote(self.name)}" + (f"/versions/{version}" if version else "")
        return self.mlflow and f"{self.mlflow}/#/{page}?workflowType=machine_learning"

    def run(self, noted: str) -> str | None:
        """The link that a flow run noted, which is checked since whoever may edit the model can set it."""
        return noted if self.prefect and noted.startswith(("http://", "https://")) else None
