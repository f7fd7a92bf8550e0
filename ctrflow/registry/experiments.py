"""A model's two MLflow experiments, and the saved view that lists the runs of each with their outcomes.

MLflow does not document how it stores a saved view, so a test opens one in a browser.
"""

import json
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from ctrflow.environment import home
from ctrflow.errors import InputError, quote
from ctrflow.registry.address import TRACKING, local_database, sqlite_file, tracking_uri
from ctrflow.registry.client import MlflowClient, MlflowException, connect, unless_it_exists
from ctrflow.registry.entries import REASON
from ctrflow.registry.relocation import ARTIFACTS

OPERATIONS = " operations"  # follows a model's name in the name of its second experiment
VIEW = "ctrflow"
_VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
# The columns of each view, with their widths in pixels.
_FIXED_COLUMNS = {"attributes.`Run Name`": 230, "runDateAndNestInfo": 150, "duration": 80}
_VERSION_COLUMNS = {"metrics.`test/auc`": 100, "metrics.`test/logloss`": 110, f"tags.`{REASON}`": 900}
_OPERATION_COLUMNS = {"params.`version`": 90, f"tags.`{REASON}`": 900}


def open_experiment(client: MlflowClient, name: str) -> Any:
    """Return MLflow's record of the experiment, which is created if it is missing, as is its saved view."""
    if not (experiment := client.get_experiment_by_name(name)):
        location = (home() / ARTIFACTS / name).as_uri() if local_database() else None
        # Without this tag, MLflow opens the experiment on its page for traces of language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        unless_it_exists(lambda: client.create_experiment(name, location, tags))
        experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        # Any other address is in the user's environment already, and may hold a password.
        variable = f"{TRACKING}={shlex.quote(tracking_uri())} " if sqlite_file() else ""
        raise InputError(
            f"The MLflow experiment {quote(name, 200)} was deleted, and MLflow keeps its name taken. "
            f"Restore it: {variable}mlflow experiments restore --experiment-id {experiment.experiment_id}"
        )
    if _VIEW_TAG in experiment.tags:  # a user may have changed the view, and then it stays so
        return experiment
    with suppress(MlflowException):  # no run needs the view
        columns = _OPERATION_COLUMNS if name.endswith(OPERATIONS) else _VERSION_COLUMNS
        client.set_experiment_tag(experiment.experiment_id, _VIEW_TAG, _saved_view(columns))
    return client.get_experiment(experiment.experiment_id)


def runs_page(names: Iterable[str]) -> str:
    """Return the fragment of the address at which MLflow's UI lists the runs of these models.

    An address needs the experiments' ids, so missing experiments are created.
    """
    with connect() as client:
        first, *others = experiments = [open_experiment(client, name) for name in names]
    query = {"workflowType": "machine_learning"}  # without it, MLflow shows its GenAI menu
    if _VIEW_TAG in first.tags:
        query["viewStateShareKey"] = VIEW
    if not others:
        return f"#/experiments/{first.experiment_id}/runs?{urlencode(query)}"
    ids = json.dumps([experiment.experiment_id for experiment in experiments], separators=(",", ":"))
    return f"#/compare-experiments/s?{urlencode({'experiments': ids} | query)}"


def _saved_view(columns: dict[str, int]) -> str:
    widths = _FIXED_COLUMNS | columns  # MLflow applies only the widths of the columns in `columnOrder`
    state = {"selectedColumns": list(columns), "columnOrder": list(widths), "columnWidths": widths}
    return json.dumps({"name": "Outcomes", "createdAt": int(time.time() * 1000), "state": json.dumps(state)})
