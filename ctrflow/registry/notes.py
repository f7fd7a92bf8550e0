"""What the flows note on a registered model, for the status page and for their own later runs.

A worker and a model server may share nothing but the registry, so the notes are tags of the model. They are
reports: no version needs them, and a note that cannot be read counts as absent.
"""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, ClassVar, Self
from uuid import UUID

from pydantic import AfterValidator, ConfigDict, ValidationError

from ctrflow.records import Record
from ctrflow.registry.entries import ModelReader

if TYPE_CHECKING:
    from ctrflow.registry.stored_model import StoredModel

# Retraining is stuck after this many fruitless retrains.
STUCK_AFTER = 3
MAX_TEXT = 600  # characters, so that a note fits in a tag even if JSON has to escape each of them

ShortText = Annotated[
    str, AfterValidator(lambda text: text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…")
]


class Note(Record):
    """A record that is stored as JSON in one tag of a registered model."""

    model_config = ConfigDict(extra="ignore")  # a newer worker may write more than an older server knows

    KEY: ClassVar[str]  # the tag is `mlflow.ctrflow.KEY`, followed by `.SUBJECT` if there is one

    @classmethod
    def read(cls, model: ModelReader, subject: str | None = None) -> Self | None:
        """Returns the model's note of this kind, or None if it has none."""
        try:
            return cls.model_validate_json(model.read_note(cls._key(subject)) or "")
        except ValidationError:
            return None

    def write(self, model: "StoredModel", subject: str | None = None) -> None:
        """Stores this note in place of the model's earlier one of this kind."""
        model.write_note(self._key(subject), self.model_dump_json())

    @classmethod
    def _key(cls, subject: str | None) -> str:
        return f"{cls.KEY}.{subject}" if subject else cls.KEY


class Streak(Note):
    """The consecutive retrains that found changed files, and gave no version that passed the gate."""

    KEY: ClassVar[str] = "fruitless_retrains"

    champion: int | None  # the champion's version during these retrains
    retrains: int
    files: str  # a digest of the files as the last retrain found them


class Deployments(Note):
    """The ids of the model's deployments in Prefect, for a server that links to their forms."""

    KEY: ClassVar[str] = "deployments"

    ids: dict[str, UUID]  # by flow


class LastRun(Note):
    """How a flow's latest run ended. Its subject is the flow's name, such as `retrain`."""

    KEY: ClassVar[str] = "last_run"

    time: datetime
    outcome: str  # a result's verdict, or "failed"
    reason: ShortText
    version: int | None = None
    is_held: bool = False  # whether the gate held the version, since its data looks wrong
    link: str  # the run's page in Prefect's dashboard
