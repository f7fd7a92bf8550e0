"""How a worker gets the status page from the supervisor, which renders it so that scoring does not have to.

A worker creates an empty file to ask for a page, and the supervisor answers with a file that holds it. So
nothing is rendered while nobody looks, and each page at most once in `FRESH_SECONDS` however many do.
"""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ctrflow.serving.observability.traffic_history import DAY, HOUR, MINUTE
from ctrflow.serving.protocol.limits import Refusal

FRESH_SECONDS = 1  # a page is sent again for this long
WAIT_SECONDS = 10  # for the supervisor's answer
POLL_SECONDS = 0.05  # between two looks for a file, on either side


class Span(NamedTuple):
    """A length of time that the plots can show."""

    title: str
    seconds: int
    step: int  # the length of one bar, which the traffic history must keep for at least `seconds`
    step_title: str
    tick: int  # the seconds between two labels of the time axis

    def start(self, now: float) -> int:
        """Returns where the span starts if it ends with the bar that holds the Unix time `now`."""
        return (int(now) // self.step + 1) * self.step - self.seconds


# The keys are the values of the page's parameter `last`.
SPANS = {
    "1h": Span("hour", HOUR, MINUTE, "minute", 15 * MINUTE),
    "24h": Span("24 hours", DAY, 15 * MINUTE, "15 minutes", 6 * HOUR),
    "7d": Span("7 days", 7 * DAY, 2 * HOUR, "2 hours", 2 * DAY),
    "30d": Span("30 days", 30 * DAY, 8 * HOUR, "8 hours", 7 * DAY),
}
DEFAULT_SPAN = "auto"  # the last 24 hours, or the last hour if there was no traffic before it


class PageExchange:
    """The files in `folder`, which only the processes of one server can read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fetching: dict[str, asyncio.Future[bytes]] = {}

    async def fetch(self, span: str) -> bytes:
        """In a worker: return a fresh page, or raise a 503 `Refusal`. Waiting requests share one answer."""
        if span not in self._fetching or self._fetching[span].done():
            self._fetching[span] = asyncio.ensure_future(self._ask(span))
        return await asyncio.shield(self._fetching[span])

    def wanted(self) -> list[str]:
        """In the supervisor: return the spans whose pages a worker is waiting for."""
        return [span for span in (DEFAULT_SPAN, *SPANS) if self._request(span).exists()]

    def deliver(self, span: str, page: str) -> None:
        """In the supervisor: hand a page to the workers that are waiting for it."""
        (draft := self._folder / "page.draft").write_text(page, "utf-8", "replace")
        draft.replace(self._page(span))

    def close_request(self, span: str) -> None:
        """In the supervisor: forget that a page was wanted. A worker that is still waiting asks again."""
        self._request(span).unlink(missing_ok=True)

    async def _ask(self, span: str) -> bytes:
        asked = time.time()
        while time.time() < asked + WAIT_SECONDS:
            with suppress(FileNotFoundError):
                if self._page(span).stat().st_mtime > asked - FRESH_SECONDS:
                    return self._page(span).read_bytes()
            self._request(span).touch()
            await asyncio.sleep(POLL_SECONDS)
        raise Refusal(503, "The status page was not rendered in time. The server's log has any cause.")

    def _request(self, span: str) -> Path:
        return self._folder / f"page-{span}.wanted"

    def _page(self, span: str) -> Path:
        return self._folder / f"page-{span}.html"
