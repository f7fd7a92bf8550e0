"""The endpoint behind POST /events."""

import asyncio
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from ctrflow.serving.http.access import header_text
from ctrflow.serving.http.invocations import decode_invocation
from ctrflow.serving.http.responses import json_response
from ctrflow.serving.http.scoring import BodyReader
from ctrflow.serving.live.entries import EventBatch
from ctrflow.serving.live.follower import URGENT_SECONDS
from ctrflow.serving.live.store import StoreDown
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.runtime.loaded_models import LoadedModels
from ctrflow.serving.runtime.service import Service

THREADS = 2  # one checks a body while the other waits for the store's disk
MAX_WAITING_BYTES, MAX_WAITING_BODIES = 128 << 20, 1024  # in one worker
IDEMPOTENCY_KEY = "Idempotency-Key"  # the header by which a client marks a body, so that it may send it again
MIN_RETRY_ROWS = 10  # a repeated body of this many rows, not all of one time, is taken for a retry


class EventsEndpoint:
    """Checks a body of events, and answers once the store has all of them. A bad body stores none."""

    def __init__(self, service: Service) -> None:
        self._service, self._bodies, self._threads = service, BodyReader(), ThreadPoolExecutor(THREADS)
        self._waiting_bytes = self._waiting_bodies = 0

    async def post(self, request: Request) -> Response:
        """Answers one request."""
        try:
            accepted = await self._accept(request)
        except Exception:
            self._service.metrics.add("refused_event_requests")
            raise
        self._service.metrics.add("events", accepted)
        return json_response({"accepted": accepted})

    async def _accept(self, request: Request) -> int:
        headers = dict(request.scope["headers"])
        body = await self._bodies.read(headers, request.receive)
        if self._waiting_bytes + len(body) > MAX_WAITING_BYTES or self._waiting_bodies >= MAX_WAITING_BODIES:
            raise Refusal(503, "The server has more events than it can store in time. Try again shortly.")
        self._waiting_bytes, self._waiting_bodies = self._waiting_bytes + len(body), self._waiting_bodies + 1
        try:
            given_key = headers.get(IDEMPOTENCY_KEY.lower().encode())
            arguments = self._service.loaded, body, header_text(headers, b"content-type"), given_key
            return await asyncio.get_running_loop().run_in_executor(self._threads, _store, *arguments)
        finally:
            self._waiting_bytes, self._waiting_bodies = (
                self._waiting_bytes - len(body),
                self._waiting_bodies - 1,
            )


def _store(loaded: LoadedModels, body: bytes, content_type: str | None, given_key: bytes | None) -> int:
    """Appends a body's events to the store of each loaded version, and returns their number."""
    if not (reader := loaded.event_reader):
        raise Refusal(404, "This model has no live features, so it takes no events. See features.live.")
    batch = reader.read(decode_invocation(body, content_type).rows)
    if len(batch.table):
        data, followers = batch.encode(), [model.follower for model in loaded.models if model.follower]
        (earliest, newest), key = batch.time_span(), _entry_key(body, batch, given_key)
        is_urgent = earliest + min(follower.lag for follower in followers) < time.time() + URGENT_SECONDS
        try:
            for store in {str(follower.store): follower.store for follower in followers}.values():
                store.append(data, newest, is_urgent=is_urgent, key=key)
        except StoreDown as error:  # the follower has logged the cause, with the store's address
            raise Refusal(
                503, "The store of events cannot be written to. Send these events again."
            ) from error
        for follower in followers if is_urgent else ():
            follower.wake()
    return len(batch.table)


def _entry_key(body: bytes, batch: EventBatch, given_key: bytes | None) -> str:
    """Returns the key by which the store knows this body if it is sent again, or "" if it cannot be known.

    The same few rows may really occur twice, as when two anonymous visitors see the same page in one second.
    The body is always a part of the key, so a client that reuses its own key loses no event.
    """
    if not given_key and (len(times := batch.times()) < MIN_RETRY_ROWS or times.min() == times.max()):
        return ""
    return hashlib.sha256((given_key or b"") + b"\n" + body).hexdigest()[:32]
