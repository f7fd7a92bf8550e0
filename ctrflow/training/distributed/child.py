"""A worker's process, as the process that started it sees it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from ctrflow.training.distributed.job import Failure, Message, Rank


class WorkerProcess:
    """Starts a worker for `rank`, and puts what the worker reports into `messages`.

    The worker ends when its stdin closes, and so never outlives this process.
    """

    def __init__(self, rank: Rank, messages: SimpleQueue[Message]) -> None:
        self._rank, self._messages = rank, messages
        self._failure: Failure | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ctrflow.training.distributed.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C must reach only this process, which then ends the workers
        )
        self._reader = threading.Thread(target=self._send_rank_and_read, daemon=True)
        self._reader.start()

    def _send_rank_and_read(self) -> None:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(self._rank.model_dump_json().encode() + b"\n")
            process.stdin.flush()
        for line in process.stdout:
            if line.endswith(b"\n"):  # a worker that was killed may leave half a line
                message = Message.model_validate_json(line)
                self._failure = message.failure or self._failure
                self._messages.put(message)

    def has_ended(self) -> bool:
        """Whether the worker has exited. If it has, all its messages are in the queue."""
        if has_ended := self._process.poll() is not None:
            self._reader.join(5)
        return has_ended

    def failure(self) -> Failure | None:
        """Why the worker failed, from its exit status and its report. None if it runs or has succeeded."""
        if not self.has_ended() or not (status := self._process.returncode):
            return None
        who = f"Training process {self._rank.global_rank}"
        if status < 0:
            hint = ", as happens when the host runs out of memory" if status == -signal.SIGKILL else ""
            return Failure(kind="killed", text=f"{who} was ended by {signal.Signals(-status).name}{hint}.")
        return self._failure or Failure(
            kind="other", text=f"{who} ended with status {status}. See its stderr."
        )

    def kill(self) -> None:
        """End the worker at once if it still runs, and close its pipes."""
        self._process.kill()
        self._process.wait()
        self._reader.join(5)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
