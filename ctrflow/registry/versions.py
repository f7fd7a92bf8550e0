"""Moving a registered model's champion and challenger aliases among its versions."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from ctrflow.bundle.manifest import verify
from ctrflow.config.schema import is_model_name
from ctrflow.environment import home
from ctrflow.errors import InputError, quote, suggest
from ctrflow.registry.client import MAX_TAG, MlflowException, connect, every, is_missing, local_database
from ctrflow.registry.entries import (
    APPROVABLE,
    CHALLENGER,
    CHAMPION,
    DECAY,
    HISTORY,
    REASON,
    WEIGHTS,
    WITHDRAWN,
    Entries,
    Version,
)
from ctrflow.registry.lock import Lease, hold
from ctrflow.registry.reference import NotRegistered

__all__ = ["CHALLENGER", "CHAMPION", "NoSuchModel", "RegisteredModel", "Version", "open_model"]

HISTORY_LENGTH = 200  # so that it fits in a tag


class NoSuchModel(NotRegistered):
    pass


class RegisteredModel(Entries):
    def needed(self) -> set[int]:
        """The versions that have any alias, also one of the user's, and all that rollbacks can reach."""
        aliases = self.read().aliases
        return {*map(int, aliases.values()), *self._history_until_now()}

    def earlier_champions(self) -> list[int]:
        """The champions before the current one, oldest first, without those that were rolled back."""
        return self._history(self.alias())

    def read_note(self, key: str) -> str | None:
        """The text that `write_note` stored under `key`, or None."""
        note: str | None = self.read().tags.get(f"ctrflow.{key}")
        return note

    def write_note(self, key: str, value: str | None) -> None:
        """Store up to `MAX_TAG` characters as the model's tag `ctrflow.KEY`. None deletes the tag."""
        if value is None:
            self._client.delete_registered_model_tag(self.name, f"ctrflow.{key}")
        else:
            self._client.set_registered_model_tag(self.name, f"ctrflow.{key}", value[:MAX_TAG])

    def delete(self, number: int) -> bool:
        """Unless it is needed by now."""
        with self.lock() as lease:
            if number in self.needed():
                return False
            lease.renew()
            self._client.delete_model_version(self.name, str(number))
            return True

    def note(self, number: int, reason: str) -> None:
        reason = reason[:MAX_TAG]
        self._tag(number, REASON, reason)
        if run_id := self._entry(number).run_id:
            with suppress(MlflowException):  # its run may have been deleted
                self._client.set_tag(run_id, REASON, reason)

    def settle(
        self, number: int, rival: int | None, alias: str | None, reason: str, decay: float = 0
    ) -> bool:
        """Act on the gate's verdict: give the version `alias`, or none if it did not pass.

        False, with nothing changed, if the verdict is out of date: `rival` is no longer the champion, or
        the version was withdrawn meanwhile.
        """
        with self.lock() as lease:
            if self.alias() != rival or self.withdrawn_with_weights_of(number):
                return False
            self.note(number, reason)
            if alias:
                self._tag(number, DECAY, repr(decay))
            if alias == CHAMPION:
                self._move(lease, number, self._history_until_now())
            elif alias == CHALLENGER:
                self._tag(number, APPROVABLE, "true")
                self._seat_challenger(lease, number)
            elif self.version(number).approvable:  # an earlier verdict, which this one overrules
                self._unseat_challenger(lease, number)
            return True

    def replace_champion(self, champion: int, number: int, reason: str) -> bool:
        """With a version of the same scores. A rollback from it goes to the model before, not to its twin."""
        with self.lock() as lease:
            if self.alias() != champion or self.withdrawn_with_weights_of(number):
                return False
            self.note(number, reason)
            self._tag(number, DECAY, repr(self.version(champion).decay))
            self._move(lease, number, self._history(champion))
            return True

    def promote(self, number: int) -> None:
        """By a person's decision: to approve a version that passed the gate, or to bypass the gate."""
        verify(self.bundle(number))
        with self.lock() as lease:
            if (champion := self.alias()) == number:
                self._unseat_challenger(lease, number)
            elif self.version(number).approvable:
                self._move(lease, number, self._history_until_now())
                self._note_move(number, "passed the gate, and was approved by hand")
            else:
                self._move(lease, number, self._history_until_now(), withdrawn=champion)
                self._note_move(number, "promoted by hand")
                self._note_move(champion, f"replaced by hand with version {number}")

    def rollback(self) -> int:
        """Return to the previous champion. Each call goes one further back."""
        while True:
            existing = {version.version for version in self.versions()}
            if not (history := self._history(champion := self.alias(), existing)):
                raise InputError(f"{self.name} has no earlier champion to roll back to.")
            verify(self.bundle(history[-1]))  # it may be a long download, so not under the lock
            with self.lock() as lease:
                if (self.alias(), self._history(champion, existing)) != (champion, history):
                    continue
                self._move(lease, history[-1], history, withdrawn=champion)
                self._note_move(history[-1], "restored by a rollback")
                self._note_move(champion, f"rolled back to version {history[-1]}")
                return history[-1]

    def make_challenger(self, number: int) -> None:
        """By a person's decision, for a shadow or a canary."""
        verify(self.bundle(number))
        with self.lock() as lease:
            if self.alias() == number:
                raise InputError(
                    f"Version {number} is the champion of {self.name}, so it cannot be the challenger. "
                    f"Pick another from: ctrflow status {self.name}"
                )
            self._seat_challenger(lease, number)
            self._note_move(number, "made the challenger by hand")

    def withdraw_challenger(self, number: int, reason: str) -> None:
        """Take the alias from this version, if it still has it. The gate will not bring it back."""
        with self.lock() as lease:
            if self.alias(CHALLENGER) != number:
                return
            if self.alias() != number:  # a promotion that crashed can leave both aliases on it
                self._withdraw(number)
                self.note(number, reason)
            self._unseat_challenger(lease, number)

    def lock(self) -> AbstractContextManager[Lease]:
        """Excludes every process that uses this registry."""
        return hold(self._client, self.name)

    def _move(self, lease: Lease, number: int, history: list[int], withdrawn: int | None = None) -> None:
        """In this order, a crash at any point leaves the gate no freer than it was or should be."""
        lease.renew()
        self._client.set_registered_model_tag(self.name, HISTORY, json.dumps(history[-HISTORY_LENGTH:]))
        if withdrawn:
            self._withdraw(withdrawn)
        lease.renew()
        self._client.set_registered_model_alias(self.name, CHAMPION, str(number))
        self._unseat_challenger(lease, number)
        if self.version(number).withdrawn:
            self._client.delete_registered_model_tag(self.name, f"{WITHDRAWN}{number}")

    def _seat_challenger(self, lease: Lease, number: int) -> None:
        earlier = None if (seated := self.alias(CHALLENGER)) == number else seated
        if earlier:  # it never faced this one, so promoting it later bypasses the gate
            self._tag(earlier, APPROVABLE, "false")
        lease.renew()
        self._client.set_registered_model_alias(self.name, CHALLENGER, str(number))
        self._note_move(earlier, f"version {number} took its place as the challenger")

    def _unseat_challenger(self, lease: Lease, number: int) -> None:
        if self.version(number).approvable:
            self._tag(number, APPROVABLE, "false")
        if self.alias(CHALLENGER) == number:
            lease.renew()
            self._client.delete_registered_model_alias(self.name, CHALLENGER)

    def _note_move(self, number: int | None, reason: str) -> None:
        """The alias has moved by now. A failure would invite a retry, and a rollback would go back twice."""
        if number:
            with suppress(MlflowException):
                self.note(number, reason)

    def _withdraw(self, number: int) -> None:
        weights = self._entry(number).tags.get(WEIGHTS, "unknown")
        self._client.set_registered_model_tag(self.name, f"{WITHDRAWN}{number}", weights)

    def _tag(self, number: int, key: str, value: str) -> None:
        self._client.set_model_version_tag(self.name, str(number), key, value)

    def _history_until_now(self) -> list[int]:
        champion = self.alias()
        return [*self._history(champion), *filter(None, [champion])]

    def _history(self, champion: int | None, existing: set[int] | None = None) -> list[int]:
        """Earlier champions, oldest first. The current one is skipped if it is last, so the stored list is
        right both before and after the alias moves, and a crash between the two writes does no harm.
        """
        stored = json.loads(self.read().tags.get(HISTORY, "[]"))
        history = [number for number in stored if existing is None or number in existing]
        while history and history[-1] == champion:
            history.pop()
        return history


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
            (model := RegisteredModel(client, name)).read()
        except MlflowException as error:
            if not is_missing(error):
                raise
            names = filter(is_model_name, (m.name for m in every(client.search_registered_models)))
            raise NoSuchModel(f"There is no model {quote(name)}. {suggest(name, names)}") from None
        yield model
