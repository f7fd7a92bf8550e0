"""Keeping one service's process running, and ending it together with all the processes that it started.

`ctrflow up` promises that `kill -9` of it stops everything, and a dead service's children must go before the
restart, since they hold its port. supervisor 4.3, circus 0.19 and honcho 2.0 were tried, and do neither: each
leaves its services running when it is killed, and leaves the children of a killed service running. honcho
also restarts nothing.
"""

import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ctrflow.stack.logs import ServiceLog
from ctrflow.warning_feed import FEED_VARIABLE

log = logging.getLogger(__name__)

STOP_SECONDS = 20  # from SIGTERM to SIGKILL
# The pause before a restart doubles up to MAX_PAUSE seconds. A run of STEADY_SECONDS resets it.
MAX_PAUSE, STEADY_SECONDS = 60, 60
# A shell script that ends a process group once its stdin closes, which happens however `ctrflow up` ends.
_WATCHDOG = f'read _; kill -TERM -"$1" 2>/dev/null && sleep {STOP_SECONDS} && kill -KILL -"$1"'


class SupervisedProcess:
    """One service, in a process group of its own. The owner calls `check` often, and `start` when it is due.

    Args:
        name: The service as messages name it, such as "the worker". The log file is named after it.
        command: The program and its arguments.
        environment: All the variables of the process.
        is_healthy: Asks the service, through a health route or an API, whether it can do its work.
        listener: A listening socket, whose descriptor becomes the command's last argument. The socket stays
            open during a restart, so no other account can take the port and receive the secret from clients.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        is_healthy: Callable[[], bool],
        listener: socket.socket | None = None,
    ) -> None:
        self.name, self.command, self.environment, self.log = name, command, environment, ServiceLog(name)
        self._is_healthy, self._listener = is_healthy, listener
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at, self._pause, self._restart_at = 0.0, 1.0, 0.0

    def start(self) -> None:
        """Start the process, and a watchdog that ends the process if this one dies. Neither is waited for."""
        descriptors = [self._listener.fileno()] if self._listener else []
        with self.log.open() as out:
            self._process = subprocess.Popen(
                [*self.command, *map(str, descriptors)],
                pass_fds=descriptors,
                env={**self.environment, FEED_VARIABLE: str(self.log.feed.path)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,  # Ctrl-C must reach only `ctrflow up`, which stops services in order
            )
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "watchdog", str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._started_at = time.monotonic()

    @property
    def status(self) -> int | None:
        """The exit status of a process that has ended, until `check` has dealt with it. Otherwise None."""
        return self._process.poll() if self._process else None

    def is_ready(self) -> bool:
        """Whether the process is running and says that it is healthy."""
        return self._process is not None and self.status is None and self._is_healthy()

    @property
    def is_restart_due(self) -> bool:
        """Whether the process has died, and the pause before its restart is over."""
        return not self._process and time.monotonic() >= self._restart_at

    def check(self) -> None:
        """If the process has died, end its children and set the time of its restart. Else trim its log."""
        with suppress(OSError):  # as on a full disk, which must not end the other services
            if (status := self.status) is None:
                self.log.trim()
                return
            self._kill()
            is_steady = time.monotonic() - self._started_at > STEADY_SECONDS
            self._pause = 1 if is_steady else min(2 * self._pause, MAX_PAUSE)
            self._restart_at = time.monotonic() + self._pause
            how = f"signal {-status}" if status < 0 else f"status {status}"
            text = "Warning: %s ended with %s, and restarts in %d s. See %s."
            log.warning(text, self.name, how, self._pause, self.log.path)

    def terminate(self) -> None:
        """Send SIGTERM to the process and its children, without waiting."""
        self._signal(signal.SIGTERM)

    def wait(self) -> None:
        """Give the whole group `STOP_SECONDS` to end, as a flow run must record its end. Then kill it."""
        deadline = time.monotonic() + STOP_SECONDS
        while (self.status is None or self._signal(0)) and self._process and time.monotonic() < deadline:
            time.sleep(0.05)
        self._kill()

    def _kill(self) -> None:
        if self._process:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._watchdog.kill()
            self._watchdog.communicate()
            self._process = None

    def _signal(self, number: int) -> bool:
        """Signal the process group, and return whether any process was left in it."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
                return True
        return False
