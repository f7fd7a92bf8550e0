"""The process of MLflow's server and UI.

The public way to start these, `mlflow server`, takes no middleware and no open socket, and `ctrflow up` needs
both. So this module sets up MLflow's app as that command does. It is the only one that uses `mlflow.server`
and the variables `_MLFLOW_SERVER_*`, which MLflow does not document.
"""

import os

from ctrflow.environment import home, skip_full_collections
from ctrflow.stack.listening import serve


def main() -> None:
    """Serve this home's registry and artifacts."""
    skip_full_collections()
    from mlflow.server import constants

    from ctrflow.registry.address import tracking_uri

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: tracking_uri(),
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(home() / "artifacts"),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
    }
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # no job runner is started
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores()
    serve(app, os.environ.get("CTRFLOW_MLFLOW_UI_URL"))


if __name__ == "__main__":
    main()
