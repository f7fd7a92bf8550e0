"""A training process, as the process that started it sees it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from ctrflow.training.distributed.job import Failure, Message, Rank


class Child:
    """It ends when its stdin closes, and so never outlives this process."""

    def __init__(self, seat: Rank, messages: SimpleQueue[Message]) -> None:
        self._seat, self._messages = seat, messages
        self._failure: Failure | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ctrflow.training.distributed.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for this process
        )
        self._listener = threading.Thread(target=self._converse, daemon=True)
        self._listener.start()

    def _converse(self) -> None:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(self._seat.model_dump_json().encode() + b"\n")
            process.stdin.flush()
        for line in process.stdout:
            if line.endswith(b"\n"):  # or it was killed while it wrote
                message = Message.model_validate_json(line)
                self._failure = message.failure or self._failure
                self._messages.put(message)

    def has_ended(self) -> bool:
        """By then, all that it said is in the queue."""
        if has_ended := self._process.poll() is not None:
            self._listener.join(5)
        return has_ended

    def failure(self) -> Failure | None:
        if not self.has_ended() or not (status := self._process.returncode):
            return None
        who = f"Training process {self._seat.rank}"
        if status < 0:
            hint = ", as happens when the host runs out of memory" if status == -signal.SIGKILL else ""
            return Failure(kind="killed", text=f"{who} was ended by {signal.Signals(-status).name}{hint}.")
        return self._failure or Failure(
            kind="other", text=f"{who} ended with status {status}. See its stderr."
        )

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._listener.join(5)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
