"""The Markdown that MLflow shows on the pages of a model, of its versions and of their runs.

Users write in these descriptions too. So ctrflow's text ends in a hidden comment with a digest of each of its
lines, and a later text replaces only those lines.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from ctrflow.markdown import as_text
from ctrflow.registry.entries import State, Version
from ctrflow.registry.moves import Kind, Move

MAX_DESCRIPTION = 5000  # the characters that MLflow's tables have room for
MAX_CLAUSE = 400  # the characters of a reason that are shown
RECENT_MOVES = 10

_COMMENT = re.compile(r"<!-- ctrflow keeps the lines above up to date: ([0-9a-f ]*)-->")
_STATES: dict[State, str] = {
    "live": "is live",
    "waiting": "waits for approval",
    "challenger": "is the challenger",
    "rolled back": "was rolled back",
    "withdrawn": "was withdrawn",
    "replaced": "was replaced",
    "superseded": "no longer waits for approval",
    "rejected": "was rejected",
    "inconclusive": "is inconclusive",
    "registered": "is registered",
}
_MOVES: dict[Kind, str] = {
    "promoted": "was promoted by the gate",
    "approved": "was approved",
    "forced": "was forced live",
    "rolled back": "went live again",
    "refreshed": "went live with refreshed caches",
    "moved outside": "went live",
    "made challenger": "became the challenger",
    "withdrawn": "stopped being the challenger",
}
_VERDICTS = {"passed": "passed it", "rejected": "rejected it", "inconclusive": "could not tell"}


def model_lines(versions: Sequence[Version], challenger: int | None, moves: Sequence[Move]) -> list[str]:
    """Return the lines that say which version is live, which ones may follow it, and what moved lately."""
    live = next((version for version in versions if version.state == "live"), None)
    lines = [_headline(live, live.live_since) if live else "**No version is live.**"]
    for version in versions:
        if version.state == "waiting":
            role = " is the challenger, and" if version.version == challenger else ""
            lines += ["", f"Version {version.version}{role} waits for approval."]
        elif version.state == "challenger":
            lines += ["", f"Version {version.version} is the challenger."]
    return [*lines, *_history(moves)]


def version_lines(
    version: Version, since: datetime | None, verdict: tuple[str, datetime] | None, moves: Sequence[Move]
) -> list[str]:
    """Return the lines that say what became of a version.

    Args:
        version: The version.
        since: When the version entered its state, if that is known.
        verdict: The gate's last outcome and its time, if they are known.
        moves: All moves of the model.
    """
    lines = [_headline(version, since)]
    if verdict and verdict[0] in _VERDICTS:
        outcome, time = verdict
        lines += ["", f"The gate {_VERDICTS[outcome]} on {_time(time)}: {_clause(version.gate_reason or '')}"]
    own = [move for move in moves if version.version in (move.version, move.replaced)]
    if version.reason and (version.state == "superseded" or not (verdict or own)):
        lines += ["", _clause(version.reason[:1].upper() + version.reason[1:])]
    return [*lines, *_history(own)]


def merge(lines: Sequence[str], stored: str | None) -> str:
    """Return a description that starts with `lines`, and keeps all in `stored` that ctrflow did not write.

    Lines are dropped from the end of `lines` until the description fits in MLflow.
    """
    others = _written_by_others(stored or "")
    for count in range(len(lines), 0, -1):
        digests = "".join(f"{_digest(line)} " for line in lines[:count] if line)
        comment = f"<!-- ctrflow keeps the lines above up to date: {digests}-->"
        text = "\n".join([*lines[:count], "", comment, "", others]).rstrip()
        if len(text) <= MAX_DESCRIPTION:
            return text
    return others


def _written_by_others(stored: str) -> str:
    if not (comment := _COMMENT.search(stored)):
        return stored
    digests, kept = comment[1].split(), []
    for line in stored[: comment.start()].splitlines():
        if _digest(line) in digests:
            digests.remove(_digest(line))
        else:
            kept.append(line)
    parts = ("\n".join(kept), stored[comment.end() :])
    return "\n\n".join(part.strip("\r\n") for part in parts if part.strip())


def _digest(line: str) -> str:
    return hashlib.sha256(line.strip().encode()).hexdigest()[:6]


def _headline(version: Version, since: datetime | None) -> str:
    is_lasting = version.state in ("live", "waiting", "challenger", "superseded", "inconclusive")
    when = f"{', since' if is_lasting else ' on'} {_time(since)}" if since else ""
    return f"**Version {version.version} {_STATES[version.state]}**{when}."


def _history(moves: Sequence[Move]) -> Iterator[str]:
    if moves:
        yield from ("", "Recent moves, newest first:", "")
    for move in reversed(moves[-RECENT_MOVES:]):
        other = f" in place of version {move.replaced}" if move.replaced else ""
        event = f"Version {move.version} {_MOVES[move.kind]}{other}"
        yield f"- {_time(move.time)}: {event}. {_clause(move.reason[:1].upper() + move.reason[1:])}"


def _clause(reason: str) -> str:
    """A reason may quote a user's data, so it is escaped."""
    return as_text(f"{reason[:MAX_CLAUSE]}…" if len(reason) > MAX_CLAUSE else f"{reason.rstrip('.')}.")


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
