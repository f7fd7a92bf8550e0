"""The status page's links into Prefect and MLflow. Each is None where no dashboard is known to run."""

import json
import os
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from ctrflow.dashboards import Dashboards, is_up, mlflow_ui_url, prefect_page
from ctrflow.data.sources.urls import without_secrets


@dataclass(frozen=True)
class Links:
    """The pages about the model `name`, in the dashboards at these two addresses."""

    name: str
    prefect: str | None
    mlflow: str | None

    @classmethod
    def find(cls, name: str) -> "Links":
        """Takes the addresses from the environment, or else from the `ctrflow up` that runs in this home."""
        dashboards, has_up = Dashboards.find(), is_up()
        prefect = os.environ.get("PREFECT_UI_URL") or (dashboards.prefect if has_up else None)
        mlflow = mlflow_ui_url(dashboards)
        has_mlflow = has_up or mlflow != dashboards.mlflow or "CTRFLOW_MLFLOW_UI_URL" in os.environ
        return cls(
            name, prefect and without_secrets(prefect), without_secrets(mlflow) if has_mlflow else None
        )

    def deployment(self, flow: str = "") -> str | None:
        """The list of the model's deployments, narrowed to that of one flow. The server knows no ids."""
        query = {"tags": json.dumps([f"ctrflow:{self.name}"]), "flowOrDeploymentName": f"ctrflow-{flow}"}
        return self.prefect and prefect_page(self.prefect, f"deployments?{urlencode(query)}")

    def model(self, version: int | None = None) -> str | None:
        """The page of the registered model in MLflow, or of one of its versions."""
        page = f"models/{quote(self.name)}" + (f"/versions/{version}" if version else "")
        return self.mlflow and f"{self.mlflow}/#/{page}?workflowType=machine_learning"

    def run(self, noted: str) -> str | None:
        """The link that a flow run noted, which is checked since whoever may edit the model can set it."""
        return noted if self.prefect and noted.startswith(("http://", "https://")) else None
