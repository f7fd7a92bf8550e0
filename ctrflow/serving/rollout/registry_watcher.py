"""Keeping the workers in step with the registry. Whatever goes wrong, the last good model keeps serving."""

import logging
import os
import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, NamedTuple

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.errors import CtrflowError
from ctrflow.registry.reference import NotRegistered, Reference
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.rollout.background import in_background
from ctrflow.serving.rollout.bundle_copies import BundleCopies
from ctrflow.serving.rollout.load_failures import LoadFailures
from ctrflow.serving.rollout.registry_writes import ChallengerHeartbeat, Withdrawals
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion
from ctrflow.serving.runtime.worker_pool import WorkerPool

if TYPE_CHECKING:
    from ctrflow.registry.versions import RegisteredModel

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # from the end of one poll to the start of the next
SLOW_POLL_SECONDS = 20  # after this the registry counts as down, and the last good model starts without it


class _Poll(NamedTuple):
    """What one poll found: the version that each alias names, and a verified copy where one could be had."""

    champion: str
    challenger: str | None
    copies: dict[str, ModelVersion]  # by version


class RegistryWatcher:
    """Polls the aliases of a registered model, and swaps the workers' models when an alias moves.

    The supervisor calls `start` once, and then `step` in its loop. One poll runs at a time, in a background
    thread, so a registry that hangs holds nothing else up.
    """

    def __init__(
        self, reference: Reference, tries_challenger: bool, workers: WorkerPool, metrics: Metrics
    ) -> None:
        for name, value in (("MAX_RETRIES", "1"), ("TIMEOUT", "20")):  # or one poll could take minutes
            os.environ.setdefault(f"MLFLOW_HTTP_REQUEST_{name}", value)
        self._reference, self._tries_challenger = reference, tries_challenger
        self._workers, self._metrics = workers, metrics
        self._copies, self._failures = BundleCopies(reference), LoadFailures()
        self._withdrawals, self._heartbeat = Withdrawals(reference.name), ChallengerHeartbeat(reference.name)
        self._polling: Future[_Poll] | None = None
        self._next_poll, self._last_message = 0.0, ""
        # Whether the server outlasts a failed first poll. If not, the error is raised, and so is not logged.
        self._outlasts_failure = False

    def start(self, waits_for_champion: bool) -> None:
        """Return once the workers are serving the registry's champion, or else the last good version.

        With neither of those, wait for a champion if `waits_for_champion`, and otherwise raise the cause.
        """
        last_good = self._copies.last_good()
        self._outlasts_failure = waits_for_champion or last_good is not None
        self._polling = first = in_background(self._poll)
        wait([first], SLOW_POLL_SECONDS if last_good else None)
        self.step()
        if self._workers.model_set:
            return
        if last_good:
            self._start_with(last_good, first)
        elif waits_for_champion:
            self._workers.listen()
            log.info("Waiting for %s to have a %s.", self._reference.name, self._reference.alias)
            while not self._workers.model_set:
                time.sleep(POLL_SECONDS / 4)
                self.step()
        else:
            raise first.exception() or self._failures.error(first.result().champion)

    def step(self) -> None:
        """Start a poll if one is due, or act on one that has finished. This never waits for the registry."""
        serving = self._workers.model_set
        if self._polling is None:
            if time.monotonic() >= self._next_poll:
                self._withdrawals.forget_recorded()
                self._heartbeat.step(serving.challenger.version if serving and serving.challenger else None)
                self._polling = in_background(self._poll)
        elif self._polling.done():
            finished, self._polling, self._next_poll = self._polling, None, time.monotonic() + POLL_SECONDS
            self._finish_poll(finished)
        elif serving and time.monotonic() > self._next_poll + SLOW_POLL_SECONDS:
            self._metrics.set("registry_up", 0)

    def withdraw_challenger(self, reason: str) -> None:
        """Stop serving the challenger at once, and record that in the registry when the registry answers."""
        serving = self._workers.model_set
        assert serving and serving.challenger
        version = serving.challenger.version
        log.warning("Warning: the challenger, version %s, is withdrawn: %s", version, reason)
        self._metrics.add("challenger_withdrawals")
        self._swap(ModelSet(champion=serving.champion), serving.challenger)
        self._withdrawals.add(version, f"withdrawn by a server: {reason}")

    def _start_with(self, last_good: ModelVersion, first_poll: Future[_Poll]) -> None:
        if self._polling:
            cause = f"reading the registry takes over {SLOW_POLL_SECONDS} s"
        elif first_poll.exception():
            cause = "the registry cannot be read"
        else:
            cause = f"version {first_poll.result().champion} cannot be served"
        self._workers.swap(ModelSet(champion=last_good))
        log.warning(
            "Warning: starting with version %s, which served last, since %s. The server keeps trying.",
            last_good.version,
            cause,
        )

    def _poll(self) -> _Poll:
        """Read the aliases, and copy the bundles that they name. This runs in a background thread."""
        from ctrflow.registry.versions import CHALLENGER, open_model

        with open_model(self._reference.name) as model:
            champion = self._reference.resolve(model)
            challenger = model.alias(CHALLENGER) if self._tries_challenger else None
            poll = _Poll(str(champion), None if challenger in (None, champion) else str(challenger), {})
            for version in filter(None, (poll.champion, poll.challenger)):
                is_withdrawn = version == poll.challenger and version in self._withdrawals
                if is_withdrawn or self._failures.is_paused(version):
                    continue
                if copy := self._copy(model, version):
                    poll.copies[version] = copy
            return poll

    def _copy(self, model: "RegisteredModel", version: str) -> ModelVersion | None:
        """Return a verified copy of the version's bundle, or record the failure and return None."""
        serving = self._workers.model_set
        in_use = (serving.champion, serving.challenger) if serving else ()
        known = next((copy for copy in in_use if copy and copy.version == version), None)
        try:
            source = model.bundle(int(version))
            # If a new worker cannot load our copy, the copy may have been lost, so it is taken again.
            if known and not self._workers.cannot_restart and known.folder.name == bundle_digest(source):
                return known
            return ModelVersion(name=model.name, version=version, folder=self._copies.take(source))
        except Exception as error:
            if not known:  # a copy that is serving is whole, whatever has become of the registry's files
                self._record_failure(version, error)
            return known

    def _finish_poll(self, finished: Future[_Poll]) -> None:
        error = finished.exception()
        self._metrics.set("registry_up", error is None)
        if isinstance(error, NotRegistered) and not self._workers.model_set:
            self._log_once(logging.INFO, str(error))  # normal before a pipeline's first run, so no warning
        elif error:
            self._warn_once(f"the registry cannot be followed: {error}")
        else:
            self._last_message = ""
            self._apply(finished.result())

    def _apply(self, poll: _Poll) -> None:
        """Swap the champion first and alone, so that a challenger which cannot load does not keep it out."""
        before = self._workers.model_set
        self._withdrawals.keep_only(poll.challenger)
        challenger = None if poll.challenger in self._withdrawals else poll.copies.get(poll.challenger or "")
        if champion := poll.copies.get(poll.champion):
            kept = challenger if before and before.challenger == challenger else None
            self._swap(ModelSet(champion=champion, challenger=kept), champion)
        if not self._workers.model_set:
            return
        champion = self._workers.model_set.champion  # the old one, if the new one could not be loaded
        challenger = None if challenger == champion else challenger
        self._swap(ModelSet(champion=champion, challenger=challenger), challenger or champion)
        self._metrics.set("stale", champion.version != poll.champion)
        if (after := self._workers.model_set) != before:
            self._announce(before, after)
            try:
                self._copies.keep_only(after)
            except OSError as error:
                self._warn_once(f"the last good version could not be noted: {error}")

    def _swap(self, model_set: ModelSet, new: ModelVersion) -> None:
        """Have the workers serve `model_set`. A failure is counted against the version `new`."""
        if model_set != self._workers.model_set:
            try:
                self._workers.swap(model_set)
                self._failures.clear(new.version)
            except CtrflowError as error:
                self._record_failure(new.version, error)

    def _announce(self, before: ModelSet | None, after: ModelSet) -> None:
        if before and before.champion != after.champion:
            self._metrics.add("swaps")
            log.info("Now serving version %s.", after.champion.version)
        if before and after.challenger and after.challenger != before.challenger:
            log.info("Now trying version %s as the challenger.", after.challenger.version)

    def _record_failure(self, version: str, error: Exception) -> None:
        self._failures.add(version, error)
        self._metrics.add("load_failures")
        self._warn_once(f"version {version} cannot be served: {error}")

    def _warn_once(self, text: str) -> None:
        self._log_once(logging.WARNING, f"Warning: {text}")

    def _log_once(self, level: int, text: str) -> None:
        """Log `text` unless it repeats the last message, as it would at each poll while a fault lasts."""
        if text != self._last_message and (self._workers.model_set or self._outlasts_failure):
            log.log(level, "%s", text)
        self._last_message = text
