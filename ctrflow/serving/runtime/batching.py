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

MAX_REQUESTS, MAX_BYTES = 4096, 256 << 20
BATCH_SECONDS = 0.02  # a batch stops growing here, since its first request waits for its last
# Bytes can mislead: a ranking has few for each row, and ignored columns have many. These two hold anyway.
BATCH_BYTES, PATIENCE = 512 << 10, 2  # the second is in times the longest wait
# Shorter work stays on the event loop: handing it to a thread would cost more than it lets others gain.
INLINE_SECONDS = 0.005
MEMORY = 0.9  # how much of the pace a batch leaves to those before it

Work = Callable[[Sequence[PendingRequest]], Sequence[ScoredRequest | Exception]]


class _Waiting(NamedTuple):
    call: PendingRequest
    since: float
    until: float  # when it is refused after all
    future: asyncio.Future[ScoredRequest]


class BatchQueue:
    """It judges how long requests will take by their bytes, at the pace of its recent batches."""

    def __init__(self, work: Work, max_wait: float, metrics: Metrics) -> None:
        self._work, self._max_wait, self._metrics = work, max_wait, metrics
        self._waiting: deque[_Waiting] = deque()
        self._bytes, self._recent_seconds, self._recent_bytes = 0, 1e-3, 1e3
        self._thread, self._is_running = ThreadPoolExecutor(1), False

    @property
    def is_backed_up(self) -> bool:
        return self._seconds(self._bytes) > INLINE_SECONDS

    def submit(self, call: PendingRequest) -> asyncio.Future[ScoredRequest]:
        is_full = len(self._waiting) >= MAX_REQUESTS or self._bytes + call.size > MAX_BYTES
        if is_full or self._seconds(self._bytes) > self._max_wait:
            raise _overloaded()
        loop, now = asyncio.get_running_loop(), time.perf_counter()
        until = now + PATIENCE * self._max_wait if self._waiting else math.inf  # the first is always scored
        self._waiting.append(waiting := _Waiting(call, now, until, loop.create_future()))
        self._bytes += call.size
        self._metrics.add("queue_requests")
        if not self._is_running:
            self._is_running = True
            loop.call_soon(self._run_next)  # after the other requests that this turn of the loop has read
        return waiting.future

    def _seconds(self, size: int) -> float:
        return size * self._recent_seconds / self._recent_bytes

    def _fits_a_batch(self, size: int) -> bool:
        return size <= BATCH_BYTES and self._seconds(size) <= BATCH_SECONDS

    def _run_next(self) -> None:
        batch, size, now = list[_Waiting](), 0, time.perf_counter()
        while self._waiting and (not batch or self._fits_a_batch(size + self._waiting[0].call.size)):
            waiting = self._waiting.popleft()
            self._bytes -= waiting.call.size
            self._metrics.add("queue_requests", -1)
            if waiting.future.cancelled():  # as when a gRPC call's deadline has passed
                continue
            if now > waiting.until:
                waiting.future.set_exception(_overloaded())
            else:
                self._metrics.observe("queue_seconds", now - waiting.since)
                batch.append(waiting)
                size += waiting.call.size
        if not batch:
            self._is_running = False
        elif self._seconds(size) <= INLINE_SECONDS:
            self._finish(batch, self._timed(batch, size))
        else:
            running = asyncio.get_running_loop().run_in_executor(self._thread, self._timed, batch, size)
            running.add_done_callback(lambda _: self._finish(batch, running.result()))

    def _timed(self, batch: list[_Waiting], size: int) -> Sequence[ScoredRequest | Exception]:
        started = time.perf_counter()
        try:
            results = self._work([waiting.call for waiting in batch])
        except Exception as error:
            return [error] * len(batch)
        if not all(isinstance(result, Exception) for result in results):  # refusals say nothing of the pace
            self._recent_seconds = MEMORY * self._recent_seconds + time.perf_counter() - started
            self._recent_bytes = MEMORY * self._recent_bytes + size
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


def _overloaded() -> Refusal:
    return Refusal(503, "The server has more requests than it can answer in time. Try again shortly.")
