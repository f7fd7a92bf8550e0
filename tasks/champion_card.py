"""The one artifact in Prefect that says which version of a model is the champion now, and how it came to be.

It is written anew from the registry each time, so it outlasts Prefect's events, and its runs too.
"""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.exceptions import ObjectNotFound

from ctrflow.markdown import as_text, table
from ctrflow.registry.entries import CHALLENGER, ModelReader
from ctrflow.registry.moves import Move
from ctrflow.registry.reference import NoSuchModel, read_model
from ctrflow.tasks.forms import Form
from ctrflow.tasks.links import mlflow_model_url
from ctrflow.tasks.names import CHAMPION_CARD, artifact_key
from ctrflow.tasks.reporting import limit_mlflow_retries, not_fatal
from ctrflow.wording import moment


class ComparedModel(NamedTuple):
    """What the registry says of a model's aliases at one moment."""

    champion: int | None
    challenger: int | None
    waiting: list[int]  # the versions that wait for approval
    moves: list[Move]

    @classmethod
    def of(cls, model: ModelReader) -> "ComparedModel":
        """Reads the model's aliases and their history."""
        waiting = [version.version for version in model.versions() if version.approvable]
        return cls(model.alias(), model.alias(CHALLENGER), waiting, model.moves())


def update_champion_card(name: str) -> None:
    """Replaces the artifact `champion-<name>`, if the registry has that model. A failure only warns.

    Another process may move an alias and write its card meanwhile. So the registry is read again after each
    write, and the last writer leaves a true card.
    """
    limit_mlflow_retries()
    with not_fatal("the champion's card"), suppress(NoSuchModel):
        shown = None
        while (standing := _read(name)) != shown:
            _replace_card(name, shown := standing)


def _read(name: str) -> ComparedModel:
    with read_model(name) as model:
        return ComparedModel.of(model)


def _replace_card(name: str, standing: ComparedModel) -> None:
    """Deletes the card and creates another. Otherwise the dashboard would show the first card's date."""
    key, champion = artifact_key(CHAMPION_CARD, name), standing.champion
    description = f"Version {champion} is the champion now" if champion else "There is no champion yet"
    card = ArtifactCreate(key=key, type="markdown", description=description, data=_markdown(name, standing))
    with get_client(sync_client=True) as client:
        for old in client.read_artifacts(artifact_filter=ArtifactFilter(key=ArtifactFilterKey(any_=[key]))):
            with suppress(ObjectNotFound):
                client.delete_artifact(old.id)
        # The client's `create_artifact` also queues an event, for which a command would wait at its exit.
        client.request("POST", "/artifacts/", json=card.model_dump(mode="json", exclude_unset=True))


def _markdown(name: str, standing: ComparedModel) -> str:
    champion = f"version {standing.champion} is the champion" if standing.champion else "no champion yet"
    checked = f"ctrflow last read this from the registry at {moment(datetime.now(UTC))}."
    lines = [f"# {as_text(name)}: {champion}", "", checked, ""]
    for version in standing.waiting:
        link = Form.to_approve(name, version).link(name, f"Approve version {version}")
        lines.append(f"- Version {version} waits for approval. {link or ''}".rstrip())
    if standing.challenger:
        lines.append(f"- Version {standing.challenger} is the challenger.")
    lines.append(f"- [Open the versions in MLflow]({mlflow_model_url(name)})")
    if moves := standing.moves[::-1]:
        rows = [(moment(m.time), m.kind, str(m.version), str(m.replaced or ""), m.reason) for m in moves]
        lines += table("History, newest first", ["Time", "Change", "Version", "Replaced", "Reason"], rows)
    return "\n".join(lines) + "\n"
