"""Sending events and reports to Prefect. A failure to send one only warns."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.events import Event, Resource
from prefect.runtime import flow_run

from ctrflow.config.operations import Notice
from ctrflow.data.sources.urls import without_secrets
from ctrflow.markdown import as_text
from ctrflow.tasks.forms import with_forms
from ctrflow.tasks.links import champion_card_url, flow_run_url
from ctrflow.tasks.names import artifact_key
from ctrflow.wording import moment

log = logging.getLogger(__name__)

MAX_DESCRIPTION = 1000  # characters


def resource(name: str) -> str:
    """Returns the Prefect resource id that a model's events carry."""
    return f"ctrflow.model.{name}"


def announce(notice: Notice, name: str, version: int | None, reason: str) -> bool:
    """Emits the Prefect event `ctrflow.<notice>` about a model, and returns whether Prefect took it.

    The event is posted directly, since a short run may end before Prefect's background queue has sent it.
    """
    link = flow_run_url() if flow_run.id else champion_card_url(name)
    event = Event(
        event=f"ctrflow.{notice}",
        resource=Resource({"prefect.resource.id": resource(name), "prefect.resource.name": name}),
        payload={"version": version, "reason": reason, "link": link},
    )
    with not_fatal(f"the {notice} event"), get_client(sync_client=True) as client:
        client.request("POST", "/events", json=[event.model_dump(mode="json")])
        return True
    return False


def leave_artifact(kind: str, name: str, version: int | None, markdown: str, outcome: str) -> None:
    """Leaves a run's report on a version of the model `name` in Prefect, as the artifact `<kind>-<name>`.

    The report stays when the champion changes, so a line below its title dates it. Its card shows only the
    first words of `outcome`, after the run's date: Prefect dates a card by the first artifact of its key.
    """
    with not_fatal("a report"):
        now = datetime.now(UTC)
        title, _, rest = with_forms(markdown, name, version).partition("\n")
        today = f"[See which version is the champion now]({champion_card_url(name)})"
        dated = f"{title}\n\n*This is how things stood at {moment(now)}.* {today}.\n{rest}"
        description = as_text(f"Run of {now:%b} {now.day}: {outcome[:MAX_DESCRIPTION]}")
        create_markdown_artifact(dated, artifact_key(kind, name), description)


def limit_mlflow_retries() -> None:
    """Makes a call to an MLflow server that is down fail in seconds. MLflow's default takes four minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")


@contextmanager
def not_fatal(what: str, destination: str = "Prefect") -> Iterator[None]:
    """Turns any error into a warning. An alias may have moved by now, so the run must not look failed."""
    try:
        yield
    except Exception as error:
        log.warning("Warning: %s did not reach %s: %s", what, destination, without_secrets(str(error)))
