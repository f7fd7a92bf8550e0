"""What the status page shows, gathered from the server, the registry and the traffic history."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ctrflow.features.live.definitions import LIVE, Definitions
from ctrflow.registry.entries import CHALLENGER, Version
from ctrflow.registry.moves import Move
from ctrflow.registry.notes import Deployments, LastRun, Streak
from ctrflow.registry.reference import NoSuchModel, Reference, read_model
from ctrflow.serving.live.commands import LiveStatus, live_status
from ctrflow.serving.observability.traffic import Traffic
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion
from ctrflow.serving.settings import ServerSettings
from ctrflow.serving.status.monitor_notes import AbTestNote, LiveAuc, MonitorNote

FLOWS = (
    "train",
    "retrain",
    "tune",
    "monitor",
    "score",
    "refresh-cache",
    "clean",
)  # whose last runs are shown


class Feed(NamedTuple):
    """How fresh the serving version's live features are, and how fresh it was trained to expect them."""

    status: LiveStatus
    lag_seconds: float


@dataclass(frozen=True)
class Registered:
    """A registered model as it stood at one moment."""

    champion: int | None
    challenger: int | None
    before_champion: int | None  # the version that a rollback would restore
    versions: dict[int, Version]
    moves: list[Move]  # oldest first
    last_runs: dict[str, LastRun]  # by flow
    streak: Streak | None
    monitor: MonitorNote | None
    live_auc: LiveAuc | None
    ab_test: AbTestNote | None
    feed: Feed | None
    deployments: Deployments | None

    @property
    def waiting(self) -> list[Version]:
        """The versions that wait for approval."""
        return [version for version in self.versions.values() if version.approvable]


def read_registry(name: str, serving: ModelVersion | None) -> Registered | None:
    """Reads all that the page needs from the registry, or returns None if that has no such model yet."""
    try:
        with read_model(name) as model:
            versions = {version.version: version for version in model.versions()}
            feed = None
            if (
                serving
                and (number := int(serving.version)) in versions
                and (live := live_status(model, number))
            ):
                feed = Feed(live, _lag_seconds(serving.folder))
            return Registered(
                champion=model.alias(),
                challenger=model.alias(CHALLENGER),
                before_champion=next(reversed(model.champions_before(model.alias(), versions)), None),
                versions=versions,
                moves=model.moves(),
                last_runs={flow: run for flow in FLOWS if (run := LastRun.read(model, flow))},
                streak=Streak.read(model),
                monitor=MonitorNote.read(model),
                live_auc=LiveAuc.read(model),
                ab_test=AbTestNote.read(model),
                feed=feed,
                deployments=Deployments.read(model),
            )
    except NoSuchModel:
        return None


def _lag_seconds(bundle: Path) -> float:
    return Definitions.read(bundle / LIVE).config.lag.seconds


@dataclass(frozen=True)
class Facts:
    """The state of one server and of its model, now."""

    now: datetime
    name: str
    settings: ServerSettings
    serving: ModelSet | None  # None while the server waits for a first version
    reference: Reference | None  # what the server follows, or None if it was given a bundle's folder
    is_following: bool  # whether its last poll of the registry found the version that `reference` names
    is_stale: bool  # whether the alias names a version that the server could not load
    registered: Registered | None  # as it was last read
    registry_error: str | None  # why it could not be read this time
    last_hour: Traffic | None
    history_error: str | None  # why the traffic history cannot be read or written

    @property
    def version(self) -> Version | None:
        """The registry's entry for the version that is serving."""
        if not (self.serving and self.registered):
            return None
        return self.registered.versions.get(int(self.serving.champion.version))

    @property
    def arrival(self) -> Move | None:
        """The move that made the serving version the champion, if it still is and the move is recorded."""
        if not (self.registered and self.version and self.version.state == "live"):
            return None
        last = next((move for move in reversed(self.registered.moves) if move.changes_champion), None)
        return last if last and last.version == self.version.version else None
