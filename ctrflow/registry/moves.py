"""The history of a model's aliases, and how it is stored in the model's tags.

The tags are the model's, so the history survives the deletion of versions. Servers fetch all of them every
second, and MLflow lists them on the model's page, so the moves are compressed into a few pages of one tag
each. Nothing here writes, or imports MLflow.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, Self

from pydantic import ConfigDict, TypeAdapter

from ctrflow.records import Record

PAGE = "ctrflow.moves."  # followed by the page's number. It holds a JSON list of moves, in zlib and Base64
PENDING = "ctrflow.pending_move"  # a move as JSON, from just before its alias moves until a page has it
KEPT_MOVES = 200  # the oldest page is deleted once the other pages hold this many moves
MAX_PAGE = 5000  # the characters that MLflow's table has room for in a model's tag
MAX_REASON = 750  # characters, so that a move fits in a tag even if JSON has to escape each of them

Kind = Literal[
    "promoted",
    "approved",
    "forced",
    "rolled back",
    "refreshed",
    "moved outside",
    "made challenger",
    "withdrawn",
]


class Move(Record):
    """One change of the champion or of the challenger."""

    model_config = ConfigDict(extra="ignore")  # a newer worker may write more than an older server knows

    time: datetime  # in UTC. For a move in MLflow's UI, this is when ctrflow noticed it
    kind: Kind
    version: int  # the version that got the alias, or the challenger that was withdrawn
    replaced: int | None  # the version that lost that alias to `version`
    reason: str

    @classmethod
    def now(cls, kind: Kind, version: int, replaced: int | None, reason: str) -> Self:
        """Return a move at the present time, with its reason cut to `MAX_REASON` characters."""
        reason = reason if len(reason) <= MAX_REASON else f"{reason[: MAX_REASON - 1]}…"
        return cls(time=datetime.now(UTC), kind=kind, version=version, replaced=replaced, reason=reason)

    @property
    def changes_champion(self) -> bool:
        """Whether this move is of the champion's alias, and not of the challenger's."""
        return self.kind not in ("made challenger", "withdrawn")


_MOVES = TypeAdapter(tuple[Move, ...])


def stored_moves(tags: Mapping[str, str]) -> list[Move]:
    """The moves in the pages among a model's tags, oldest first."""
    return [move for page in _pages(tags).values() for move in page]


def pending_move(tags: Mapping[str, str], champion: int | None, challenger: int | None) -> Move | None:
    """The move that a process has made and not yet added to a page, if there is one.

    A process announces each move before it makes it. It may have died in between, so the aliases decide
    whether the move took place.
    """
    try:
        move = Move.model_validate_json(tags.get(PENDING, ""))
    except ValueError:
        return None
    has_alias = move.version == (champion if move.changes_champion else challenger)
    took_place = not has_alias if move.kind == "withdrawn" else has_alias
    return move if took_place and move not in stored_moves(tags) else None


def tags_that_add(move: Move, tags: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    """Yield the changes to a model's tags that add a move. None deletes a tag.

    The first change adds the move, and any others delete old pages.
    """
    pages = _pages(tags)
    last = max(pages, default=0)
    if not pages.get(last) or len(_encode([*pages[last], move])) > MAX_PAGE:
        last += 1
    pages[last] = (*pages.get(last, ()), move)
    yield f"{PAGE}{last}", _encode(pages[last])
    count = sum(map(len, pages.values()))
    for number, page in pages.items():
        if (count := count - len(page)) >= KEPT_MOVES:
            yield f"{PAGE}{number}", None


def _pages(tags: Mapping[str, str]) -> dict[int, tuple[Move, ...]]:
    texts = {key.removeprefix(PAGE): text for key, text in tags.items() if key.startswith(PAGE)}
    return {int(number): _decode(texts[number]) for number in sorted(filter(str.isdecimal, texts), key=int)}


def _encode(moves: Sequence[Move]) -> str:
    return base64.b64encode(zlib.compress(_MOVES.dump_json(tuple(moves)), 9)).decode()


@lru_cache(64)
def _decode(text: str) -> tuple[Move, ...]:
    """A page that was damaged, as by an edit in MLflow's UI, has no moves."""
    try:
        return _MOVES.validate_json(zlib.decompress(base64.b64decode(text)))
    except (ValueError, zlib.error):
        return ()
