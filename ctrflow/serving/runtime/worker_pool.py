"""The supervisor's worker processes: starting them, swapping their models, and replacing those that die.

The workers are plain subprocesses, because no stock supervisor can swap a model in all of them at once. That
takes a command to each worker and its reply. uvicorn's supervisor can only ping and restart its workers, and
gunicorn's can only signal them. gunicorn also forks, which would give each worker the supervisor's MLflow.
`multiprocessing` would do no more than the one `Popen` call here does, and it passes its arguments as pickle.
"""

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

LOAD_SECONDS, CHECK_SECONDS = 900, 30  # a worker that takes longer to reply has hung
EXIT_SECONDS = DRAIN_SECONDS + 10  # a stopping worker that takes longer is killed
RESTART_PAUSE_SECONDS = 5  # after a replacement that failed to start


class _WorkerProcess:
    """One worker, and the socket on which it takes commands. Closing that socket tells the worker to stop."""

    def __init__(self, config: WorkerConfig) -> None:
        self.slot = config.slot
        self._channel, workers_end = socket.socketpair()
        with workers_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ctrflow.serving.runtime.worker", str(workers_end.fileno())],
                env={
                    "OPENBLAS_NUM_THREADS": "1",
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[workers_end.fileno(), config.listener],
                process_group=0,  # Ctrl-C reaches only the supervisor, which then lets the workers drain
            )
        self._replies = self._channel.makefile("rb")
        self.send(config)

    @property
    def is_connected(self) -> bool:
        return not self._replies.closed

    def send(self, message: WorkerConfig | Command) -> None:
        try:
            self._channel.sendall(message.model_dump_json().encode() + b"\n")
        except OSError:
            self.process.kill()

    def receive(self, seconds: float) -> Reply | None:
        """Wait for a reply. If the worker has died, hung or begun to stop, disconnect and return None."""
        self._channel.settimeout(seconds)
        try:
            if line := self._replies.readline():
                return Reply.model_validate_json(line)
        except OSError:
            self.process.kill()
        self.disconnect()  # a worker that closed its end after SIGTERM is draining, and is not killed
        return None

    def disconnect(self) -> None:
        self._replies.close()
        self._channel.close()

    def wait(self, deadline: float) -> int:
        """Return the exit status. Kill the worker if it runs past `deadline`, a `time.monotonic` value."""
        try:
            return self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()


class WorkerPool:
    """Starts a worker for each of `configs`. The workers listen after `listen` or a first `swap`."""

    def __init__(self, configs: Sequence[WorkerConfig], metrics: Metrics) -> None:
        self._configs, self._metrics = configs, metrics
        self._workers = [_WorkerProcess(config) for config in configs]
        self.model_set: ModelSet | None = None  # what the workers are serving
        self.cannot_restart = False  # whether the last replacement worker failed to load `model_set`
        self._next_restart, self._fair_connections = 0.0, 0

    def swap(self, model_set: ModelSet) -> None:
        """Have all workers load `model_set` before any of them serves it.

        If a worker cannot load it, this raises a `CtrflowError`, and all workers keep the models they had.
        """
        if self.model_set is None:
            self._workers = [w if w.is_connected else self._replace(w) for w in self._workers]
        _load(_connected(self._workers), model_set)
        self.model_set = model_set

    def listen(self) -> None:
        """Have the workers answer before they have a model: the status page, liveness, and otherwise 503."""
        for reply in _broadcast(_connected(self._workers), Command(kind="listen"), LOAD_SECONDS):
            if reply and reply.error:
                raise InputError(reply.error)

    def check(self) -> str | None:
        """Check each worker, and replace the dead. Return why the challenger must go, if a worker says so."""
        command = Command(kind="check", fair_connections=self._fair_connections)
        replies = [reply for reply in _broadcast(_connected(self._workers), command, CHECK_SECONDS) if reply]
        self._fair_connections = math.ceil(sum(reply.connections for reply in replies) / max(len(replies), 1))
        alive = _connected(self._workers)
        dead = [worker for worker in self._workers if worker not in alive]
        self._metrics.set("workers", len(alive))
        if dead and self.model_set and time.monotonic() >= self._next_restart:
            self._metrics.add("worker_restarts", len(dead))
            new = [self._replace(worker) for worker in dead]
            self._workers = [*alive, *new]
            try:
                _load(new, self.model_set)
                self.cannot_restart = False
            except CtrflowError as error:
                log.warning("Warning: a new worker could not start: %s", error)
                self.cannot_restart, self._next_restart = True, time.monotonic() + RESTART_PAUSE_SECONDS
                for worker in new:
                    worker.disconnect()
        return next((reply.withdrawal_reason for reply in replies if reply.withdrawal_reason), None)

    def stop(self) -> None:
        """Let the workers finish the requests that they hold. An interrupt during the wait kills them."""
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            for worker in self._workers:
                worker.disconnect()
            for worker in self._workers:
                worker.wait(deadline if self.model_set else 0)
        finally:
            for worker in self._workers:
                worker.process.kill()

    def _replace(self, old: _WorkerProcess) -> _WorkerProcess:
        status = old.wait(time.monotonic() + EXIT_SECONDS)
        log.warning("Warning: worker %d ended with status %d. Starting another.", old.process.pid, status)
        return _WorkerProcess(self._configs[old.slot])


def _load(workers: Sequence[_WorkerProcess], model_set: ModelSet) -> None:
    """Swap in two phases: every worker prepares, and only then does every worker commit."""
    for command in (Command(kind="prepare", model_set=model_set), Command(kind="commit")):
        replies = _broadcast(workers, command, LOAD_SECONDS)
        failed = next((reply for reply in replies if reply and reply.error), None)
        if failed or (command.kind == "prepare" and None in replies):
            _broadcast(_connected(workers), Command(kind="discard"), CHECK_SECONDS)
            kind = InputError if failed and failed.is_input_error else CtrflowError
            raise kind(failed.error if failed else "A worker died while it loaded the model.")


def _broadcast(workers: Sequence[_WorkerProcess], command: Command, seconds: float) -> list[Reply | None]:
    """Send `command` to all workers, and wait up to `seconds` for each reply. A dead worker gives None."""
    for worker in workers:
        worker.send(command)
    return [worker.receive(seconds) if worker.is_connected else None for worker in workers]


def _connected(workers: Sequence[_WorkerProcess]) -> list[_WorkerProcess]:
    return [worker for worker in workers if worker.is_connected]
