"""The supervisor's hold on its worker processes: swapping their models, and replacing those that die."""

import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from ctrflow.errors import CtrflowError, InputError
from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.runtime.commands import DRAIN_SECONDS, Command, ModelSet, Reply, WorkerConfig

log = logging.getLogger(__name__)

LOAD_SECONDS, CHECK_SECONDS = 900, 30  # a worker that is silent for longer has hung
RETRY_SECONDS = 5  # after a replacement that failed to start


class _Process:
    def __init__(self, start: WorkerConfig) -> None:
        self.slot, (self._channel, theirs) = start.slot, socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ctrflow.serving.runtime.worker", str(theirs.fileno())],
                env={
                    "OPENBLAS_NUM_THREADS": "1",
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), start.listener],
                process_group=0,  # Ctrl-C reaches the supervisor alone, which then has them drain
            )
        self._replies = self._channel.makefile("rb")
        self.tell(start)

    def tell(self, message: WorkerConfig | Command) -> None:
        try:
            self._channel.sendall(message.model_dump_json().encode() + b"\n")
        except OSError:
            self.process.kill()

    def hear(self, seconds: float) -> Reply | None:
        """None if it has died or hung. It is dead afterwards."""
        self._channel.settimeout(seconds)
        try:
            if line := self._replies.readline():
                return Reply.model_validate_json(line)
        except OSError:
            self.process.kill()
        self.let_go()  # one that was sent SIGTERM is draining
        return None

    def let_go(self) -> None:
        self._replies.close()
        self._channel.close()

    @property
    def is_gone(self) -> bool:
        return self._replies.closed

    def wait(self, deadline: float) -> int:
        try:
            return self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()


class WorkerPool:
    def __init__(self, starts: Sequence[WorkerConfig], metrics: Metrics) -> None:
        self._starts, self._metrics, self._retry_at = starts, metrics, 0.0
        self._processes = [_Process(start) for start in starts]
        self.model_set: ModelSet | None = None
        self.cannot_restart = False  # the last replacement failed to load the lineup
        self._fair_connections = 0

    def swap(self, model_set: ModelSet) -> None:
        """All load it before any serves it. If one cannot, this raises, and all keep what they had."""
        if self.model_set is None:
            self._processes = [self._replace(p) if p.is_gone else p for p in self._processes]
        self._load([process for process in self._processes if not process.is_gone], model_set)
        self.model_set = model_set

    def check(self) -> str | None:
        """Replaces the dead. Returns why the challenger must go, if a worker says so."""
        order = Command(kind="check", fair_connections=self._fair_connections)
        replies = list(
            filter(None, _ask([p for p in self._processes if not p.is_gone], order, CHECK_SECONDS))
        )
        self._fair_connections = math.ceil(sum(reply.connections for reply in replies) / max(len(replies), 1))
        gone = [process for process in self._processes if process.is_gone]
        self._metrics.set("workers", len(self._processes) - len(gone))
        if gone and self.model_set and time.monotonic() >= self._retry_at:
            self._metrics.add("worker_restarts", len(gone))
            new = [self._replace(process) for process in gone]
            self._processes = [*(process for process in self._processes if process not in gone), *new]
            try:
                self._load(new, self.model_set)
                self.cannot_restart = False
            except CtrflowError as error:
                log.warning("Warning: a new worker could not start: %s", error)
                self.cannot_restart, self._retry_at = True, time.monotonic() + RETRY_SECONDS
                for process in new:
                    process.let_go()
        return next((reply.withdrawal for reply in replies if reply.withdrawal), None)

    def stop(self) -> None:
        """They finish the requests that they hold. An interrupt meanwhile kills them."""
        deadline = time.monotonic() + DRAIN_SECONDS + 10
        try:
            for process in self._processes:
                process.let_go()
            for process in self._processes:
                process.wait(deadline if self.model_set else 0)
        finally:
            for process in self._processes:
                process.process.kill()

    def _replace(self, old: _Process) -> _Process:
        status = old.wait(time.monotonic() + DRAIN_SECONDS + 10)
        log.warning("Warning: worker %d ended with status %d. Starting another.", old.process.pid, status)
        return _Process(self._starts[old.slot])

    def _load(self, processes: Sequence[_Process], model_set: ModelSet) -> None:
        for order in (Command(kind="prepare", model_set=model_set), Command(kind="commit")):
            replies = _ask(processes, order, LOAD_SECONDS)
            failed = next((reply for reply in replies if reply and reply.error), None)
            if failed or (order.model_set and None in replies):
                _ask([p for p in processes if not p.is_gone], Command(kind="discard"), CHECK_SECONDS)
                kind = InputError if failed and failed.is_input_error else CtrflowError
                raise kind(failed.error if failed else "A worker died while it loaded the model.")


def _ask(processes: Sequence[_Process], order: Command, seconds: float) -> list[Reply | None]:
    for process in processes:
        process.tell(order)
    return [None if process.is_gone else process.hear(seconds) for process in processes]
