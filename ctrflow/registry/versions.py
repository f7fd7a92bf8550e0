"""Moving a registered model's champion and challenger aliases among its versions."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ctrflow.bundle.format.manifest import verify
from ctrflow.config.schema import is_model_name
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, quote, suggest
from ctrflow.registry.address import local_database
from ctrflow.registry.client import MAX_TAG, MlflowException, connect, every, explaining_errors, is_missing
from ctrflow.registry.entries import (
    APPROVABLE,
    AWAITS_VERDICT,
    CHALLENGER,
    CHAMPION,
    CHOSEN_CHALLENGER,
    DECAY,
    HISTORY,
    LAST_CHAMPION,
    REASON,
    TRIAL,
    WEIGHTS,
    WITHDRAWN,
    Entries,
    Version,
)
from ctrflow.registry.lock import Lease, hold
from ctrflow.registry.reference import NotRegistered

__all__ = ["CHALLENGER", "CHAMPION", "NoSuchModel", "RegisteredModel", "Version", "open_model"]

HISTORY_LENGTH = 200  # so that it fits in a tag
VERDICT_SECONDS = 86_400  # after which a run that has not judged its version is taken to be dead
TRIAL_SECONDS = 900  # for which a server's report of its trial counts. It allows for clocks that differ


class NoSuchModel(NotRegistered):
    pass


class RegisteredModel(Entries):
    def needed(self) -> set[int]:
        """The versions that cleaning must keep.

        They have any alias, also one of the user's; or a rollback can reach them; or they wait for the
        gate's verdict or for approval.
        """
        aliases, oldest = self.read().aliases, time.time() - VERDICT_SECONDS
        waiting = (
            int(entry.version)
            for entry in self._search()
            if entry.tags.get(APPROVABLE) == "true" or int(entry.tags.get(AWAITS_VERDICT, 0)) > oldest
        )
        return {*map(int, aliases.values()), *self._history_until_now(), *waiting}

    def await_verdict(self, number: int) -> None:
        """Keep the version from being deleted until `settle` acts on it. Call this under the lock."""
        self._tag(number, AWAITS_VERDICT, str(int(time.time())))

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

        A challenger that is on trial keeps its alias. The version then waits for approval without one.

        False, with nothing changed, if the verdict is out of date: `rival` is no longer the champion, or
        the version was withdrawn meanwhile.
        """
        with self.lock() as lease:
            if self.alias() != rival or self.withdrawn_with_weights_of(number):
                return False
            is_place_taken = alias == CHALLENGER and self.on_trial() not in (None, number)
            if is_place_taken and (how := self.how_to_approve(number)) not in reason:
                reason = f"{reason}; {how}"
            self.note(number, reason)
            if alias:
                self._tag(number, DECAY, repr(decay))
            if alias == CHAMPION:
                self._move(lease, number, self._history_until_now())
            elif alias == CHALLENGER:
                self._tag(number, APPROVABLE, "true")
                if not is_place_taken:
                    self._seat_challenger(lease, number)
                self._supersede_waiting(number)
            elif self.version(number).approvable:  # an earlier verdict, which this one overrules
                self._unseat_challenger(lease, number)
            self._end_wait(number)
            return True

    def on_trial(self) -> int | None:
        """The challenger, if a person chose it or a server has lately tried it in a canary or a shadow."""
        tags, challenger = self.read().tags, self.alias(CHALLENGER)
        if challenger is None or challenger == self.alias():
            return None
        # The gate seats only approvable versions, so a person seated any other, as in MLflow's UI.
        is_chosen = tags.get(CHOSEN_CHALLENGER) == str(challenger) or not self.version(challenger).approvable
        return challenger if is_chosen or self._is_reported(challenger) else None

    def report_trial(self, number: int) -> None:
        """Record that a server is trying this version now. Servers repeat this every minute."""
        self._client.set_registered_model_tag(self.name, TRIAL, f"{number} {int(time.time())}")

    def how_to_approve(self, number: int) -> str:
        """The end of the reason of a version that passed the gate and needs approval."""
        command = f"ctrflow promote {self.name} {number}"
        if (tried := self.on_trial()) in (None, number):
            return f"it is the challenger until you approve it with `{command}`"
        return (
            f"version {tried} is on trial and stays the challenger, so approve version {number} with "
            f"`{command}`, or try it instead with `{command} --challenger`"
        )

    def replace_champion(self, champion: int, number: int, reason: str) -> bool:
        """With a version of the same scores. A rollback from it goes to the model before, not to its twin."""
        with self.lock() as lease:
            if self.alias() != champion or self.withdrawn_with_weights_of(number):
                return False
            self.note(number, reason)
            self._tag(number, DECAY, repr(self.version(champion).decay))
            self._move(lease, number, self._history(champion))
            self._end_wait(number)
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
            self._client.set_registered_model_tag(self.name, CHOSEN_CHALLENGER, str(number))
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

    @contextmanager
    def lock(self, wait: bool = True) -> Iterator[Lease]:
        """Exclude every process that uses this registry. Without `wait`, a held lock raises TimeoutError."""
        with hold(self._client, self.name, wait) as lease:
            self._record_outside_move(lease)
            yield lease

    def _record_outside_move(self, lease: Lease) -> None:
        """Add a move of the champion that ctrflow did not make, as in MLflow's UI, to the history.

        A move to an older version is a person's rollback, so it withdraws the version that it leaves. Or the
        next retrain would promote that version again.
        """
        last, champion = self._last_champion(), self.alias()
        if last == champion or champion is None:
            return
        lease.renew()
        if last:
            self._write_history(self._history(champion))
            if champion < last and last in {version.version for version in self.versions()}:
                self._withdraw(last)
                self._note_move(last, f"replaced with version {champion} outside ctrflow")
            with suppress(MlflowException):  # only an account that manages the model may delete an alias
                self._unseat_challenger(lease, champion)
            self._client.delete_registered_model_tag(self.name, f"{WITHDRAWN}{champion}")
            self._note_move(champion, "made the champion outside ctrflow")
        self._client.set_registered_model_tag(self.name, LAST_CHAMPION, str(champion))

    def _move(self, lease: Lease, number: int, history: list[int], withdrawn: int | None = None) -> None:
        """In this order, a crash at any point leaves the gate no freer than it was or should be."""
        lease.renew()
        # Without this tag, a move that crashes halfway is not taken for one that was made outside ctrflow.
        self._client.delete_registered_model_tag(self.name, LAST_CHAMPION)
        self._write_history(history)
        if withdrawn:
            self._withdraw(withdrawn)
        lease.renew()
        self._client.set_registered_model_alias(self.name, CHAMPION, str(number))
        with suppress(MlflowException):  # the next process that opens the model writes it
            self._client.set_registered_model_tag(self.name, LAST_CHAMPION, str(number))
        self._unseat_challenger(lease, number)
        self._supersede_waiting(number)
        if self.version(number).withdrawn:
            self._client.delete_registered_model_tag(self.name, f"{WITHDRAWN}{number}")

    def _seat_challenger(self, lease: Lease, number: int) -> None:
        if (earlier := self.alias(CHALLENGER)) == number:
            return
        lease.renew()
        self._client.delete_registered_model_tag(self.name, CHOSEN_CHALLENGER)
        self._client.set_registered_model_alias(self.name, CHALLENGER, str(number))
        if earlier:  # it never faced this one, so promoting it later bypasses the gate
            self._tag(earlier, APPROVABLE, "false")
        self._note_move(earlier, f"version {number} took its place as the challenger")

    def _supersede_waiting(self, number: int) -> None:
        """Older versions that wait for approval without the challenger's alias give way to this one."""
        for older in self.approvable():
            if older < number and older != self.alias(CHALLENGER):
                self._tag(older, APPROVABLE, "false")
                self._note_move(older, f"it waited for approval until version {number} took its place")

    def _end_wait(self, number: int) -> None:
        with suppress(MlflowException):  # the alias has moved by now, and the tag expires by itself
            self._tag(number, AWAITS_VERDICT, "0")

    def _is_reported(self, number: int) -> bool:
        version, _, when = self.read().tags.get(TRIAL, "").partition(" ")
        return bool(version == str(number) and abs(time.time() - int(when)) < TRIAL_SECONDS)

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

    def _last_champion(self) -> int | None:
        return int(self.read().tags.get(LAST_CHAMPION, 0)) or None

    def _write_history(self, history: list[int]) -> None:
        self._client.set_registered_model_tag(self.name, HISTORY, json.dumps(history[-HISTORY_LENGTH:]))

    def _history_until_now(self) -> list[int]:
        champion = self.alias()
        return [*self._history(champion), *filter(None, [champion])]

    def _history(self, champion: int | None, existing: set[int] | None = None) -> list[int]:
        """Earlier champions, oldest first. The current one is skipped if it is last, so the stored list is
        right both before and after the alias moves, and a crash between the two writes does no harm.
        """
        tags = self.read().tags
        stored, last = json.loads(tags.get(HISTORY, "[]")), int(tags.get(LAST_CHAMPION, 0))
        # This covers a move outside ctrflow that is not recorded yet. A version that was withdrawn since
        # it was last seen as the champion was moved by ctrflow, which wrote the history itself.
        if last and stored[-1:] != [last] and f"{WITHDRAWN}{last}" not in tags:
            stored.append(last)
        history = [number for number in stored if existing is None or number in existing]
        while history and history[-1] == champion:
            history.pop()
        return history


@contextmanager
def open_model(name: str) -> Iterator[RegisteredModel]:
    """Open a registered model. MLflow logs no moves of an alias, so this also records one that it finds."""
    if not is_model_name(name):
        raise InputError(f"{quote(name)} is not the name of a model.")
    if (database := local_database()) and not database.exists():
        raise NoSuchModel(
            f"There is no model {quote(name)}: {home()} has no registry. Run a pipeline, or set CTRFLOW_HOME."
        )
    with connect() as client:
        try:
            found = (model := RegisteredModel(client, name)).read()
        except MlflowException as error:
            if not is_missing(error):
                raise
            names = filter(is_model_name, (m.name for m in every(client.search_registered_models)))
            raise NoSuchModel(f"There is no model {quote(name)}. {suggest(name, names)}") from None
        if CHAMPION in found.aliases and str(found.aliases[CHAMPION]) != found.tags.get(LAST_CHAMPION):
            # Taking the lock records it. A reader neither waits for that, nor fails if it may not write.
            with suppress(CtrflowError, OSError), explaining_errors(), model.lock(wait=False):
                pass
        yield model
