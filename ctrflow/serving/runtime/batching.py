"""A bounded queue that scores whatever has arrived as one batch, and never waits for more."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.protocol.limits import Refusal
from ctrflow.serving.protocol.requests import PendingRequest, ScoredRequest

MAX_REQUESTS, MAX_BYTES = 4096, 256 << 20  # in one queue
BATCH_SECONDS = 0.02  # a batch stops growing at this estimate, since its first request waits for its last
# An estimate from bytes can be wrong: a ranking request has few bytes for each row, and ignored columns
# have many. The next two limits hold whatever the estimate is.
BATCH_BYTES = 512 << 10
DEADLINE_FACTOR = 2  # a request that has waited this many times `max_wait` is refused
# Shorter work stays on the event loop: handing it to a thread would cost more than other requests gain.
INLINE_SECONDS = 0.005
DECAY = 0.9  # the weight that earlier batches keep in the estimate, each time that a batch ends

# Scores a batch, and returns a result or an error for each request, in order.
ScoreBatch = Callable[[Sequence[PendingRequest]], Sequence[ScoredRequest | Exception]]


class _Waiting(NamedTuple):
    request: PendingRequest
    arrival: float  # by `time.perf_counter`, as is the deadline
    deadline: float
    future: asyncio.Future[ScoredRequest]


class BatchQueue:
    """Runs one batch at a time, and refuses requests that would wait for over `max_wait` seconds.

    The queue estimates a wait from the bytes ahead, at the seconds per byte of its recent batches.
    """

    def __init__(self, score_batch: ScoreBatch, max_wait: float, metrics: Metrics) -> None:
        self._score_batch, self._max_wait, self._metrics = score_batch, max_wait, metrics
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._recent_seconds, self._recent_bytes = 1e-3, 1e3  # the first estimate is a megabyte a second
        self._thread, self._is_running = ThreadPoolExecutor(1), False

    @property
    def is_backed_up(self) -> bool:
        """Whether enough work is waiting that optional work, such as shadow scoring, should be skipped."""
        return self._estimated_seconds(self._waiting_bytes) > INLINE_SECONDS

    def submit(self, request: PendingRequest) -> asyncio.Future[ScoredRequest]:
        """Queue `request`, or raise a 503 `Refusal` at once. Call this on the event loop."""
        is_full = len(self._waiting) >= MAX_REQUESTS or self._waiting_bytes + request.size > MAX_BYTES
        if is_full or self._estimated_seconds(self._waiting_bytes) > self._max_wait:
            raise overloaded()
        loop, now = asyncio.get_running_loop(), time.perf_counter()
        # The first request in the queue is always scored.
        deadline = now + DEADLINE_FACTOR * self._max_wait if self._waiting else math.inf
        self._waiting.append(waiting := _Waiting(request, now, deadline, loop.create_future()))
        self._waiting_bytes += request.size
        self._metrics.add("queue_requests")
        if not self._is_running:
            self._is_running = True
            loop.call_soon(self._run_next)  # after the other requests that this turn of the loop has read
        return waiting.future

    def _estimated_seconds(self, size: int) -> float:
        return size * self._recent_seconds / self._recent_bytes

    def _fits_a_batch(self, size: int) -> bool:
        return size <= BATCH_BYTES and self._estimated_seconds(size) <= BATCH_SECONDS

    def _run_next(self) -> None:
        batch, size, now = list[_Waiting](), 0, time.perf_counter()
        while self._waiting and (not batch or self._fits_a_batch(size + self._waiting[0].request.size)):
            waiting = self._waiting.popleft()
            self._waiting_bytes -= waiting.request.size
            self._metrics.add("queue_requests", -1)
            if waiting.future.cancelled():  # as when a gRPC call's deadline has passed
                continue
            if now > waiting.deadline:
                waiting.future.set_exception(overloaded())
            else:
                self._metrics.observe("queue_seconds", now - waiting.arrival)
                batch.append(waiting)
                size += waiting.request.size
        if not batch:
            self._is_running = False
        elif self._estimated_seconds(size) <= INLINE_SECONDS:
            self._finish(batch, self._score_and_time(batch, size))
        else:
            loop = asyncio.get_running_loop()
            running = loop.run_in_executor(self._thread, self._score_and_time, batch, size)
            running.add_done_callback(lambda _: self._finish(batch, running.result()))

    def _score_and_time(self, batch: list[_Waiting], size: int) -> Sequence[ScoredRequest | Exception]:
        started = time.perf_counter()
        try:
            results = self._score_batch([waiting.request for waiting in batch])
        except Exception as error:
            return [error] * len(batch)
        if not all(isinstance(result, Exception) for result in results):  # failures would skew the estimate
            self._recent_seconds = DECAY * self._recent_seconds + time.perf_counter() - started
            self._recent_bytes = DECAY * self._recent_bytes + size
        return results

    def _finish(self, batch: list[_Waiting], results: Sequence[ScoredRequest | Exception]) -> None:
        for (*_, future), result in zip(batch, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._run_next)
        else:
            self._is_running = False


def overloaded() -> Refusal:
    """Return the refusal of a request for which there is no time or no room."""
    return Refusal(503, "The server has more requests than it can answer in time. Try again shortly.")
