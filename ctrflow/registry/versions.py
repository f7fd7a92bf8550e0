"""The rules by which a model's champion and challenger change: verdicts, approvals, rollbacks and trials.

`open_model` is the way in.
`entries` and `stored_model` have the methods that read, and `writer` moves aliases.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ctrflow.bundle.format.manifest import verify
from ctrflow.config.schema import is_model_name
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, quote, suggest
from ctrflow.registry.address import local_database
from ctrflow.registry.client import MlflowException, all_pages, connect, explaining_errors, is_missing
from ctrflow.registry.entries import (
    APPROVABLE,
    AWAITS_VERDICT,
    CHALLENGER,
    CHAMPION,
    CHOSEN_CHALLENGER,
    DECAY,
    DESCRIBED,
    OTHER_DECAYS,
    REPLACES,
    TRIAL,
    Version,
    has_unrecorded_move,
)
from ctrflow.registry.lock import hold_lock
from ctrflow.registry.publishing import publish
from ctrflow.registry.recording import warning_on_failure
from ctrflow.registry.reference import NoSuchModel
from ctrflow.registry.stored_model import StoredModel
from ctrflow.registry.writer import LockedWriter

__all__ = ["CHALLENGER", "CHAMPION", "NoSuchModel", "RegisteredModel", "Version", "open_model"]

TRIAL_SECONDS = 900  # how long a server's report of a trial counts. It allows for clocks that differ


class RegisteredModel(StoredModel):
    """A model in the registry. Each method that moves an alias takes the model's lock itself."""

    @contextmanager
    def lock(self, wait: bool = True, describes_all: bool = True) -> Iterator[LockedWriter]:
        """Exclude every other process that uses this registry, for a few calls to MLflow.

        After the block, MLflow's tags and descriptions are brought up to date with what the block changed.
        Without `describes_all`, that leaves out the versions of an earlier release that have not moved.

        Raises:
            TimeoutError: Another process holds the lock, and `wait` is false.
        """
        with hold_lock(self._client, self.name, wait) as lock:
            writer = LockedWriter(self._client, self, lock)
            with suppress(MlflowException):  # so that the next process describes what a crash leaves
                self.set_tag(DESCRIBED, "not yet")
            writer.record_outside_move()
            yield writer
            with warning_on_failure("the descriptions of the model and its versions"):
                publish(self._client, self, lock, describes_all)

    def await_verdict(self, number: int) -> None:
        """Keep cleaning from deleting the version until `settle` acts on it. Call this under the lock."""
        self.set_version_tag(number, AWAITS_VERDICT, str(int(time.time())))

    def settle(
        self,
        number: int,
        champion: int | None,
        alias: str | None,
        reason: str,
        decay: float = 0,
        other_decays: Mapping[str, float] = {},
        is_inconclusive: bool = False,
    ) -> bool:
        """Act on the gate's verdict on a version.

        Args:
            number: The version that was judged.
            champion: The champion that the version was judged against, if there was one.
            alias: The alias that the version has earned, or None if it did not pass. A challenger that is on
                trial keeps its alias, and the version then waits for approval without one.
            reason: The verdict in words. `Version.reason` of a version that waits adds how to approve it.
            decay: The value for `Version.decay`.
            other_decays: The value for `Version.other_decays`.
            is_inconclusive: Whether a version that did not pass was inconclusive, and not rejected.

        Returns:
            False, with nothing changed, if the verdict is out of date: the champion has changed, or
            the version's weights were withdrawn meanwhile.
        """
        with self.lock() as writer:
            if self.alias() != champion or self.withdrawn_with_weights_of(number):
                return False
            is_alias_taken = alias == CHALLENGER and self.on_trial() not in (None, number)
            outcome = "passed" if alias else "inconclusive" if is_inconclusive else "rejected"
            self.record_verdict(number, outcome, reason)
            self.note(number, f"{reason}; {self.how_to_approve(number)}" if alias == CHALLENGER else reason)
            if alias:
                self._record_decays(number, decay, other_decays)
            if alias == CHAMPION:
                writer.set_champion(number, "promoted", reason, self.all_champions())
            elif alias == CHALLENGER:
                self.set_version_tag(number, APPROVABLE, "true")
                if not is_alias_taken:
                    writer.set_challenger(number, f"it passed the gate: {reason}")
                writer.supersede_waiting(number)
            elif self.version(number).approvable:  # this verdict overrules an earlier one
                writer.end_candidacy(number, f"it was judged again, and did not pass: {reason}")
            self._mark_judged(number)
            return True

    def reject_barred(self, number: int, reason: str) -> None:
        """Record that the gate rejects a version without judging it, because its weights were withdrawn."""
        with self.lock() as writer:
            self.record_verdict(number, "rejected", reason)
            self.note(number, reason)
            if self.version(number).approvable:
                writer.end_candidacy(number, reason)

    def replace_champion(self, champion: int, number: int, reason: str) -> str | None:
        """Put a version that gives the same scores in the champion's place, also in the history.

        A later rollback therefore goes to the model before both. The version's weights are the ones that are
        serving, so the withdrawal of another version that has them does not count.

        Returns:
            None if the alias has moved. Otherwise, why it has not, and what to do.
        """
        with self.lock() as writer:
            if refusal := self._why_not_replace(champion, number):
                if not self.version(number).reason:
                    self.note(number, refusal)
            else:
                self.note(number, reason)
                self.set_version_tag(number, REPLACES, str(champion))
                replaced = self.version(champion)
                self._record_decays(number, replaced.decay, replaced.other_decays)
                writer.set_champion(number, "refreshed", reason, self.champions_before(champion))
            self._mark_judged(number)
            return refusal

    def promote(self, number: int, if_waiting: bool = False) -> None:
        """Make a version the champion by a person's decision.

        If the version passed the gate, this approves it. Otherwise this bypasses the gate, and withdraws the
        current champion. Going back to a version that a refresh replaced takes the refreshed version out of
        the history, so that a rollback goes to the model before both.

        With `if_waiting`, a version that does not wait for approval raises `InputError` instead.
        """
        verify(self.bundle(number))
        with self.lock() as writer:
            if (champion := self.alias()) == number:
                writer.end_candidacy(number)
                self.lift_withdrawal(number)
            elif self.version(number).approvable:
                self._approve(writer, number, "approved by hand", "passed the gate, and was approved by hand")
            elif if_waiting:
                raise InputError(
                    f"Version {number} of {self.name} no longer waits for approval, so nothing was changed. "
                    "To promote it all the same, bypassing the gate, switch if_waiting off."
                )
            else:
                undoes_refresh = champion and self._is_refresh_of(champion, number)
                history = self.earlier_champions() if undoes_refresh else self.all_champions()
                writer.set_champion(
                    number, "forced", "promoted by hand, bypassing the gate", history, withdraw=champion
                )
                writer.note_move(number, "promoted by hand")
                writer.note_move(champion, f"replaced by hand with version {number}")

    def approve_winner(self, number: int, champion: int, reason: str) -> bool:
        """Approve the challenger `number`, which has won an A/B test against `champion`.

        Returns:
            False, with nothing changed, if either version has lost its alias, or if the challenger does not
            wait for approval or has withdrawn weights.
        """

        def may_approve() -> bool:
            has_aliases = (self.alias(CHALLENGER), self.alias()) == (number, champion) and number != champion
            return has_aliases and self.version(number).approvable and not self.why_barred(number)

        if not may_approve():
            return False
        verify(self.bundle(number))  # the download may be long, so the lock is not held yet
        with self.lock() as writer:
            if is_approved := may_approve():
                self._approve(writer, number, reason, f"passed the gate, and was approved: {reason}")
            return is_approved

    def rollback(self) -> int:
        """Withdraw the champion, restore the one before, and return its number. Each call goes one back."""
        while True:
            existing = {version.version for version in self.versions()}
            if not (history := self.champions_before(champion := self.alias(), existing)):
                raise InputError(f"{self.name} has no earlier champion to roll back to.")
            verify(self.bundle(history[-1]))  # the download may be long, so the lock is not held yet
            with self.lock() as writer:
                if (self.alias(), self.champions_before(champion, existing)) != (champion, history):
                    continue
                writer.set_champion(
                    history[-1], "rolled back", "restored by a rollback", history, withdraw=champion
                )
                writer.note_move(history[-1], "restored by a rollback")
                writer.note_move(champion, f"rolled back to version {history[-1]}")
                return history[-1]

    def make_challenger(self, number: int) -> None:
        """Make a version the challenger by a person's decision, for a shadow or a canary."""
        verify(self.bundle(number))
        with self.lock() as writer:
            if self.alias() == number:
                raise InputError(
                    f"Version {number} is the champion of {self.name}, so it cannot be the challenger. "
                    f"Pick another from: ctrflow status {self.name}"
                )
            writer.set_challenger(number, "made the challenger by hand")
            self.set_tag(CHOSEN_CHALLENGER, str(number))
            writer.note_move(number, "made the challenger by hand")

    def withdraw_challenger(self, number: int, reason: str) -> None:
        """Withdraw this version if it is still the challenger. The gate will not bring the version back."""
        with self.lock() as writer:
            if self.alias(CHALLENGER) != number:
                return
            if self.alias() != number:  # a promotion that crashed can leave both aliases on one version
                self.mark_withdrawn(number)
                self.note(number, reason)
                writer.end_candidacy(number, reason)
            else:
                writer.end_candidacy(number)

    def on_trial(self) -> int | None:
        """The challenger, if a person chose it or a server has lately tried it in a canary or a shadow."""
        tags, challenger = self.read().tags, self.alias(CHALLENGER)
        if challenger is None or challenger == self.alias():
            return None
        # The gate gives the alias only to approvable versions, so a person gave it to any other.
        is_chosen = tags.get(CHOSEN_CHALLENGER) == str(challenger) or not self.version(challenger).approvable
        tried, _, when = tags.get(TRIAL, "").partition(" ")
        is_tried = tried == str(challenger) and abs(time.time() - int(when)) < TRIAL_SECONDS
        return challenger if is_chosen or is_tried else None

    def report_trial(self, number: int) -> None:
        """Record that a server is trying this version now. Servers repeat this every minute."""
        self.set_tag(TRIAL, f"{number} {int(time.time())}")

    def how_to_approve(self, number: int) -> str:
        """Say which command approves a version that passed the gate. The text ends the version's reason."""
        command = f"ctrflow promote {self.name} {number}"
        if (tried := self.on_trial()) in (None, number):
            return f"it is the challenger until you approve it with `{command}`"
        return (
            f"version {tried} is on trial and stays the challenger, so approve version {number} with "
            f"`{command}`, or try it instead with `{command} --challenger`"
        )

    def _approve(self, writer: LockedWriter, number: int, cause: str, versions_reason: str) -> None:
        gate_reason = self.version(number).gate_reason
        reason = f"{cause}; it passed the gate: {gate_reason}" if gate_reason else cause
        writer.set_champion(number, "approved", reason, self.all_champions())
        writer.note_move(number, versions_reason)

    def _is_refresh_of(self, refreshed: int, number: int) -> bool:
        return REPLACES in self._entry(refreshed).tags and refreshed in self.twins(number)

    def _why_not_replace(self, champion: int, number: int) -> str | None:
        if self.alias() != champion:
            return f"version {champion} stopped being the champion during the refresh, so refresh again"
        if self.version(champion).withdrawn:
            return (
                "an interrupted promotion or rollback left the champion withdrawn; to keep it, run "
                f"`ctrflow promote {self.name} {champion}`, and otherwise `ctrflow rollback {self.name}`"
            )
        if self.version(number).withdrawn:
            return (
                f"the result is version {number}, which was withdrawn; to promote it all the same, run "
                f"`ctrflow promote {self.name} {number}`"
            )
        return None

    def _record_decays(self, number: int, decay: float, other_decays: Mapping[str, float]) -> None:
        self.set_version_tag(number, DECAY, repr(decay))
        if other_decays:
            self.set_version_tag(number, OTHER_DECAYS, json.dumps(dict(other_decays)))

    def _mark_judged(self, number: int) -> None:
        with suppress(MlflowException):  # the alias has moved by now, and the tag expires by itself
            self.set_version_tag(number, AWAITS_VERDICT, "0")


@contextmanager
def open_model(name: str) -> Iterator[RegisteredModel]:
    """Open a model in the registry that the environment names, or raise `NoSuchModel`.

    MLflow does not log the moves of an alias, so opening also records a move that was made without ctrflow.
    """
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
            names = [m.name for m in all_pages(client.search_registered_models) if is_model_name(m.name)]
            hint = suggest(name, names) if names else "No run has registered any model yet."
            raise NoSuchModel(f"There is no model {quote(name)}. {hint}") from None
        if has_unrecorded_move(found):
            # Taking the lock records the move. A reader neither waits for it, nor fails if it may not write.
            with (
                suppress(CtrflowError, OSError),
                explaining_errors(),
                model.lock(wait=False, describes_all=False),
            ):
                pass
        yield model
