"""A lock that holds across machines which share only MLflow.

MLflow cannot compare and swap an alias, but a registered model's name is a primary key, so of all who
create one name exactly one succeeds. Such an empty model is a claim. The first claim has a fixed name.
To take over from a dead holder, one creates the claim that is named after that holder's token, which again
only one can. The last claim of this chain holds the lock, and releasing deletes the chain.
"""

import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

from filelock import FileLock

from ctrflow.environment import home
from ctrflow.errors import CtrflowError
from ctrflow.registry.client import MlflowClient, MlflowException, is_missing, unless_it_exists

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0  # of silence, by the waiter's own clock, so machines need not agree on the time
POLL_SECONDS = 0.1
TOKEN = "ctrflow.lock"


class _Claim(NamedTuple):
    name: str
    token: str
    note: str  # who holds it. Each renewal changes it.


class Lease:
    def __init__(self, client: MlflowClient, model: str) -> None:
        self._client, self._model = client, model
        self._first = self._name = f"{model} (ctrflow lock)"
        self._renewals, self.token = count(), uuid.uuid4().hex

    def acquire(self, dead: list[str]) -> None:
        """`dead` are tokens whose holders are known to be gone."""
        watched, since, has_told = None, time.monotonic(), False
        while True:
            last = next(reversed(self._chain()), None)
            if last != watched:
                watched, since = last, time.monotonic()
            silence = time.monotonic() - since
            if last is None or last.token in dead or silence > LEASE_SECONDS:
                if self._claim(last):
                    return
            elif silence > 2 and not has_told:
                text = "Waiting up to %.0f s for the lock on %s. %s"
                log.warning(text, LEASE_SECONDS, self._model, last.note)
                has_told = True
            time.sleep(POLL_SECONDS)

    def renew(self) -> None:
        """Call before a write that needs the lock. That write then has a whole lease to arrive in."""
        if not self._renewed_chain():
            raise CtrflowError(
                f"This process stalled for over {LEASE_SECONDS:.0f} s, and another took its lock on "
                f"{self._model}. See `ctrflow status {self._model}`, then run the command again."
            )

    def release(self) -> None:
        for claim in self._renewed_chain():  # the first one frees the lock
            self._client.delete_registered_model(claim.name)

    def _claim(self, after: _Claim | None) -> bool:
        self._name = f"{self._first} after {after.token}" if after else self._first
        unless_it_exists(
            lambda: self._client.create_registered_model(self._name, {TOKEN: self.token}, self._note())
        )
        chain = self._chain()
        # A holder writes its note and then looks for a successor; we did the reverse. So if it is alive
        # after all, at least one of us sees the other.
        if chain and chain[-1].token == self.token and (after is None or chain[-2:-1] == [after]):
            return True
        if after and (ours := self._read(self._name)) and ours.token == self.token:
            self._client.delete_registered_model(self._name)
        return False

    def _renewed_chain(self) -> list[_Claim]:
        """Empty if the lock is no longer ours."""
        if not (ours := self._read(self._name)) or ours.token != self.token:
            return []
        self._client.update_registered_model(self._name, self._note())
        chain = self._chain()
        return chain if chain and chain[-1].token == self.token else []

    def _chain(self) -> list[_Claim]:
        chain, name = [], self._first
        while claim := self._read(name):
            chain.append(claim)
            name = f"{self._first} after {claim.token}"
        return chain

    def _read(self, name: str) -> _Claim | None:
        try:
            entry = self._client.get_registered_model(name)
        except MlflowException as error:
            if not is_missing(error):
                raise
            return None
        # A read that meets the claim's deletion can find it without its tags.
        return _Claim(name, entry.tags[TOKEN], entry.description) if TOKEN in entry.tags else None

    def _note(self) -> str:
        return f"Held by process {os.getpid()} on {socket.gethostname()} (renewal {next(self._renewals)})."


@contextmanager
def hold(client: MlflowClient, model: str) -> Iterator[Lease]:
    """For a few calls to MLflow. Whatever takes longer belongs outside."""
    lease, tokens = Lease(client, model), home() / f".{model}.claims"
    # The system frees a file lock when its holder dies. So whoever has it knows that the claims which
    # this home made earlier are dead, and need not wait for their lease.
    with FileLock(home() / f".{model}.lock"):
        with tokens.open("a") as file:
            file.write(f"{lease.token}\n")
        try:
            lease.acquire(dead=tokens.read_text().split())
            tokens.write_text(f"{lease.token}\n")
            yield lease
        finally:
            with suppress(MlflowException):  # the work is done, and a claim that stays will expire
                lease.release()
