"""A service's log file in CTRFLOW_HOME/logs, and the warnings that `ctrflow up` shows from the service."""

import logging
import time
from typing import BinaryIO

from ctrflow.environment import home, make_private_folder
from ctrflow.warning_feed import WarningFeed

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 << 20
REPEAT_SECONDS = 60  # a warning that each request causes must not flood the console


class ServiceLog:
    """The file that takes the stdout and stderr of one service, across its restarts."""

    def __init__(self, service: str) -> None:
        self._service = service
        self.path = home() / "logs" / f"{service.removeprefix('the ').lower().replace(' ', '-')}.log"
        self.has_warned = False  # whether `relay_warnings` has shown any warning yet
        self.feed = WarningFeed(self.path.with_suffix(".warnings"))
        self._shown: dict[str, float] = {}  # recent warnings, and when each was shown

    def open(self) -> BinaryIO:
        """Open the file for appending."""
        make_private_folder(self.path.parent)  # libraries log their database's URL with its password
        return self.path.open("ab")

    def last_line(self) -> str:
        """The last line that the service printed, to quote when the service has failed."""
        return self._tail(4096).decode(errors="replace").strip().rpartition("\n")[2]

    def trim(self) -> None:
        """If the file has outgrown `MAX_LOG_BYTES`, cut it down to its last quarter of that."""
        if self.path.stat().st_size > MAX_LOG_BYTES:
            self.path.write_bytes(self._tail(MAX_LOG_BYTES // 4))

    def relay_warnings(self) -> None:
        """Show the service's new warnings on the console. One that repeats is shown once a minute."""
        now = time.monotonic()
        self._shown = {text: then for text, then in self._shown.items() if now - then < REPEAT_SECONDS}
        for text in self.feed.read():
            if text not in self._shown:
                self._shown[text], self.has_warned = now, True
                log.warning("%s  From %s: %s", time.strftime("%H:%M:%S"), self._service, text)

    def _tail(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - size, 0))
            return file.read()
