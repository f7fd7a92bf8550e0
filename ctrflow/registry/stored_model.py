"""Reading a registered model through MLflow's client, and writing its tags.

Nothing here moves an alias or takes the lock.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctrflow.bundle.format.manifest import verify
from ctrflow.registry.artifacts import fetch
from ctrflow.registry.client import (
    MAX_TAG,
    MlflowClient,
    MlflowException,
    all_pages,
    is_missing,
    unless_it_exists,
)
from ctrflow.registry.entries import (
    APPROVABLE,
    AWAITS_VERDICT,
    BUNDLE,
    CURRENT_FORMAT,
    DIGEST,
    FORMAT,
    GATE_OUTCOME,
    GATE_REASON,
    HANDOVER,
    HANDOVER_DIGEST,
    JUDGED,
    LAST_CHAMPION,
    NOTES,
    PARENT_WEIGHTS,
    REASON,
    WEIGHTS,
    WITHDRAWN,
    ModelReader,
)


class StoredModel(ModelReader):
    """Reads what MLflow stores of one registered model, and writes single tags. Nothing is cached."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self.name = client, name

    def create(self) -> None:
        """Create the model unless it exists. An administrator may have created it, to grant rights on it."""
        unless_it_exists(lambda: self._client.create_registered_model(self.name))
        if FORMAT not in self.read().tags:
            self.set_tag(FORMAT, str(CURRENT_FORMAT))

    def entries(self) -> list[Any]:
        """MLflow's records of all versions, oldest first."""
        return list(self._version_records())

    def find(self, digest: str) -> int | None:
        """The oldest version whose bundle has this digest, or None."""
        return min(self._tagged(DIGEST, digest), default=None)

    def twins(self, number: int) -> list[int]:
        """The versions that have the same weights as this version, including this version."""
        return self._tagged(WEIGHTS, self._entry(number).tags[WEIGHTS])

    def approvable(self) -> list[int]:
        """The versions that passed the gate and wait for approval, oldest first."""
        return self._tagged(APPROVABLE, "true")

    def awaiting_verdict(self, since: float) -> list[int]:
        """The versions that were registered after the Unix time `since`, and that the gate has not judged."""
        return [int(e.version) for e in self._version_records() if int(e.tags.get(AWAITS_VERDICT, 0)) > since]

    def last_seen_champion(self) -> int | None:
        """The champion as ctrflow last saw it. It differs from the alias after a move in MLflow's UI."""
        return int(self.read().tags.get(LAST_CHAMPION, 0)) or None

    def earlier_champions(self) -> list[int]:
        """The champions before the current one, oldest first, without those that were rolled back."""
        return self.champions_before(self.alias())

    def all_champions(self) -> list[int]:
        """The earlier champions, followed by the current one."""
        champion = self.alias()
        return [*self.champions_before(champion), *filter(None, [champion])]

    def withdrawn_with_weights_of(self, number: int) -> int | None:
        """The newest withdrawn version that has this version's weights, or the weights that it continues.

        The result may be this version itself, one that differs only in its cache or table type, or the one
        that this version was retrained from. It may have been deleted since. None means that there is none.

        The champion's weights may be continued, even if another version that has them was withdrawn.
        """
        tags, withdrawn, champion = self._entry(number).tags, self._withdrawn(), self.alias()
        parents = {tags.get(PARENT_WEIGHTS)}
        if champion and champion not in withdrawn:  # a rollback that crashed leaves a withdrawn champion
            parents.discard(self._entry(champion).tags.get(WEIGHTS))
        weights = {tags[WEIGHTS], *parents}
        return max((other for other, found in withdrawn.items() if found in weights), default=None)

    def why_barred(self, number: int) -> str | None:
        """Say which withdrawal keeps the gate from promoting this version, or return None if none does."""
        if not (other := self.withdrawn_with_weights_of(number)):
            return None
        if number in (withdrawn := self._withdrawn()):
            return f"version {number} was withdrawn"
        is_twin = withdrawn.get(other) == self._entry(number).tags[WEIGHTS]
        link = "has the weights of" if is_twin else "continues"
        return f"version {number} {link} version {other}, which was withdrawn"

    def handover(self, number: int) -> Path:
        """The local folder of the version's handover, from which a retrain goes on."""
        entry = self._entry(number)
        return fetch(self._client, entry, HANDOVER, self._digest(entry, HANDOVER_DIGEST), Path.stat)

    def write_note(self, key: str, value: str | None) -> None:
        """Store up to `MAX_TAG` characters as a tag of the model. None deletes the tag."""
        self.set_tag(NOTES + key, value and value[:MAX_TAG])

    def note(self, number: int, reason: str) -> None:
        """Record why the version was promoted or was not, on the version and on its MLflow run."""
        reason = reason[:MAX_TAG]
        self.set_version_tag(number, REASON, reason)
        if run_id := self._entry(number).run_id:
            with suppress(MlflowException):  # the run may have been deleted
                self._client.set_tag(run_id, REASON, reason)

    def record_verdict(self, number: int, outcome: str, reason: str) -> None:
        """Record the gate's verdict on the version, in tags that no move changes."""
        self.set_version_tag(number, GATE_REASON, reason[:MAX_TAG])
        self.set_version_tag(number, GATE_OUTCOME, outcome)
        self.set_version_tag(number, JUDGED, datetime.now(UTC).isoformat(timespec="seconds"))

    def mark_withdrawn(self, number: int) -> None:
        """Record that the gate must not promote this version's weights again."""
        self.set_tag(f"{WITHDRAWN}{number}", self._entry(number).tags.get(WEIGHTS, "unknown"))

    def lift_withdrawal(self, number: int) -> None:
        """Record that the version is no longer withdrawn, if it was."""
        if number in self._withdrawn():
            self.set_tag(f"{WITHDRAWN}{number}", None)

    def set_tag(self, key: str, value: str | None) -> None:
        """Set a tag of the model. None deletes the tag."""
        if value is None:
            self._client.delete_registered_model_tag(self.name, key)
        else:
            self._client.set_registered_model_tag(self.name, key, value)

    def set_version_tag(self, number: int, key: str, value: str) -> None:
        """Set a tag of one version."""
        self._client.set_model_version_tag(self.name, str(number), key, value)

    def _tagged(self, key: str, value: str) -> list[int]:
        return [int(entry.version) for entry in self._version_records(f"tags.`{key}` = '{value}'")]

    def _version_records(self, *conditions: str) -> Iterator[Any]:
        """Yield MLflow's records, oldest first. In its default order, a new version shifts every page."""
        chosen = " AND ".join([f"name = '{self.name}'", *conditions])
        return all_pages(self._client.search_model_versions, chosen, order_by=["version_number ASC"])

    def _version_record(self, number: int) -> Any:
        try:
            return self._client.get_model_version(self.name, str(number))
        except MlflowException as error:
            if not is_missing(error):
                raise
            return None

    def _model_record(self) -> Any:
        return self._client.get_registered_model(self.name)

    def _fetch_bundle(self, entry: Any, digest: str) -> Path:
        return fetch(self._client, entry, BUNDLE, digest, verify)
