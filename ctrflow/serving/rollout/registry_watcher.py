"""Keeping the workers in step with the registry. Whatever goes wrong, the last good model keeps serving."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.errors import CtrflowError
from ctrflow.registry.reference import NotRegistered, Reference
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.rollout.bundle_copies import BundleCopies
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion
from ctrflow.serving.runtime.worker_pool import WorkerPool

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
START_SECONDS = 20  # for the registry to answer, before the last good model starts without it
RETRY_SECONDS, MAX_RETRY_SECONDS = 4, 300  # for a version that failed; the pause doubles
REPORT_SECONDS = 60  # between two reports of a trial to the registry

T = TypeVar("T")


class _Wanted(NamedTuple):
    """Each role's version, and the verified copies of those that could be had."""

    champion: str
    challenger: str | None
    releases: dict[str, ModelVersion]


@dataclass
class _Withdrawal:
    """One that the registry has not recorded yet."""

    reason: str
    writing: Future[None] | None = None
    retry_at: float = 0
    pause: float = RETRY_SECONDS


class RegistryWatcher:
    """The registry is read in a thread, one look at a time, so one that hangs holds nothing else up.

    Writes have threads of their own, so one that fails or waits for a lock never holds up a read.
    """

    def __init__(
        self, reference: Reference, tries_challenger: bool, workers: WorkerPool, metrics: Metrics
    ) -> None:
        for name, value in (("MAX_RETRIES", "1"), ("TIMEOUT", "20")):  # or one look would take minutes
            os.environ.setdefault(f"MLFLOW_HTTP_REQUEST_{name}", value)
        self._reference, self._tries_challenger = reference, tries_challenger
        self._workers, self._metrics, self._copies = workers, metrics, BundleCopies(reference)
        self._failures: dict[str, tuple[float, float, Exception]] = {}  # when to retry, the pause, the cause
        self._withdrawals: dict[str, _Withdrawal] = {}
        self._last_warning, self._next_look, self._goes_on = "", 0.0, False
        self._looking: Future[_Wanted] | None = None
        self._reporting: Future[None] | None = None
        self._reported: tuple[str, float] = ("", 0.0)  # the challenger, and when
        self._has_told_of_reports = False

    def start(self, is_patient: bool) -> None:
        last_good = self._copies.last_good()
        self._goes_on = is_patient or last_good is not None  # or a failure ends the server, as its message
        self._looking = looking = _in_thread(self._look)
        wait([looking], START_SECONDS if last_good else None)
        self.step()
        if self._workers.model_set:
            return
        if is_patient and not last_good:
            log.info("Waiting for %s to have a %s.", self._reference.name, self._reference.alias)
            while not self._workers.model_set:
                time.sleep(POLL_SECONDS / 4)
                self.step()
            return
        if not last_good:
            raise looking.exception() or self._failures[looking.result().champion][2]
        if self._looking:
            cause = f"reading the registry takes over {START_SECONDS} s"
        elif looking.exception():
            cause = "the registry cannot be read"
        else:
            cause = f"version {looking.result().champion} cannot be served"
        self._workers.swap(ModelSet(champion=last_good))
        log.warning(
            "Warning: starting with version %s, which served last, since %s. The server keeps trying.",
            last_good.version,
            cause,
        )

    def step(self) -> None:
        if self._looking is None:
            if time.monotonic() >= self._next_look:
                self._record_withdrawals()
                self._report_trial()
                self._looking = _in_thread(self._look)
            return
        is_late = time.monotonic() > self._next_look + START_SECONDS and self._workers.model_set
        if not self._looking.done():
            return self._metrics.set("registry_up", 0) if is_late else None
        looked, self._looking, self._next_look = self._looking, None, time.monotonic() + POLL_SECONDS
        self._metrics.set("registry_up", looked.exception() is None)
        if isinstance(error := looked.exception(), NotRegistered) and not self._workers.model_set:
            return self._tell(logging.INFO, str(error))  # as before any first run, so no cause for alarm
        if error:
            return self._warn(f"the registry cannot be followed: {error}")
        self._last_warning = ""
        self._serve(looked.result())

    def withdraw(self, reason: str) -> None:
        """At once here, and in the registry when that answers."""
        model_set = self._workers.model_set
        assert model_set and model_set.challenger
        log.warning(
            "Warning: the challenger, version %s, is withdrawn: %s", model_set.challenger.version, reason
        )
        self._withdrawals[model_set.challenger.version] = _Withdrawal(f"withdrawn by a server: {reason}")
        self._metrics.add("challenger_withdrawals")
        self._swap(ModelSet(champion=model_set.champion), model_set.challenger)

    def _record_withdrawals(self) -> None:
        """Between two looks, so that no look from before a write can bring its challenger back."""
        for version, withdrawal in list(self._withdrawals.items()):
            if not withdrawal.writing:
                if time.monotonic() >= withdrawal.retry_at:
                    withdrawal.writing = _in_thread(partial(self._write, version, withdrawal.reason))
            elif withdrawal.writing.done():
                if not (error := withdrawal.writing.exception()):
                    del self._withdrawals[version]
                    continue
                log.warning(
                    "Warning: version %s stays withdrawn on this server only, since the registry did not "
                    "record it: %s To withdraw it everywhere, run: ctrflow rollback %s --challenger",
                    *(version, error, self._reference.name),
                )
                withdrawal.writing, withdrawal.retry_at = None, time.monotonic() + withdrawal.pause
                withdrawal.pause = min(2 * withdrawal.pause, MAX_RETRY_SECONDS)

    def _write(self, version: str, reason: str) -> None:
        from ctrflow.registry.versions import open_model

        with open_model(self._reference.name) as model:
            model.withdraw_challenger(int(version), reason)

    def _report_trial(self) -> None:
        """Tell the registry that the challenger is in use, so that the gate does not replace it."""
        from ctrflow.registry.versions import open_model

        def report(version: str) -> None:
            with open_model(self._reference.name) as model:
                model.report_trial(int(version))

        if self._reporting and not self._reporting.done():
            return
        if self._reporting and (error := self._reporting.exception()) and not self._has_told_of_reports:
            self._has_told_of_reports = True
            log.warning(
                "Warning: the registry did not record the trial of version %s: %s So that no newer version "
                "takes its place, run: ctrflow promote %s %s --challenger",
                *(self._reported[0], error, self._reference.name, self._reported[0]),
            )
        model_set, (version, when) = self._workers.model_set, self._reported
        if not (model_set and model_set.challenger):
            return
        if model_set.challenger.version != version or time.monotonic() > when + REPORT_SECONDS:
            self._reported = model_set.challenger.version, time.monotonic()
            self._reporting = _in_thread(partial(report, model_set.challenger.version))

    def _look(self) -> _Wanted:
        from ctrflow.registry.versions import CHALLENGER, open_model

        with open_model(self._reference.name) as model:
            champion = self._reference.resolve(model)
            challenger = model.alias(CHALLENGER) if self._tries_challenger else None
            wanted = _Wanted(
                str(champion), str(challenger) if challenger not in (None, champion) else None, {}
            )
            model_set = self._workers.model_set
            serving = (
                {r.version: r for r in (model_set.champion, model_set.challenger) if r} if model_set else {}
            )
            for version in filter(None, wanted[:2]):
                if version in self._failures and time.monotonic() < self._failures[version][0]:
                    continue
                if version == wanted.challenger and version in self._withdrawals:
                    continue
                try:
                    known, source = serving.get(version), model.bundle(int(version))
                    is_trusted = not self._workers.cannot_restart  # our copy may have been lost
                    is_known = known and is_trusted and known.folder.name == bundle_digest(source)
                    folder = known.folder if known and is_known else self._copies.take(source)
                    wanted.releases[version] = ModelVersion(name=model.name, version=version, folder=folder)
                except Exception as error:
                    if known:  # our copy is whole, whatever has become of the registry's
                        wanted.releases[version] = known
                    else:
                        self._fail(version, error)
            return wanted

    def _serve(self, wanted: _Wanted) -> None:
        """The champion first and alone, so that a challenger which cannot load does not keep it out."""
        before = self._workers.model_set
        # Once the alias has left a version, there is nothing to record, and a person may seat it again.
        self._withdrawals = {v: kept for v, kept in self._withdrawals.items() if v == wanted.challenger}
        challenger = (
            None if wanted.challenger in self._withdrawals else wanted.releases.get(wanted.challenger or "")
        )
        if champion := wanted.releases.get(wanted.champion):
            kept = challenger if before and before.challenger == challenger else None
            self._swap(ModelSet(champion=champion, challenger=kept), champion)
        if not (model_set := self._workers.model_set):
            return
        challenger = None if challenger == model_set.champion else challenger
        self._swap(
            ModelSet(champion=model_set.champion, challenger=challenger), challenger or model_set.champion
        )
        self._metrics.set("stale", model_set.champion.version != wanted.champion)
        if (model_set := self._workers.model_set) and model_set != before:
            self._announce(before, model_set)
            try:
                self._copies.keep_only(model_set)
            except OSError as error:
                self._warn(f"the last good version could not be noted: {error}")

    def _swap(self, model_set: ModelSet, new: ModelVersion) -> None:
        if model_set != self._workers.model_set:
            try:
                self._workers.swap(model_set)
                self._failures.pop(new.version, None)
            except CtrflowError as error:
                self._fail(new.version, error)

    def _announce(self, before: ModelSet | None, model_set: ModelSet) -> None:
        if before and before.champion != model_set.champion:
            self._metrics.add("swaps")
            log.info("Now serving version %s.", model_set.champion.version)
        if before and model_set.challenger and model_set.challenger != before.challenger:
            log.info("Now trying version %s as the challenger.", model_set.challenger.version)

    def _fail(self, version: str, error: Exception) -> None:
        pause = (
            min(2 * self._failures[version][1], MAX_RETRY_SECONDS)
            if version in self._failures
            else RETRY_SECONDS
        )
        self._failures[version] = time.monotonic() + pause, pause, error
        self._metrics.add("load_failures")
        self._warn(f"version {version} cannot be served: {error}")

    def _warn(self, text: str) -> None:
        self._tell(logging.WARNING, f"Warning: {text}")

    def _tell(self, level: int, text: str) -> None:
        if text != self._last_warning and (self._workers.model_set or self._goes_on):
            log.log(level, "%s", text)
        self._last_warning = text


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Not an executor's thread, which would keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
