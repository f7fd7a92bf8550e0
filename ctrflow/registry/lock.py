"""A lock on a registered model that holds across machines which share only MLflow.

MLflow cannot compare and swap anything. So a process writes a claim, which is a tag of the model with a name
of its own, and then reads all claims. It holds the lock if it sees only its own. Of two processes that claim
at once, at least one sees the other, and steps back.

Claims are tags because MLflow's permissions then let every account that may change the model remove the claim
of a dead holder.

No library's lock fits. A file lock needs a shared disk, and workers have a home each, so filelock only covers
the processes of one home. Prefect's concurrency limits need its server, but a rollback must work while that
is down, and model servers do not import Prefect. A database lock needs a connection to the database, which
the clients of an MLflow server do not have.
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

# A claim that is not renewed for this long is dead. The waiter times that, so clocks need not agree.
LEASE_SECONDS = 30.0
POLL_SECONDS = 0.1
CLAIM = "ctrflow.lock."  # followed by the holder's token, a dot and the number of renewals


class ModelLock:
    """A lock on one model, used once from `acquire` to `release`. `token` names this holder's claims."""

    def __init__(self, client: MlflowClient, model: str) -> None:
        self._client, self._model = client, model
        self._renewals, self.token = 0, uuid.uuid4().hex

    def acquire(self, wait: bool = True) -> None:
        """Take the lock. Without `wait`, raise `TimeoutError` if another process has claimed it."""
        first_seen, has_warned = dict[str, float](), False
        while (claims := self._claims()) or not self._claim():
            if not wait:
                raise TimeoutError(f"Another process holds the lock on {self._model}.")
            for key, holder in claims.items():
                silence = time.monotonic() - first_seen.setdefault(key, time.monotonic())
                if silence > LEASE_SECONDS:
                    self._delete(key)
                elif silence > 2 and not has_warned:
                    text = "Waiting up to %.0f s for the lock on %s. %s"
                    log.warning(text, LEASE_SECONDS, self._model, holder)
                    has_warned = True
            time.sleep(POLL_SECONDS * 2 * _jitter.random())  # so that two who stepped back do not meet again

    def renew(self) -> None:
        """Extend the lock by `LEASE_SECONDS`, or raise if it was lost. Call this before each guarded write.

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
        """Write a claim, and take it back unless it turns out to be the only one."""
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
def hold_lock(client: MlflowClient, model: str, wait: bool = True) -> Iterator[ModelLock]:
    """Hold a model's lock for a few calls to MLflow. Work that takes longer belongs outside the block."""
    lock, last_token = ModelLock(client, model), home() / f".model-{digest(model)[:16]}.token"
    # The system frees a file lock when its holder dies. So the process that has the file lock knows that the
    # claims which this home made earlier are dead, and need not wait for them to expire.
    with FileLock(last_token.with_suffix(".lock"), timeout=-1 if wait else 0):
        if last_token.exists():
            lock.release(last_token.read_text())
        last_token.write_text(lock.token)
        try:
            lock.acquire(wait)
            yield lock
        finally:
            with suppress(MlflowException):  # the work is done, and a claim that stays will expire
                lock.release()
                last_token.unlink()
