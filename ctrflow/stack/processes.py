"""A process that is kept running, with all that it starts."""

import logging
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ctrflow.environment import home, make_private_folder

log = logging.getLogger(__name__)

STOP_SECONDS = 20
MAX_PAUSE, STEADY_SECONDS = 60, 60  # the pause before a restart doubles, until the part has run steadily
MAX_LOG_BYTES = 16 << 20
REPEAT_SECONDS = 60  # a warning that each request causes must not flood the console
# Ours as Prefect formats them in a flow run, and as a command prints them.
_WARNING = re.compile(
    r"^(?:\S+ \| (?:WARNING|ERROR) *\| ctrflow\S* - (?:Warning: )?|Warning: |(?=A request failed\.))(.+)",
    re.MULTILINE,
)
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Reading ends when `ctrflow up` does, however it ends.
_GUARD = f'read _; kill -TERM -"$1" 2>/dev/null && sleep {STOP_SECONDS} && kill -KILL -"$1"'


class SupervisedProcess:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        *signs: str,
        listener: socket.socket | None = None,
    ) -> None:
        """It is ready once one of the `signs` holds: an address answers, or its log has said those words.

        A `listener` is passed to it as its last argument. That socket stays open while the part restarts,
        so that no other account can take the port and receive the secret from its clients.
        """
        self.name, self._command, self._environment, self._signs = name, command, environment, signs
        self._listeners = [listener] if listener else []
        self.log = home() / "logs" / f"{name.removeprefix('the ').lower().replace(' ', '-')}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._started, self._pause, self._due = 0.0, 1.0, 0.0
        self._unread = self.log.stat().st_size if self.log.exists() else 0  # where its log is new to us
        self._told: dict[str, float] = {}  # recent warnings, and when

    def start(self) -> None:
        make_private_folder(self.log.parent)  # libraries log their database's URL with its password
        descriptors = [listener.fileno() for listener in self._listeners]
        with self.log.open("ab") as out:
            self._log_start = out.tell()
            self._process = subprocess.Popen(
                [*self._command, *map(str, descriptors)],
                pass_fds=descriptors,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,  # so that Ctrl-C reaches only us, and parts stop in order
            )
        guard = ["sh", "-c", _GUARD, "guard", str(self._process.pid)]
        self._guard = subprocess.Popen(
            guard,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._started = time.monotonic()

    @property
    def status(self) -> int | None:
        """Its exit status, or None while it runs."""
        return self._process.poll() if self._process else None

    def is_ready(self) -> bool:
        if not self._process:
            return False
        return any(_answers(sign) if sign.startswith("http") else self.has_said(sign) for sign in self._signs)

    def has_said(self, words: str) -> bool:
        return words in self.said()

    def said(self) -> str:
        """Since it was last started."""
        return _tail(self.log, self.log.stat().st_size - self._log_start).decode(errors="replace")

    def tell_of_warnings(self) -> None:
        """Those of ctrflow's that its log has gained."""
        now = time.monotonic()
        self._told = {text: then for text, then in self._told.items() if now - then < REPEAT_SECONDS}
        for text in _WARNING.findall(self._new_lines()):
            if text not in self._told:
                self._told[text] = now
                log.warning("%s  Warning from %s: %s", time.strftime("%H:%M:%S"), self.name, text)

    def _new_lines(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            if file.seek(0, os.SEEK_END) < self._unread:  # someone has emptied it
                self._unread = 0
            file.seek(self._unread)
            lines, end, _ = file.read().rpartition(b"\n")  # the last may be half written
            self._unread += len(lines + end)
            return lines.decode(errors="replace")
        return ""

    def last_words(self) -> str:
        return _tail(self.log, 4096).decode(errors="replace").strip().rpartition("\n")[2]

    @property
    def is_due(self) -> bool:
        """Whether it has died, and its pause is over."""
        return not self._process and time.monotonic() >= self._due

    def tend(self) -> None:
        """Notes its death, and keeps its log short."""
        with suppress(OSError):  # as on a full disk, which must not end the other parts
            if (status := self.status) is not None:
                self._kill()  # its children may hold its port
                is_steady = time.monotonic() - self._started > STEADY_SECONDS
                self._pause = 1 if is_steady else min(2 * self._pause, MAX_PAUSE)
                self._due = time.monotonic() + self._pause
                how = f"signal {-status}" if status < 0 else f"status {status}"
                log.warning(
                    "Warning: %s ended with %s, and restarts in %d s. See %s.",
                    self.name,
                    how,
                    self._pause,
                    self.log,
                )
            elif (size := self.log.stat().st_size) > MAX_LOG_BYTES:
                kept = self.log.write_bytes(_tail(self.log, MAX_LOG_BYTES // 4))
                self._unread = max(self._unread - (size - kept), 0)

    def ask_to_stop(self) -> None:
        self._signal(signal.SIGTERM)

    def wait_for_end(self) -> None:
        """Also for its children, such as a flow run that is recording its end."""
        deadline = time.monotonic() + STOP_SECONDS
        while (self.status is None or self._signal(0)) and self._process and time.monotonic() < deadline:
            time.sleep(0.05)
        self._kill()

    def _kill(self) -> None:
        if self._process:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._guard.kill()
            self._guard.communicate()
            self._process = None

    def _signal(self, number: int) -> bool:
        """Whether any process of its group was there."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
                return True
        return False


def _answers(address: str) -> bool:
    try:
        _opener.open(address, timeout=5).close()
    except OSError:
        return False
    return True


def _tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - size, 0))
        return file.read()
