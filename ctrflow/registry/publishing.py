"""Keeping what MLflow shows of a model true: the tags, descriptions and run names that follow from its state.

All of them are worked out anew from the aliases, the verdicts and the moves, and only differences are
written. So no move needs to know what it changes, and whoever next takes the lock repairs what a crash left.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ctrflow.registry.client import MlflowClient, MlflowException, is_missing
from ctrflow.registry.descriptions import merge, model_lines, version_lines
from ctrflow.registry.entries import (
    CHALLENGER,
    DESCRIBED,
    DIGEST,
    GATE_OUTCOME,
    GATE_REASON,
    JUDGED,
    OUTCOME,
    RUN_DESCRIBED,
    STATE,
    STATE_SINCE,
    WENT_LIVE,
    Version,
    alias_in,
    describe_version,
    described_mark,
    moves_in,
)
from ctrflow.registry.lock import ModelLock
from ctrflow.registry.moves import Move
from ctrflow.registry.stored_model import StoredModel
from ctrflow.stages import digest

NOTE = "mlflow.note.content"  # the tag that MLflow shows as a run's description
MAX_VERSIONS = 20  # that are written under one lock. An earlier release may have left hundreds to describe


@dataclass(frozen=True)
class _Page:
    """What MLflow should show of one version. `entry` is MLflow's record of it."""

    entry: Any
    version: Version
    tags: dict[str, str]
    lines: list[str]

    @classmethod
    def of(cls, entry: Any, record: Any, moves: list[Move]) -> "_Page":
        version, stored = describe_version(entry, record), entry.tags
        since = _read_time(stored.get(STATE_SINCE))
        if version.state == "live":
            since = version.live_since
        elif version.state != stored.get(STATE):
            has_moved = any(version.version in (move.version, move.replaced) for move in moves)
            # Nobody knows when a version that an earlier release left entered its state.
            since = datetime.now(UTC) if STATE in stored or JUDGED in stored or has_moved else None
        times = {WENT_LIVE: version.live_since, STATE_SINCE: since}
        tags = {key: time.isoformat(timespec="seconds") for key, time in times.items() if time}
        judged = _read_time(stored.get(JUDGED))
        verdict = (stored.get(GATE_OUTCOME, ""), judged) if judged else None
        return cls(
            entry, version, tags | {STATE: version.state}, version_lines(version, since, verdict, moves)
        )

    @property
    def is_shown_on_version(self) -> bool:
        has_text = merge(self.lines, self.entry.description) == self.entry.description
        return has_text and self.tags.items() <= self.entry.tags.items()

    @property
    def is_shown_on_run(self) -> bool:
        """A version that a user registered has a run of the user's, which ctrflow leaves alone."""
        is_ours = self.entry.run_id and DIGEST in self.entry.tags
        return not is_ours or self.entry.tags.get(RUN_DESCRIBED) == self.digest

    @property
    def digest(self) -> str:
        return digest([self.tags, self.lines])[:12]


def publish(client: MlflowClient, model: StoredModel, lock: ModelLock, describes_all: bool) -> None:
    """Bring the model's description, its versions and their runs up to date. Call this under the lock.

    The versions that an earlier release left undescribed are written only with `describes_all`. A rollback or
    a server's poll, which catch up when they open the model, must not wait for them.
    """
    record, entries = model.read(), model.entries()
    moves = moves_in(record)
    pages = [_Page.of(entry, record, moves) for entry in entries]
    lines = model_lines([page.version for page in pages], alias_in(record, CHALLENGER), moves)
    if (text := merge(lines, record.description)) != record.description:
        lock.renew()
        client.update_registered_model(model.name, text)

    moved = {number for move in moves[-2:] for number in (move.version, move.replaced)}
    stale = [page for page in reversed(pages) if not (page.is_shown_on_version and page.is_shown_on_run)]
    due = {page.version.version for page in stale if {STATE, JUDGED} & page.entry.tags.keys()} | moved
    stale = [page for page in stale if describes_all or page.version.version in due]
    stale.sort(key=lambda page: (page.version.version not in moved, page.is_shown_on_version))
    may_write_runs = True
    for page in stale[:MAX_VERSIONS]:
        if page.is_shown_on_version and not may_write_runs:
            continue
        lock.renew()
        _write_version(client, model, page)
        try:
            if may_write_runs and not page.is_shown_on_run:
                _write_run(client, page)
                model.set_version_tag(page.version.version, RUN_DESCRIBED, page.digest)
        except MlflowException:  # this account may have no rights on the experiment, and a later one may
            may_write_runs = False
    if all(page.is_shown_on_version for page in stale[MAX_VERSIONS:] if page.version.version in due):
        model.set_tag(DESCRIBED, described_mark(record))


def _write_version(client: MlflowClient, model: StoredModel, page: _Page) -> None:
    number, entry = page.version.version, page.entry
    if (text := merge(page.lines, entry.description)) != entry.description:
        client.update_model_version(model.name, str(number), text)
    for key, value in page.tags.items():
        if entry.tags.get(key) != value:
            model.set_version_tag(number, key, value)


def _write_run(client: MlflowClient, page: _Page) -> None:
    from mlflow.entities import RunTag

    try:
        run = client.get_run(page.entry.run_id)
    except MlflowException as error:
        if is_missing(error):
            return
        raise
    if run.info.lifecycle_stage != "active":  # MLflow refuses writes to a deleted run
        return
    stored, version = run.data.tags, page.version
    tags = page.tags | {NOTE: merge(page.lines, stored.get(NOTE))}
    if version.gate_reason:
        tags[GATE_REASON] = version.gate_reason
    if outcome := _outcome(version, page.entry.tags.get(GATE_OUTCOME), stored.get(OUTCOME)):
        tags[OUTCOME] = outcome
    title = f"version {version.version}"
    if run.info.run_name in (title, f"{title}: {stored.get(STATE)}"):  # a name that a user gave it stays
        tags["mlflow.runName"] = f"{title}: {version.state}"
    client.log_batch(
        run.info.run_id, tags=[RunTag(*tag) for tag in tags.items() if tag not in stored.items()]
    )


def _outcome(version: Version, gate_outcome: str | None, stored: str | None) -> str | None:
    """The gate's outcome, except that `waiting` gives way to what ended the wait."""
    if gate_outcome != "passed" and (gate_outcome or stored != "waiting"):
        return gate_outcome
    if version.state == "registered":  # the process died before the alias moved
        return "superseded" if stored == "waiting" else None
    was_live = version.live_since or version.state in ("live", "replaced")
    return "promoted" if was_live and version.state != "waiting" else version.state


def _read_time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:
        return None
