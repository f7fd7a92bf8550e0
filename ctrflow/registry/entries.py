"""What the registry stores of a model and of its versions, and reading it."""

from collections.abc import Container, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctrflow.bundle.format.manifest import bundle_digest, verify
from ctrflow.errors import InputError, quote, refuse_newer_format
from ctrflow.records import Record
from ctrflow.registry.artifacts import BUNDLE, HANDOVER, fetch
from ctrflow.registry.client import MlflowClient, MlflowException, every, is_missing, unless_it_exists

# Of a model's tags and aliases, and of all its versions' tags and artifacts.
CURRENT_FORMAT = 1
CHAMPION, CHALLENGER = "champion", "challenger"

# Tags of a version.
DIGEST, AUC, LOGLOSS = "ctrflow.bundle", "ctrflow.auc", "ctrflow.logloss"
REASON, WEIGHTS, PARENT_WEIGHTS = "ctrflow.reason", "ctrflow.weights", "ctrflow.parent_weights"
APPROVABLE, DECAY, HANDED_OVER = "ctrflow.approvable", "ctrflow.decay", "ctrflow.handover"
AWAITS_VERDICT = "ctrflow.awaits_verdict"  # when a run last registered it, or 0 once the gate has judged it
# Tags of a registered model.
HISTORY, FORMAT = "ctrflow.history", "ctrflow.format"
LAST_CHAMPION = "ctrflow.last_champion"  # as ctrflow last saw the alias, which MLflow's UI can move too
TRIAL = "ctrflow.trial"  # the version that a server last tried as the challenger, a space, and when
CHOSEN_CHALLENGER = "ctrflow.chosen_challenger"  # the version that a person made the challenger
WITHDRAWN = "ctrflow.withdrawn."  # and a version: its weights. Here, so that deleting the version keeps it


class Version(Record):
    version: int
    created: datetime
    run_id: str | None
    auc: float | None
    logloss: float | None
    reason: str | None  # why it was last promoted, or not
    withdrawn: bool  # a person or a canary took it out of service, so the gate will not bring it back
    approvable: bool  # it passed the gate, and has not been approved yet
    decay: float  # the log loss that the promotions up to this one gave away, since the best champion


class Entries:
    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self.name = client, name

    def create(self) -> None:
        """Unless it is there. An administrator may have created it, to grant rights on it."""
        unless_it_exists(lambda: self._client.create_registered_model(self.name))
        if FORMAT not in self.read().tags:
            self._client.set_registered_model_tag(self.name, FORMAT, str(CURRENT_FORMAT))

    def read(self) -> Any:
        """MLflow's record. Each read checks the format, which may rise under a running server."""
        model = self._client.get_registered_model(self.name)
        found = model.tags.get(FORMAT, "1")
        if not found.isdecimal():
            raise InputError(
                f"The tag {FORMAT} of the model {self.name} is {quote(found)}, which is no number. "
                "Restore it in MLflow."
            )
        refuse_newer_format(f"The registered model {self.name}", int(found), CURRENT_FORMAT)
        return model

    def alias(self, alias: str = CHAMPION) -> int | None:
        version = self.read().aliases.get(alias)
        return None if version is None else int(version)  # an int from SQLite, a string over HTTP

    def version(self, number: int) -> Version:
        return _describe(self._entry(number), self._withdrawn())

    def versions(self) -> list[Version]:
        withdrawn = self._withdrawn()
        return [_describe(entry, withdrawn) for entry in self._search()]

    def find(self, digest: str) -> int | None:
        return min(self._tagged(DIGEST, digest), default=None)

    def approvable(self) -> list[int]:
        """The versions that passed the gate and wait for approval, oldest first."""
        return self._tagged(APPROVABLE, "true")

    def withdrawn_with_weights_of(self, number: int) -> int | None:
        """This version, one that differs only in, say, its cache, or one that it was retrained from.
        That may have been deleted since.
        """
        tags = self._entry(number).tags
        weights = (tags[WEIGHTS], tags.get(PARENT_WEIGHTS))
        return max((version for version, its in self._withdrawn().items() if its in weights), default=None)

    def why_barred(self, number: int) -> str | None:
        """In words, why the gate will not promote this version, if its weights were withdrawn."""
        if not (other := self.withdrawn_with_weights_of(number)):
            return None
        if number in (withdrawn := self._withdrawn()):
            return f"version {number} was withdrawn"
        is_twin = withdrawn.get(other) == self._entry(number).tags[WEIGHTS]
        link = "has the weights of" if is_twin else "continues"
        return f"version {number} {link} version {other}, which was withdrawn"

    def twins(self, number: int) -> list[int]:
        """The versions that have its weights, itself among them."""
        return self._tagged(WEIGHTS, self._entry(number).tags[WEIGHTS])

    def bundle(self, number: int) -> Path:
        """The registered copy."""
        entry = self._entry(number)
        if not (digest := entry.tags.get(DIGEST, "")).isalnum():
            raise InputError(f"Version {number} of {self.name} was not made by ctrflow.")
        folder = fetch(self._client, entry, BUNDLE, digest, verify)
        if not folder.is_dir() or bundle_digest(folder) != digest:
            raise InputError(
                f"The bundle of version {number} of {self.name} is missing or changed: {folder}. "
                f"Restore it, or make another version the champion. See: ctrflow status {self.name}"
            )
        return folder

    def handover(self, number: int) -> Path:
        """The local folder of the version's handover, from which a retrain goes on."""
        entry = self._entry(number)
        if not (digest := entry.tags.get(HANDED_OVER, "")).isalnum():
            raise InputError(f"Version {number} of {self.name} was not made by ctrflow.")
        return fetch(self._client, entry, HANDOVER, digest, Path.stat)

    def _tagged(self, key: str, value: str) -> list[int]:
        return [int(entry.version) for entry in self._search(f"tags.`{key}` = '{value}'")]

    def _search(self, *conditions: str) -> Iterator[Any]:
        """Oldest first. In MLflow's own order, a version that is registered meanwhile shifts every page."""
        chosen = " AND ".join([f"name = '{self.name}'", *conditions])
        return every(self._client.search_model_versions, chosen, order_by=["version_number ASC"])

    def _withdrawn(self) -> dict[int, str]:
        tags = self.read().tags
        return {int(key.removeprefix(WITHDRAWN)): tags[key] for key in tags if key.startswith(WITHDRAWN)}

    def _entry(self, number: int) -> Any:
        try:
            return self._client.get_model_version(self.name, str(number))
        except MlflowException as error:
            if not is_missing(error):
                raise
            raise InputError(
                f"{self.name} has no version {number}. See: ctrflow status {self.name}"
            ) from None


def _describe(entry: Any, withdrawn: Container[int]) -> Version:
    return Version(
        version=entry.version,
        created=datetime.fromtimestamp(entry.creation_timestamp // 1000, UTC),
        run_id=entry.run_id or None,
        auc=entry.tags.get(AUC),
        logloss=entry.tags.get(LOGLOSS),
        reason=entry.tags.get(REASON),
        withdrawn=int(entry.version) in withdrawn,
        approvable=entry.tags.get(APPROVABLE) == "true",
        decay=entry.tags.get(DECAY, 0),
    )
