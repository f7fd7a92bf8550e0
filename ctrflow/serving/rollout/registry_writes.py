"""What a server writes to the registry: that a challenger is in use, and that one is withdrawn.

Each write has a thread of its own, so one that fails or waits for a lock never holds up a poll. MLflow is
imported only when it is needed, since a server of a bundle folder runs without it.
"""

import logging
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from tenacity import RetryCallState, Retrying, wait_exponential

from ctrflow.serving.rollout.background import in_background
from ctrflow.serving.rollout.load_failures import FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 60


class ChallengerHeartbeat:
    """Tells the registry that the challenger of the model `name` is in use, so that the gate keeps it."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned = name, False
        self._version, self._written_at = "", 0.0  # of the last write
        self._writing: Future[None] | None = None

    def step(self, challenger: str | None) -> None:
        """Start a write if one is due for the version `challenger`. Only the first failure is logged."""
        if self._writing and not self._writing.done():
            return
        if self._writing and (error := self._writing.exception()) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: the registry did not record that version %s is in use: %s So that no newer version "
                "takes its place, run: ctrflow promote %s %s --challenger",
                *(self._version, error, self._name, self._version),
            )
        is_due = challenger != self._version or time.monotonic() > self._written_at + HEARTBEAT_SECONDS
        if challenger and is_due:
            self._version, self._written_at = challenger, time.monotonic()
            self._writing = in_background(partial(self._write, challenger))

    def _write(self, version: str) -> None:
        from ctrflow.registry.versions import open_model

        with open_model(self._name) as model:
            model.report_trial(int(version))


class _Withdrawal(NamedTuple):
    writing: Future[None]  # done once the registry has recorded the withdrawal
    is_cancelled: threading.Event


class Withdrawals:
    """The challengers of the model `name` that this server has withdrawn, until the registry records that.

    `version in withdrawals` says that the server must not load the version, although the alias names it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._pending: dict[str, _Withdrawal] = {}

    def __contains__(self, version: str | None) -> bool:
        return version in self._pending

    def add(self, version: str, reason: str) -> None:
        """Start to record the withdrawal, and keep trying until that succeeds or is cancelled."""
        if version in self._pending:
            return
        is_cancelled = threading.Event()
        retrying = Retrying(
            wait=wait_exponential(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS),
            before_sleep=partial(self._warn, version),
        )
        writing = in_background(partial(retrying, self._write, version, reason, is_cancelled))
        self._pending[version] = _Withdrawal(writing, is_cancelled)

    def forget_recorded(self) -> None:
        """Call this between two polls, or a poll from before the write could bring the challenger back."""
        self._pending = {version: kept for version, kept in self._pending.items() if not kept.writing.done()}

    def keep_only(self, challenger: str | None) -> None:
        """Cancel the withdrawals of versions that the alias has left. A person may then name one again."""
        for version in self._pending.keys() - {challenger}:
            self._pending.pop(version).is_cancelled.set()

    def _write(self, version: str, reason: str, is_cancelled: threading.Event) -> None:
        from ctrflow.registry.versions import open_model

        if not is_cancelled.is_set():
            with open_model(self._name) as model:
                model.withdraw_challenger(int(version), reason)

    def _warn(self, version: str, attempt: RetryCallState) -> None:
        assert attempt.outcome
        log.warning(
            "Warning: version %s stays withdrawn on this server only, since the registry did not "
            "record it: %s To withdraw it everywhere, run: ctrflow rollback %s --challenger",
            *(version, attempt.outcome.exception(), self._name),
        )
