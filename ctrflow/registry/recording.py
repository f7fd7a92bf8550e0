"""Adding moves to a model's history, so that each is there once, even after a crash.

A failure to record a move is only a warning. An error would invite the user to try again, and a rollback
would then go back twice.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ctrflow.errors import CtrflowError
from ctrflow.registry.client import explaining_errors
from ctrflow.registry.entries import CHALLENGER, CHAMPION, LAST_CHALLENGER, LAST_CHAMPION, alias_in
from ctrflow.registry.lock import ModelLock
from ctrflow.registry.moves import PENDING, Move, pending_move, stored_moves, tags_that_add
from ctrflow.registry.stored_model import StoredModel

log = logging.getLogger(__name__)


@contextmanager
def warning_on_failure(what: str) -> Iterator[None]:
    """Turn a failure of MLflow, or the loss of the lock, into a warning that `what` was not written."""
    try:
        with explaining_errors():
            yield
    except CtrflowError as error:
        log.warning("Warning: %s did not reach MLflow: %s", what, error)


class MoveRecorder:
    """Writes the history of a model whose lock this process holds."""

    def __init__(self, model: StoredModel, lock: ModelLock) -> None:
        self._model, self._lock = model, lock

    @contextmanager
    def recording(self, move: Move) -> Iterator[None]:
        """Record the move that the block makes. If the block raises, `catch_up` later finds out if it did."""
        with warning_on_failure("the history of moves"):
            self._model.set_tag(PENDING, move.model_dump_json())
        yield
        with warning_on_failure("the history of moves"):
            self._add(move)
            self._model.set_tag(PENDING, None)

    def catch_up(self) -> None:
        """Record the move of a process that died, and then the moves that were made without ctrflow."""
        with warning_on_failure("the history of moves"):
            record = self._model.read()
            champion, challenger = alias_in(record, CHAMPION), alias_in(record, CHALLENGER)
            if PENDING in record.tags:
                if move := pending_move(record.tags, champion, challenger):
                    self._add(move)
                self._model.set_tag(PENDING, None)
            self._notice_champion(champion)
            self._notice_challenger(challenger, champion)

    def remember_challenger(self, number: int | None) -> None:
        """Store where ctrflow last saw the challenger's alias."""
        self._model.set_tag(LAST_CHALLENGER, str(number or 0))

    def _notice_champion(self, champion: int | None) -> None:
        tags = self._model.read().tags
        recorded = [move.version for move in stored_moves(tags) if move.changes_champion]
        # With neither of these, the champion is from before ctrflow kept a history, and nothing is known.
        last_seen = int(tags[LAST_CHAMPION]) if LAST_CHAMPION in tags else next(reversed(recorded), None)
        if champion and last_seen not in (None, champion) and recorded[-1:] != [champion]:
            self._add(Move.now("moved outside", champion, last_seen or None, "made the champion in MLflow"))

    def _notice_challenger(self, challenger: int | None, champion: int | None) -> None:
        tags = self._model.read().tags
        if tags.get(LAST_CHALLENGER) == str(challenger or 0):
            return
        last_seen, move = int(tags.get(LAST_CHALLENGER, 0)) or None, None
        if challenger and LAST_CHALLENGER in tags:
            move = Move.now("made challenger", challenger, last_seen, "made the challenger in MLflow")
        elif last_seen and last_seen != champion:  # a new champion gives up its other alias
            move = Move.now("withdrawn", last_seen, None, "its alias was removed in MLflow")
        latest = [(other.kind, other.version) for other in stored_moves(tags)[-1:]]
        if move and latest != [(move.kind, move.version)]:
            self._add(move)
        else:
            self.remember_challenger(challenger)

    def _add(self, move: Move) -> None:
        self._lock.renew()
        for key, value in tags_that_add(move, self._model.read().tags):
            self._model.set_tag(key, value)
        if not move.changes_champion:
            self.remember_challenger(None if move.kind == "withdrawn" else move.version)
