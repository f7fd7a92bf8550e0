"""A lock on a registered model that holds across machines which share only MLflow.

MLflow cannot compare and swap anything. So a process writes a claim, which is a tag of the model with a name
of its own, and then reads all claims. It holds the lock if it sees only its own. Of two processes that claim
at once, at least one sees the other, and steps back.

Claims are tags because MLflow's permissions then let every account that may change the model remove the claim
of a dead holder.
"""

import logging
import os
import random
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock

from ctrflow.environment import home
from ctrflow.errors import CtrflowError
from ctrflow.registry.client import MlflowClient, MlflowException
from ctrflow.stages import digest

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0  # of silence, by the waiter's own clock, so machines need not agree on the time
POLL_SECONDS = 0.1
CLAIM = "ctrflow.lock."  # followed by the holder's token, a dot and the number of renewals


class Lease:
    """One attempt to hold the lock, from `acquire` to `release`."""

    def __init__(self, client: MlflowClient, model: str) -> None:
        self._client, self._model = client, model
        self._renewals, self.token = 0, uuid.uuid4().hex

    def acquire(self, wait: bool = True) -> None:
        """Take the lock. Without `wait`, raise `TimeoutError` if another process has claimed it."""
        first_seen, has_told = dict[str, float](), False
        while (claims := self._claims()) or not self._claim():
            if not wait:
                raise TimeoutError(f"Another process holds the lock on {self._model}.")
            for key, holder in claims.items():
                silence = time.monotonic() - first_seen.setdefault(key, time.monotonic())
                if silence > LEASE_SECONDS:
                    self._delete(key)
                elif silence > 2 and not has_told:
                    text = "Waiting up to %.0f s for the lock on %s. %s"
                    log.warning(text, LEASE_SECONDS, self._model, holder)
                    has_told = True
            time.sleep(POLL_SECONDS * 2 * _jitter.random())  # so that two who stepped back do not meet again

    def renew(self) -> None:
        """Call before a write that needs the lock. That write then has a whole lease to arrive in.

        The new claim is written before the old one is looked for. So a waiter that deletes the old claim
        either does so in time for us to notice, or sees the new one.
        """
        old = self._key
        self._renewals += 1
        self._write()
        if old not in self._claims():
            raise CtrflowError(
                f"This process stalled for over {LEASE_SECONDS:.0f} s, and another took its lock on "
                f"{self._model}. See `ctrflow status {self._model}`, then run the command again."
            )
        self._delete(old)

    def release(self, token: str | None = None) -> None:
        """Delete our claims, or those of the dead process that had `token`."""
        for key in self._claims():
            if key.startswith(f"{CLAIM}{token or self.token}."):
                self._delete(key)

    @property
    def _key(self) -> str:
        return f"{CLAIM}{self.token}.{self._renewals}"

    def _claim(self) -> bool:
        self._renewals += 1  # a waiter that saw our last attempt must not count its silence against this one
        self._write()
        if list(self._claims()) == [self._key]:
            return True
        self._delete(self._key)
        return False

    def _claims(self) -> dict[str, str]:
        tags = self._client.get_registered_model(self._model).tags
        return {key: holder for key, holder in tags.items() if key.startswith(CLAIM)}

    def _write(self) -> None:
        holder = f"Held by process {os.getpid()} on {socket.gethostname()}."
        self._client.set_registered_model_tag(self._model, self._key, holder)

    def _delete(self, key: str) -> None:
        self._client.delete_registered_model_tag(self._model, key)


_jitter = random.SystemRandom()  # the global generator is the user's, and may have one seed in all processes


@contextmanager
def hold(client: MlflowClient, model: str, wait: bool = True) -> Iterator[Lease]:
    """Hold the lock for a few calls to MLflow. Whatever takes longer belongs outside."""
    lease, last_token = Lease(client, model), home() / f".model-{digest(model)[:16]}.token"
    # The system frees a file lock when its holder dies. So whoever has it knows that the claims which
    # this home made earlier are dead, and need not wait for their lease.
    with FileLock(last_token.with_suffix(".lock"), timeout=-1 if wait else 0):
        if last_token.exists():
            lease.release(last_token.read_text())
        last_token.write_text(lease.token)
        try:
            lease.acquire(wait)
            yield lease
        finally:
            with suppress(MlflowException):  # the work is done, and a claim that stays will expire
                lease.release()
                last_token.unlink()
