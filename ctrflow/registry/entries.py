"""The registry's stored format: the tags, aliases and artifacts of a model and of its versions.

docs/reference/formats.md lists them. Nothing here writes, or imports MLflow.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.errors import InputError, quote, refuse_newer_format
from ctrflow.records import Record
from ctrflow.registry.moves import PENDING, Move, pending_move, stored_moves

CURRENT_FORMAT = 1  # covers a model's tags and aliases, and the tags and artifacts of all its versions
CHAMPION, CHALLENGER = "champion", "challenger"
MODEL, BUNDLE, HANDOVER = "model", "model/data/bundle", "handover"  # folders among a run's artifacts

# Tags of a version.
DIGEST = "ctrflow.bundle"  # the digest of the version's bundle
LIVE = "ctrflow.live"  # a LiveTag, as JSON
HANDOVER_DIGEST = "ctrflow.handover"
AUC, LOGLOSS = "ctrflow.auc", "ctrflow.logloss"
TRAINED_THROUGH = "ctrflow.trained_through"  # see `Version`. A date is in ISO 8601
WEIGHTS = "ctrflow.weights"  # a digest that is equal for versions with the same trained weights
PARENT_WEIGHTS = "ctrflow.parent_weights"  # that digest of the version that this one was retrained from
REASON, APPROVABLE, DECAY = "ctrflow.reason", "ctrflow.approvable", "ctrflow.decay"  # see `Version`
OTHER_DECAYS = "ctrflow.other_decays"  # a JSON object. Only a model with several labels has this tag
REPLACES = "ctrflow.replaces"  # the champion whose place a refreshed version took in the history
AWAITS_VERDICT = "ctrflow.awaits_verdict"  # the Unix time of registration, or 0 once the gate has judged
GATE_OUTCOME = "ctrflow.gate_outcome"  # of the gate's last verdict: passed, rejected or inconclusive
GATE_REASON = "ctrflow.gate_reason"
JUDGED = "ctrflow.judged"  # the time of that verdict, in ISO 8601
# `publishing` derives the next four tags from the others, and copies the first three to the version's run.
STATE, STATE_SINCE = "ctrflow.state", "ctrflow.state_since"
WENT_LIVE = "ctrflow.went_live"  # `Version.live_since`, which it supplies once the history drops that move
RUN_DESCRIBED = "ctrflow.run_described"  # a digest of what the run was last told

OUTCOME = "ctrflow.outcome"  # a tag of a run

# Tags of a registered model.
FORMAT = "ctrflow.format"
HISTORY = "ctrflow.history"  # a JSON list of the earlier champions, oldest first
# Where ctrflow last saw each alias, which MLflow's UI can move too. 0 means that no version had it.
LAST_CHAMPION, LAST_CHALLENGER = "ctrflow.last_champion", "ctrflow.last_challenger"
DESCRIBED = "ctrflow.described"  # equals `described_mark` while all descriptions are up to date
TRIAL = "ctrflow.trial"  # "VERSION UNIX_TIME" of the last report by a server that tries the challenger
CHOSEN_CHALLENGER = "ctrflow.chosen_challenger"  # the version that a person made the challenger
# The tag `ctrflow.withdrawn.N` holds the WEIGHTS of version N. It is the model's tag, so that it survives
# the deletion of that version.
WITHDRAWN = "ctrflow.withdrawn."
NOTES = "mlflow.ctrflow."  # followed by a note's key. MLflow's UI hides the tags that start with "mlflow."

State = Literal[
    "live",  # it is the champion
    "waiting",  # it passed the gate and waits for approval, with or without the challenger's alias
    "challenger",  # a person made it the challenger, and it does not wait for approval
    "rolled back",  # it was the champion until a rollback
    "withdrawn",  # a person or a canary took it out of service in another way
    "replaced",  # it was the champion until another version took over
    "superseded",  # it waited for approval until another version took its place
    "rejected",  # by the gate
    "inconclusive",  # the gate could not tell
    "registered",  # no verdict on it is recorded
]


class Version(Record):
    """One registered version, as `ctrflow status` lists it."""

    version: int
    created: datetime
    run_id: str | None  # the MLflow run that holds the version's files
    auc: float | None  # on the version's own test rows, as is the log loss
    logloss: float | None
    trained_through: float | datetime | None  # the time of its newest training row, if that is known
    reason: str | None  # why the version was last promoted, or was not
    withdrawn: bool  # a person or a canary took the version out of service, so the gate will not promote it
    approvable: bool  # the version passed the gate, and has not been approved yet
    decay: float  # the log loss that the promotions up to this one gave away, since the best champion
    other_decays: dict[str, float]  # the same in the tasks after the main one, by label
    state: State = "registered"
    gate_reason: str | None = None  # the reason of the gate's last verdict, which no move changes
    live_since: datetime | None = None  # when the version last became the champion, if that is recorded


class LiveTag(Record):
    """What a version with live features records, so that their age is known without fetching its bundle."""

    newest: float  # the time of the newest row in the bundle's state, in seconds since 1970
    store: str | None  # as in the manifest


class ModelReader(ABC):
    """Reads a registered model's aliases, versions and bundles. A subclass supplies MLflow's records."""

    name: str

    def read(self) -> Any:
        """Fetch MLflow's record of the model, which has `tags` and `aliases`.

        Each read checks the format, because a newer ctrflow may raise it while a server is running.
        """
        model = self._model_record()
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
        return alias_in(self.read(), alias)

    def moves(self) -> list[Move]:
        """The recorded moves of the champion and the challenger, oldest first. The last 200 or more stay."""
        return moves_in(self.read())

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

    def version(self, number: int) -> Version:
        """Describe one version. A number that does not exist raises `InputError`."""
        return describe_version(self._entry(number), self.read())

    def live(self, number: int) -> LiveTag | None:
        """Return what the version records of its live features, or None if it has none."""
        tag = self._entry(number).tags.get(LIVE)
        return LiveTag.model_validate_json(tag) if tag else None

    def versions(self) -> list[Version]:
        """Describe all versions, oldest first."""
        record = self.read()
        return [describe_version(entry, record) for entry in self._version_records()]

    def bundle(self, number: int) -> Path:
        """The local folder of the version's bundle, which is downloaded first if the store is remote."""
        entry = self._entry(number)
        digest = self._digest(entry, DIGEST)
        folder = self._fetch_bundle(entry, digest)
        if not folder.is_dir() or bundle_digest(folder) != digest:
            raise InputError(
                f"The bundle of version {number} of {self.name} is missing or changed: {folder}. "
                f"Restore it, or make another version the champion. See: ctrflow status {self.name}"
            )
        return folder

    def read_note(self, key: str) -> str | None:
        """The text that `StoredModel.write_note` stored under `key`, or None."""
        note: str | None = self.read().tags.get(NOTES + key)
        return note

    def _digest(self, entry: Any, tag: str) -> str:
        """Read a digest, which becomes part of a download's path and so must be alphanumeric."""
        if not (digest := str(entry.tags.get(tag, ""))).isalnum():
            raise InputError(f"Version {entry.version} of {self.name} was not made by ctrflow.")
        return digest

    def _withdrawn(self) -> dict[int, str]:
        """Map each withdrawn version to the digest of its weights."""
        tags = self.read().tags
        return {int(key.removeprefix(WITHDRAWN)): tags[key] for key in tags if key.startswith(WITHDRAWN)}

    def _entry(self, number: int) -> Any:
        if (entry := self._version_record(number)) is None:
            raise InputError(f"{self.name} has no version {number}. See: ctrflow status {self.name}")
        return entry

    @abstractmethod
    def _model_record(self) -> Any:
        """The model's record, with `tags` and `aliases`."""

    @abstractmethod
    def _version_record(self, number: int) -> Any:
        """The version's record, or None if there is no such version.

        It has `version`, `creation_timestamp`, `run_id`, `source` and `tags`.
        """

    @abstractmethod
    def _version_records(self) -> Iterable[Any]:
        """The records of all versions, oldest first."""

    @abstractmethod
    def _fetch_bundle(self, entry: Any, digest: str) -> Path:
        """The local folder of the bundle of the version whose record is `entry`."""


def artifact_uri(entry: Any, path: str) -> str:
    """The address of `path` among the artifacts of the version whose record is `entry`."""
    return f"{entry.source.removesuffix(MODEL)}{path}"


def alias_in(record: Any, alias: str) -> int | None:
    """The number of the version that has the alias in a model's record, or None if no version has it."""
    version = record.aliases.get(alias)
    return None if version is None else int(version)  # an int from SQLite, a string over HTTP


def moves_in(record: Any) -> list[Move]:
    """The moves in a model's record, oldest first."""
    pending = pending_move(record.tags, alias_in(record, CHAMPION), alias_in(record, CHALLENGER))
    return [*stored_moves(record.tags), *filter(None, [pending])]


def described_mark(record: Any) -> str:
    """What the tag `DESCRIBED` holds once the descriptions agree with this record of a model."""
    return f"for champion {alias_in(record, CHAMPION) or 'none'}"


def has_unrecorded_move(record: Any) -> bool:
    """Whether, by a model's record, an alias was moved without ctrflow, or a change was left unfinished."""
    champion, challenger = alias_in(record, CHAMPION), str(alias_in(record, CHALLENGER) or 0)
    return (
        (champion is not None and str(champion) != record.tags.get(LAST_CHAMPION))
        or record.tags.get(LAST_CHALLENGER, challenger) != challenger
        or PENDING in record.tags
        or record.tags.get(DESCRIBED) not in (None, described_mark(record))
    )


def describe_version(entry: Any, record: Any) -> Version:
    """Describe the version whose record is `entry`. `record` is its model's."""
    number, moves = int(entry.version), [move for move in moves_in(record) if move.changes_champion]
    times = [move.time for move in moves if move.version == number]
    live_since = times[-1] if times else entry.tags.get(WENT_LIVE)
    if number == alias_in(record, CHAMPION) and moves and moves[-1].version != number:
        live_since = None  # its latest move is not recorded
    return Version(
        version=entry.version,
        created=datetime.fromtimestamp(entry.creation_timestamp // 1000, UTC),
        run_id=entry.run_id or None,
        auc=entry.tags.get(AUC),
        logloss=entry.tags.get(LOGLOSS),
        trained_through=entry.tags.get(TRAINED_THROUGH),
        reason=entry.tags.get(REASON),
        withdrawn=f"{WITHDRAWN}{number}" in record.tags,
        approvable=entry.tags.get(APPROVABLE) == "true",
        decay=entry.tags.get(DECAY, 0),
        other_decays=json.loads(entry.tags.get(OTHER_DECAYS, "{}")),
        state=_state(entry, record, moves),
        gate_reason=entry.tags.get(GATE_REASON),
        live_since=live_since,
    )


def _state(entry: Any, record: Any, champions_moves: list[Move]) -> State:
    number = int(entry.version)
    moves = [move for move in champions_moves if number in (move.version, move.replaced)]
    if number == alias_in(record, CHAMPION):
        return "live"
    if entry.tags.get(APPROVABLE) == "true":
        return "waiting"
    if number == alias_in(record, CHALLENGER):
        return "challenger"
    if f"{WITHDRAWN}{number}" in record.tags:
        return "rolled back" if moves and moves[-1].kind in ("rolled back", "moved outside") else "withdrawn"
    if moves or WENT_LIVE in entry.tags or number in json.loads(record.tags.get(HISTORY, "[]")):
        return "replaced"
    if (outcome := entry.tags.get(GATE_OUTCOME)) in ("rejected", "inconclusive"):
        return "rejected" if outcome == "rejected" else "inconclusive"
    return "superseded" if outcome == "passed" and APPROVABLE in entry.tags else "registered"
