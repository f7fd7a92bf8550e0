"""The changes to a registered model that need its lock, each made so that a crash halfway does no harm.

MLflow has no transactions, and one move of an alias takes several calls. This module owns their order.
`versions` decides which moves to make.
"""

import json
from contextlib import suppress

from ctrflow.registry.client import MlflowClient, MlflowException
from ctrflow.registry.entries import (
    APPROVABLE,
    CHALLENGER,
    CHAMPION,
    CHOSEN_CHALLENGER,
    HISTORY,
    LAST_CHAMPION,
)
from ctrflow.registry.lock import ModelLock
from ctrflow.registry.moves import Kind, Move
from ctrflow.registry.recording import MoveRecorder
from ctrflow.registry.stored_model import StoredModel

HISTORY_LENGTH = 200  # the most earlier champions that are remembered, so that the list fits in a tag


class LockedWriter:
    """Moves a model's aliases and deletes its versions. `RegisteredModel.lock` yields one.

    The lock is renewed before each such write, which raises `CtrflowError` if another process has taken it.
    """

    def __init__(self, client: MlflowClient, model: StoredModel, lock: ModelLock) -> None:
        self._client, self._model, self._lock = client, model, lock
        self._recorder = MoveRecorder(model, lock)

    def set_champion(
        self, number: int, kind: Kind, reason: str, history: list[int], withdraw: int | None = None
    ) -> None:
        """Make a version the champion, with `history` as the earlier champions, and withdraw `withdraw`.

        `kind` and `reason` go into the record of the move.

        The withdrawal is written before the alias moves, and the new champion's own is lifted last. So a
        crash at any point never lets the gate promote what it could not promote before or after the move.
        """
        model = self._model
        self._lock.renew()
        # Without this tag, a move that crashes halfway is not taken for one that was made outside ctrflow.
        model.set_tag(LAST_CHAMPION, None)
        self._write_history(history)
        if withdraw:
            model.mark_withdrawn(withdraw)
        self._lock.renew()
        with self._recorder.recording(Move.now(kind, number, model.alias(), reason)):
            self._client.set_registered_model_alias(model.name, CHAMPION, str(number))
        with suppress(MlflowException):  # the next process that opens the model writes the tag
            model.set_tag(LAST_CHAMPION, str(number))
        self.end_candidacy(number)
        self.supersede_waiting(number)
        model.lift_withdrawal(number)

    def set_challenger(self, number: int, reason: str) -> None:
        """Give a version the challenger alias. The version that loses the alias can no longer be approved."""
        model = self._model
        if (earlier := model.alias(CHALLENGER)) == number:
            return
        self._lock.renew()
        model.set_tag(CHOSEN_CHALLENGER, None)
        with self._recorder.recording(Move.now("made challenger", number, earlier, reason)):
            self._client.set_registered_model_alias(model.name, CHALLENGER, str(number))
        if earlier:  # the gate never compared the two, so promoting the earlier one would bypass the gate
            model.set_version_tag(earlier, APPROVABLE, "false")
        self.note_move(earlier, f"version {number} took its place as the challenger")

    def end_candidacy(self, number: int, withdrawal: str | None = None) -> None:
        """Make sure that a version neither waits for approval nor has the challenger alias.

        `withdrawal` is the reason for the record of the move. The champion gives the alias up without one.
        """
        model = self._model
        if model.version(number).approvable:
            model.set_version_tag(number, APPROVABLE, "false")
        if model.alias(CHALLENGER) != number:
            return
        self._lock.renew()
        if withdrawal is None:
            self._client.delete_registered_model_alias(model.name, CHALLENGER)
            with suppress(MlflowException):  # the next process that opens the model writes the tag
                self._recorder.remember_challenger(None)
        else:
            with self._recorder.recording(Move.now("withdrawn", number, None, withdrawal)):
                self._client.delete_registered_model_alias(model.name, CHALLENGER)

    def supersede_waiting(self, number: int) -> None:
        """End the wait for approval of the versions older than `number`, except for the challenger."""
        model = self._model
        for older in model.approvable():
            if older < number and older != model.alias(CHALLENGER):
                model.set_version_tag(older, APPROVABLE, "false")
                self.note_move(older, f"it waited for approval until version {number} took its place")

    def record_outside_move(self) -> None:
        """If an alias was moved without ctrflow, as in MLflow's UI, add that move to the history.

        A move of the champion to an older version is a person's rollback, so the version that lost the
        alias is withdrawn. Otherwise the next retrain would promote that version again.
        """
        model = self._model
        self._recorder.catch_up()
        last_seen, champion = model.last_seen_champion(), model.alias()
        if champion is None and LAST_CHAMPION not in model.read().tags:
            model.set_tag(LAST_CHAMPION, "0")  # so that a first champion from MLflow's UI is seen to be new
        if last_seen == champion or champion is None:
            return
        self._lock.renew()
        if last_seen:
            self._write_history(model.champions_before(champion))
            if champion < last_seen and last_seen in {version.version for version in model.versions()}:
                model.mark_withdrawn(last_seen)
                self.note_move(last_seen, f"replaced with version {champion} outside ctrflow")
        if last_seen or model.read().tags.get(LAST_CHAMPION) == "0":
            with suppress(MlflowException):  # only an account that manages the model may delete an alias
                self.end_candidacy(champion)
            model.lift_withdrawal(champion)
            self.note_move(champion, "made the champion outside ctrflow")
        model.set_tag(LAST_CHAMPION, str(champion))

    def delete_version(self, number: int) -> None:
        """Delete a version from the registry. Its run and the run's files stay."""
        self._lock.renew()
        self._client.delete_model_version(self._model.name, str(number))

    def note_move(self, number: int | None, reason: str) -> None:
        """Record the reason for a move that has been made, and ignore a failure to do so.

        An error would invite the user to try again, and a rollback would then go back twice.
        """
        if number:
            with suppress(MlflowException):
                self._model.note(number, reason)

    def _write_history(self, history: list[int]) -> None:
        self._model.set_tag(HISTORY, json.dumps(history[-HISTORY_LENGTH:]))
