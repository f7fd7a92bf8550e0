"""The versions that could not be served, and when each may be tried again."""

import time
from typing import NamedTuple

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 4, 300  # the pause doubles after each failure


class _Failure(NamedTuple):
    error: Exception
    pause: float
    retry_at: float  # by `time.monotonic`


class LoadFailures:
    """An exponential back-off for each version.

    tenacity does not fit here, since there is no one call to repeat. An attempt starts in a poll of the
    registry and ends in the supervisor's loop, and is made only if an alias still names the version.
    """

    def __init__(self) -> None:
        self._failures: dict[str, _Failure] = {}

    def add(self, version: str, error: Exception) -> None:
        """Record a failed attempt, and start the version's next pause."""
        last = self._failures.get(version)
        pause = min(2 * last.pause, MAX_PAUSE_SECONDS) if last else FIRST_PAUSE_SECONDS
        self._failures[version] = _Failure(error, pause, time.monotonic() + pause)

    def clear(self, version: str) -> None:
        """Forget the failures of a version that has now loaded."""
        self._failures.pop(version, None)

    def is_paused(self, version: str) -> bool:
        """Whether `version` failed too recently to be tried again."""
        last = self._failures.get(version)
        return last is not None and time.monotonic() < last.retry_at

    def error(self, version: str) -> Exception:
        """The error of the version's last failed attempt."""
        return self._failures[version].error
