"""A registered model's versions, and moving its champion alias."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from filelock import FileLock

from ctrflow.bundle.manifest import bundle_digest, verify
from ctrflow.config.schema import is_model_name
from ctrflow.environment import home
from ctrflow.errors import InputError, quote, suggest
from ctrflow.records import Record
from ctrflow.registry.client import MlflowClient, MlflowException, connect, is_missing, local_database
from ctrflow.stages import publish

CHAMPION = "champion"
HISTORY_LENGTH = 200  # MLflow limits a tag's length

# Tags of a version.
DIGEST, AUC, LOGLOSS = "ctrflow.bundle", "ctrflow.auc", "ctrflow.logloss"
REASON, WEIGHTS, WITHDRAWN = "ctrflow.reason", "ctrflow.weights", "ctrflow.withdrawn"
# Tags of a registered model.
HISTORY, FORMAT = "ctrflow.history", "ctrflow.format"


class NoSuchModel(InputError):
    pass


class Version(Record):
    version: int
    created: datetime
    run_id: str | None
    auc: float | None
    logloss: float | None
    reason: str | None  # why it was last promoted, or not
    withdrawn: bool  # a person replaced it as champion, so the gate will not bring it back


class RegisteredModel:
    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self.name = client, name

    def alias(self, alias: str = CHAMPION) -> int | None:
        version = self._client.get_registered_model(self.name).aliases.get(alias)
        return None if version is None else int(version)  # an int from SQLite, a string over HTTP

    def version(self, number: int) -> Version:
        return _describe(self._entry(number))

    def versions(self) -> list[Version]:
        entries: list[Any] = []
        token = None
        while token != "":
            page = self._client.search_model_versions(
                f"name = '{self.name}'", max_results=1000, page_token=token
            )
            entries += page
            token = page.token or ""
        return sorted(map(_describe, entries), key=lambda version: version.version)

    def find(self, digest: str) -> int | None:
        found = self._client.search_model_versions(f"name = '{self.name}' AND tags.`{DIGEST}` = '{digest}'")
        return min((int(entry.version) for entry in found), default=None)

    def has_withdrawn_weights(self, number: int) -> bool:
        """Also true when another version was withdrawn that differs only in, say, its cache."""
        weights = self._entry(number).tags[WEIGHTS]
        query = f"name = '{self.name}' AND tags.`{WEIGHTS}` = '{weights}' AND tags.`{WITHDRAWN}` = 'true'"
        return bool(self._client.search_model_versions(query))

    def bundle(self, number: int) -> Path:
        """The registered copy: in place if the artifact store is local, otherwise downloaded once."""
        entry = self._entry(number)
        if not (digest := entry.tags.get(DIGEST, "")).isalnum():
            raise InputError(f"Version {number} of {self.name} was not made by ctrflow.")
        uri = f"{entry.source}/data/bundle"
        if (parts := urlparse(uri)).scheme in ("", "file"):
            folder = Path(url2pathname(parts.path) if parts.scheme else uri)
        else:
            download = home() / "downloads" / digest
            folder = download / "bundle"

            def fetch(draft: Path) -> None:
                # Stores differ in how much of the path they repeat under the destination.
                fetched = self._client.download_artifacts(entry.run_id, "model/data/bundle", str(draft))
                verify(Path(fetched).rename(draft / folder.name))

            publish(download, fetch)
        if not folder.is_dir() or bundle_digest(folder) != digest:
            raise InputError(
                f"The bundle of version {number} of {self.name} is missing or changed: {folder}."
            )
        return folder

    def note(self, number: int, reason: str, figures: dict[str, float] | None = None) -> None:
        self._client.set_model_version_tag(self.name, str(number), REASON, reason)
        if run_id := self._entry(number).run_id:
            self._client.set_tag(run_id, REASON, reason)
            for name, value in (figures or {}).items():
                self._client.log_metric(run_id, f"gate/{name}", value)

    def crown(self, number: int) -> None:
        """Make a version the champion. Hold the lock."""
        self._move(number, self._history_until_now())

    def promote(self, number: int) -> None:
        """By a person's decision, past the gate."""
        with self.lock():
            if (champion := self.alias()) != number:
                self._move(number, self._history_until_now(), withdrawn=champion)
                self.note(number, "promoted by hand")
                if champion:
                    self.note(champion, f"replaced by hand with version {number}")

    def rollback(self) -> int:
        """Return to the previous champion. Each call goes one further back."""
        with self.lock():
            champion = self.alias()
            existing = {version.version for version in self.versions()}
            if not (history := self._history(champion, existing)):
                raise InputError(f"{self.name} has no earlier champion to roll back to.")
            self._move(history[-1], history, withdrawn=champion)
            self.note(history[-1], "restored by a rollback")
            if champion:
                self.note(champion, f"rolled back to version {history[-1]}")
            return history[-1]

    def lock(self) -> FileLock:
        """Excludes other processes that share this CTRFLOW_HOME; MLflow has no compare-and-swap."""
        return FileLock(home() / f".{self.name}.lock")

    def _move(self, number: int, history: list[int], withdrawn: int | None = None) -> None:
        """In this order, a crash at any point leaves the gate no freer than it was or should be."""
        verify(self.bundle(number))
        self._client.set_registered_model_tag(self.name, HISTORY, json.dumps(history[-HISTORY_LENGTH:]))
        if withdrawn:
            self._client.set_model_version_tag(self.name, str(withdrawn), WITHDRAWN, "true")
        self._client.set_registered_model_alias(self.name, CHAMPION, str(number))
        if self.version(number).withdrawn:
            self._client.set_model_version_tag(self.name, str(number), WITHDRAWN, "false")

    def _history_until_now(self) -> list[int]:
        champion = self.alias()
        return [*self._history(champion), *filter(None, [champion])]

    def _history(self, champion: int | None, existing: set[int] | None = None) -> list[int]:
        """Earlier champions, oldest first. The current one is skipped if it is last, so the stored list is
        right both before and after the alias moves, and a crash between the two writes does no harm.
        """
        stored = json.loads(self._client.get_registered_model(self.name).tags.get(HISTORY, "[]"))
        history = [number for number in stored if existing is None or number in existing]
        while history and history[-1] == champion:
            history.pop()
        return history

    def _entry(self, number: int) -> Any:
        try:
            return self._client.get_model_version(self.name, str(number))
        except MlflowException as error:
            if not is_missing(error):
                raise
            raise InputError(
                f"{self.name} has no version {number}. See: ctrflow status {self.name}"
            ) from None


@contextmanager
def open_model(name: str) -> Iterator[RegisteredModel]:
    if not is_model_name(name):
        raise InputError(f"{quote(name)} is not the name of a model.")
    if (database := local_database()) and not database.exists():
        raise NoSuchModel(
            f"There is no model {quote(name)}: {home()} has no registry. Run a pipeline, or set CTRFLOW_HOME."
        )
    with connect() as client:
        try:
            client.get_registered_model(name)
        except MlflowException as error:
            if not is_missing(error):
                raise
            names = [model.name for model in client.search_registered_models(max_results=1000)]
            raise NoSuchModel(f"There is no model {quote(name)}. {suggest(name, names)}") from None
        yield RegisteredModel(client, name)


def _describe(entry: Any) -> Version:
    return Version(
        version=entry.version,
        created=datetime.fromtimestamp(entry.creation_timestamp // 1000, UTC),
        run_id=entry.run_id or None,
        auc=entry.tags.get(AUC),
        logloss=entry.tags.get(LOGLOSS),
        reason=entry.tags.get(REASON),
        withdrawn=entry.tags.get(WITHDRAWN) == "true",
    )
