"""The registry's stored format: the tags, aliases and artifacts of a model and of its versions.

docs/promotion.md lists them. Nothing here moves an alias or takes the lock.
"""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctrflow.bundle.format.manifest import bundle_digest, verify
from ctrflow.errors import InputError, quote, refuse_newer_format
from ctrflow.records import Record
from ctrflow.registry.artifacts import BUNDLE, HANDOVER, fetch
from ctrflow.registry.client import (
    MAX_TAG,
    MlflowClient,
    MlflowException,
    all_pages,
    is_missing,
    unless_it_exists,
)

CURRENT_FORMAT = 1  # covers a model's tags and aliases, and the tags and artifacts of all its versions
CHAMPION, CHALLENGER = "champion", "challenger"

# Tags of a version.
DIGEST = "ctrflow.bundle"  # the digest of the version's bundle
LIVE = "ctrflow.live"  # a LiveTag, as JSON
HANDOVER_DIGEST = "ctrflow.handover"
AUC, LOGLOSS = "ctrflow.auc", "ctrflow.logloss"
WEIGHTS = "ctrflow.weights"  # a digest that is equal for versions with the same trained weights
PARENT_WEIGHTS = "ctrflow.parent_weights"  # that digest of the version that this one was retrained from
REASON, APPROVABLE, DECAY = "ctrflow.reason", "ctrflow.approvable", "ctrflow.decay"  # see `Version`
OTHER_DECAYS = "ctrflow.other_decays"  # a JSON object. Only a model with several labels has this tag
AWAITS_VERDICT = "ctrflow.awaits_verdict"  # the Unix time of registration, or 0 once the gate has judged

# Tags of a registered model.
FORMAT = "ctrflow.format"
HISTORY = "ctrflow.history"  # a JSON list of the earlier champions, oldest first
LAST_CHAMPION = "ctrflow.last_champion"  # where ctrflow last saw the alias, which MLflow's UI can move too
TRIAL = "ctrflow.trial"  # "VERSION UNIX_TIME" of the last report by a server that tries the challenger
CHOSEN_CHALLENGER = "ctrflow.chosen_challenger"  # the version that a person made the challenger
# The tag `ctrflow.withdrawn.N` holds the WEIGHTS of version N. It is the model's tag, so that it survives
# the deletion of that version.
WITHDRAWN = "ctrflow.withdrawn."


class Version(Record):
    """One registered version, as `ctrflow status` lists it."""

    version: int
    created: datetime
    run_id: str | None  # the MLflow run that holds the version's files
    auc: float | None  # on the version's own test rows, as is the log loss
    logloss: float | None
    reason: str | None  # why the version was last promoted, or was not
    withdrawn: bool  # a person or a canary took the version out of service, so the gate will not promote it
    approvable: bool  # the version passed the gate, and has not been approved yet
    decay: float  # the log loss that the promotions up to this one gave away, since the best champion
    other_decays: dict[str, float]  # the same in the tasks after the main one, by label


class LiveTag(Record):
    """What a version with live features records, so that their age is known without fetching its bundle."""

    newest: float  # the time of the newest row in the bundle's state, in seconds since 1970
    store: str | None  # as in the manifest


class StoredModel:
    """Reads what MLflow stores of one registered model, and writes single tags. Nothing is cached."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self.name = client, name

    def create(self) -> None:
        """Create the model unless it exists. An administrator may have created it, to grant rights on it."""
        unless_it_exists(lambda: self._client.create_registered_model(self.name))
        if FORMAT not in self.read().tags:
            self.set_tag(FORMAT, str(CURRENT_FORMAT))

    def read(self) -> Any:
        """Fetch MLflow's record of the model, which has `tags` and `aliases`.

        Each read checks the format, because a newer ctrflow may raise it while a server is running.
        """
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
        """The number of the version that has the alias, or None if no version has it."""
        version = self.read().aliases.get(alias)
        return None if version is None else int(version)  # an int from SQLite, a string over HTTP

    def version(self, number: int) -> Version:
        """Describe one version. A number that does not exist raises `InputError`."""
        return _describe(self._entry(number), self._withdrawn())

    def live(self, number: int) -> LiveTag | None:
        """Return what the version records of its live features, or None if it has none."""
        tag = self._entry(number).tags.get(LIVE)
        return LiveTag.model_validate_json(tag) if tag else None

    def versions(self) -> list[Version]:
        """Describe all versions, oldest first."""
        withdrawn = self._withdrawn()
        return [_describe(entry, withdrawn) for entry in self._search()]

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
        return [int(e.version) for e in self._search() if int(e.tags.get(AWAITS_VERDICT, 0)) > since]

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

    def champions_before(self, champion: int | None, among: Container[int] | None = None) -> list[int]:
        """The history that leads up to `champion`, oldest first, and only the versions in `among` if given.

        `champion` is dropped from the end of the stored list. That list is therefore right both before and
        after the alias moves, and a crash between the two writes does no harm.
        """
        tags = self.read().tags
        stored, last_seen = json.loads(tags.get(HISTORY, "[]")), int(tags.get(LAST_CHAMPION, 0))
        # This covers a move outside ctrflow that is not recorded yet. A version that was withdrawn since
        # it was last seen as the champion was moved by ctrflow, which wrote the history itself.
        if last_seen and stored[-1:] != [last_seen] and f"{WITHDRAWN}{last_seen}" not in tags:
            stored.append(last_seen)
        history = [number for number in stored if among is None or number in among]
        while history and history[-1] == champion:
            history.pop()
        return history

    def withdrawn_with_weights_of(self, number: int) -> int | None:
        """The newest withdrawn version that has this version's weights, or the weights that it continues.

        The result may be this version itself, one that differs only in its cache or table type, or the one
        that this version was retrained from. It may have been deleted since. None means that there is none.
        """
        tags = self._entry(number).tags
        weights = (tags[WEIGHTS], tags.get(PARENT_WEIGHTS))
        return max((other for other, found in self._withdrawn().items() if found in weights), default=None)

    def why_barred(self, number: int) -> str | None:
        """Say which withdrawal keeps the gate from promoting this version, or return None if none does."""
        if not (other := self.withdrawn_with_weights_of(number)):
            return None
        if number in (withdrawn := self._withdrawn()):
            return f"version {number} was withdrawn"
        is_twin = withdrawn.get(other) == self._entry(number).tags[WEIGHTS]
        link = "has the weights of" if is_twin else "continues"
        return f"version {number} {link} version {other}, which was withdrawn"

    def bundle(self, number: int) -> Path:
        """The local folder of the version's bundle, which is downloaded first if the store is remote."""
        entry = self._entry(number)
        digest = self._digest(entry, DIGEST)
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
        return fetch(self._client, entry, HANDOVER, self._digest(entry, HANDOVER_DIGEST), Path.stat)

    def read_note(self, key: str) -> str | None:
        """The text that `write_note` stored under `key`, or None."""
        note: str | None = self.read().tags.get(f"ctrflow.{key}")
        return note

    def write_note(self, key: str, value: str | None) -> None:
        """Store up to `MAX_TAG` characters as the model's tag `ctrflow.KEY`. None deletes the tag."""
        self.set_tag(f"ctrflow.{key}", value and value[:MAX_TAG])

    def note(self, number: int, reason: str) -> None:
        """Record why the version was promoted or was not, on the version and on its MLflow run."""
        reason = reason[:MAX_TAG]
        self.set_version_tag(number, REASON, reason)
        if run_id := self._entry(number).run_id:
            with suppress(MlflowException):  # the run may have been deleted
                self._client.set_tag(run_id, REASON, reason)

    def mark_withdrawn(self, number: int) -> None:
        """Record that the gate must not promote this version's weights again."""
        self.set_tag(f"{WITHDRAWN}{number}", self._entry(number).tags.get(WEIGHTS, "unknown"))

    def set_tag(self, key: str, value: str | None) -> None:
        """Set a tag of the model. None deletes the tag."""
        if value is None:
            self._client.delete_registered_model_tag(self.name, key)
        else:
            self._client.set_registered_model_tag(self.name, key, value)

    def set_version_tag(self, number: int, key: str, value: str) -> None:
        """Set a tag of one version."""
        self._client.set_model_version_tag(self.name, str(number), key, value)

    def _digest(self, entry: Any, tag: str) -> str:
        """Read a digest, which becomes part of a download's path and so must be alphanumeric."""
        if not (digest := str(entry.tags.get(tag, ""))).isalnum():
            raise InputError(f"Version {entry.version} of {self.name} was not made by ctrflow.")
        return digest

    def _tagged(self, key: str, value: str) -> list[int]:
        return [int(entry.version) for entry in self._search(f"tags.`{key}` = '{value}'")]

    def _search(self, *conditions: str) -> Iterator[Any]:
        """Yield MLflow's records, oldest first. In its default order, a new version shifts every page."""
        chosen = " AND ".join([f"name = '{self.name}'", *conditions])
        return all_pages(self._client.search_model_versions, chosen, order_by=["version_number ASC"])

    def _withdrawn(self) -> dict[int, str]:
        """Map each withdrawn version to the digest of its weights."""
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
        other_decays=json.loads(entry.tags.get(OTHER_DECAYS, "{}")),
    )
