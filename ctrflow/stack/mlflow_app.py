"""The process of MLflow's server and UI.

The public way to start these, `mlflow server`, takes no middleware and no open socket, and `ctrflow up` needs
both. So this module sets up MLflow's app as that command does. It is the only one that uses `mlflow.server`
and the variables `_MLFLOW_SERVER_*`, which MLflow does not document. Neither does it document the settings
that its UI keeps in the browser, so a test looks at their effect in one.
"""

import os
from pathlib import Path

from starlette.responses import HTMLResponse
from starlette.routing import Route

from ctrflow.environment import home, skip_full_collections
from ctrflow.stack.listening import serve

# Without these, a new browser gets MLflow's GenAI menu, and its assistant covers a quarter of the page.
# A choice that the user has made stays.
_BROWSER_DEFAULTS = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


def main() -> None:
    """Serve this home's registry and artifacts."""
    skip_full_collections()
    from mlflow.server import app as flask_app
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
    page = Path(str(flask_app.static_folder), "index.html").read_text(encoding="utf-8")
    page = page.replace("</head>", f"{_BROWSER_DEFAULTS}</head>")
    app.router.routes.insert(
        0, Route("/", lambda _: HTMLResponse(page, headers={"Cache-Control": "no-cache"}))
    )
    serve(app, os.environ.get("CTRFLOW_MLFLOW_UI_URL"))


if __name__ == "__main__":
    main()
