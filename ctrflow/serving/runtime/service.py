"""What a worker does with requests, whichever protocol brought them: queue, route, score and log."""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from ctrflow.bundle.ranking import INDICES, KEYS, best_outputs
from ctrflow.evaluation.ab_test.draws import Draw
from ctrflow.serving.live.follower import StateIsBehind
from ctrflow.serving.observability.metrics import CANCELLED, Metrics
from ctrflow.serving.observability.request_log import RequestLog
from ctrflow.serving.observability.traffic import OK
from ctrflow.serving.observability.traffic_history import TrafficHistory
from ctrflow.serving.observability.traffic_recorder import TrafficRecorder
from ctrflow.serving.protocol.limits import Refusal, status_of
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest, ScoredRequest
from ctrflow.serving.rollout.rollout import Rollout
from ctrflow.serving.runtime.batching import MAX_BYTES, BatchQueue, overloaded
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion, WorkerConfig
from ctrflow.serving.runtime.loaded_models import EncodedRequest, LoadedModels, ServedModel
from ctrflow.serving.settings import TOKEN

log = logging.getLogger(__name__)

LARGE_BYTES = 1 << 20  # larger requests have their own queue, so that small ones do not wait behind them


class _IsLarge(Exception):
    """A request in the queue of small ones asks for a whole catalogue."""


@dataclass(slots=True)
class _Job:
    """One request of a batch, while the batch is being scored."""

    request: DecodedRequest
    id: str
    model: ServedModel  # the model that is to answer
    pending: PendingRequest
    draw: Draw | None = None  # the arm that a canary drew for the request
    key: str | None = None  # if the request is for a whole catalogue: the name of that side table's key
    encoded: EncodedRequest | None = None
    result: np.ndarray | Exception | None = None

    @property
    def is_canary(self) -> bool:
        """Whether the request was drawn for the challenger, even if the champion then had to answer it."""
        return self.draw is not None and self.draw.arm == "challenger"


class Service:
    """A worker's models, batch queues, metrics and request log. HTTP and gRPC share one instance."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self.settings = config, config.settings
        self.is_stopping = False
        self.metrics = Metrics(config.counters, config.slot)
        self.metrics.set("queue_requests", 0)  # a worker that died in this slot may have left a count
        self.request_log = RequestLog(self.settings, self.metrics)
        self.traffic = TrafficRecorder(TrafficHistory(config.name, self.settings.traffic), self.metrics)
        # One attribute, so that a batch in another thread never sees half of a swap.
        self._serving: tuple[LoadedModels, Rollout | None] | None = None
        max_wait = self.settings.max_wait / 1000
        self._small_queue = BatchQueue(self._score_batch, max_wait, self.metrics)
        self._large_queue = BatchQueue(self._score_batch, max_wait, self.metrics)
        self._deferred_bytes = 0  # of the requests that wait for the live state
        self._id_prefix, self._id_numbers = secrets.token_hex(8), count()

    @property
    def is_ready(self) -> bool:
        """Whether the worker has a model, and has not begun to shut down."""
        return bool(self._serving) and not self.is_stopping

    @property
    def loaded(self) -> LoadedModels:
        """The models that are serving now. Before the first `swap`, this raises a 503 `Refusal`."""
        return self._current()[0]

    @property
    def withdrawal_reason(self) -> str | None:
        """Why the challenger must be withdrawn, if this worker has found that it must."""
        rollout = self._serving[1] if self._serving else None
        return rollout.withdrawal_reason if rollout else None

    def load(self, model_set: ModelSet) -> LoadedModels:
        """Load the models of `model_set`, reusing those that are serving. They serve only after `swap`."""
        serving = {model.source: model for model in (self.loaded.models if self._serving else ())}

        def load(source: ModelVersion) -> ServedModel:
            config = self._config
            return serving.get(source) or ServedModel(source, self.settings, config.counters, config.slot)

        challenger = model_set.challenger
        return LoadedModels(load(model_set.champion), load(challenger) if challenger else None)

    def swap(self, loaded: LoadedModels) -> None:
        """Score all later batches with `loaded`. A batch that has begun keeps the models that it had."""
        rollout = None
        if challenger := loaded.challenger:
            rollout = Rollout(loaded.champion, challenger, self.settings, self.metrics, self.request_log)
        self._serving = loaded, rollout
        self.traffic.watch(loaded.models)

    def check_token(self, authorization: str | None) -> None:
        """Raise a 401 `Refusal` if the server has a token and this `Authorization` header lacks it."""
        if token := self.settings.token:
            scheme, _, given = (authorization or "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
                raise Refusal(401, f'Send the header "Authorization: Bearer" with the server\'s {TOKEN}.')

    def count_request(self, protocol: str, started: float, error: BaseException | None = None) -> None:
        """Count a request for scores that has just ended, in the metrics and in the traffic history.

        `started` is by `time.perf_counter`, and `error` is what the request failed with, if it failed.
        """
        seconds = time.perf_counter() - started
        status = OK if error is None else status_of(error) if isinstance(error, Exception) else CANCELLED
        self.metrics.count_request(protocol, status, seconds)
        self.traffic.count(status, seconds, error)

    def submit(self, request: PendingRequest) -> asyncio.Future[ScoredRequest]:
        """Queue `request` for scoring, or raise a 503 `Refusal` if its queue is full."""
        request.is_large |= request.size > LARGE_BYTES
        return (self._large_queue if request.is_large else self._small_queue).submit(request)

    async def score(self, request: PendingRequest) -> ScoredRequest:
        """Submit `request`, and return its scores.

        A replayed request that must wait for events does so outside the queue, where it holds up no other.
        """
        try:
            return await self.submit(request)
        except _IsLarge:
            request.is_large = True
            return await self.score(request)
        except StateIsBehind as behind:
            if self._deferred_bytes + request.size > MAX_BYTES:
                raise overloaded() from None
            self._deferred_bytes += request.size
            request.may_defer = False
            try:
                await asyncio.to_thread(behind.wait)
            finally:
                self._deferred_bytes -= request.size
        return await self.submit(request)

    def log_server_error(self, error: Exception) -> None:
        """Log `error` with its traceback if it is the server's fault. A client's error is not logged."""
        if status_of(error) == 500:
            log.error("A request failed.", exc_info=error)

    def no_model(self) -> Refusal:
        """Return the refusal of a request that comes before the first `swap`."""
        return Refusal(503, f"{self._config.name} has no version to serve yet. The page at / says why.")

    def _current(self) -> tuple[LoadedModels, Rollout | None]:
        if not (serving := self._serving):
            raise self.no_model()
        return serving

    def _score_batch(self, requests: Sequence[PendingRequest]) -> list[ScoredRequest | Exception]:
        loaded, rollout = self._current()
        routed = [self._decode_and_route(request, loaded, rollout) for request in requests]
        jobs = [job for job in routed if isinstance(job, _Job)]
        canary_failures = []
        if rollout:
            self._score_with(rollout.challenger, jobs)
            canary_failures = [
                (job, job.result)
                for job in jobs
                if job.is_canary
                and isinstance(job.result, Exception)
                and not isinstance(job.result, StateIsBehind | _IsLarge)
            ]
            for job, _ in canary_failures:  # the client never sees a canary fail
                job.model = loaded.champion
        self._score_with(loaded.champion, jobs)
        for job in jobs:
            if isinstance(job.result, np.ndarray) and job.encoded:
                role = "champion" if job.model is loaded.champion else "challenger"
                self.request_log.add(job.id, role, job.model, job.encoded, job.result, job.draw)
                # Left out are a canary request that fell back, and one that named the challenger's version.
                if rollout and (job.model is rollout.challenger) == job.is_canary:
                    is_busy = self._small_queue.is_backed_up
                    rollout.after_scoring(job.encoded.rows, job.id, job.is_canary, is_busy)
        for job, error in canary_failures:
            if rollout and isinstance(job.result, np.ndarray):  # otherwise the request was at fault
                rollout.record_failure(error, job.request.rows)
        return [_outcome(job) if isinstance(job, _Job) else job for job in routed]

    def _decode_and_route(
        self, pending: PendingRequest, loaded: LoadedModels, rollout: Rollout | None
    ) -> _Job | Exception:
        try:
            model, request = loaded.find(pending.model_name, pending.model_version), pending.decode()
            request_id = request.id or pending.id or f"{self._id_prefix}-{next(self._id_numbers)}"
            job = _Job(request, request_id, model, pending)
            if rollout and pending.model_version is None:
                job.draw = rollout.draw(pending.routing_key, request.rows, request_id)
                job.model = rollout.challenger if job.is_canary else model
            return job
        except Exception as error:
            return error

    def _score_with(self, model: ServedModel, jobs: Sequence[_Job]) -> None:
        """Score the jobs that are routed to `model`. Each is encoded alone, so a bad one fails alone."""
        batch = []
        for job in jobs:
            if job.model is model:
                try:
                    model.check_outputs(
                        job.request.outputs.keys() - ({INDICES, KEYS} if job.request.top_k else set())
                    )
                    job.encoded = model.encode(_candidates(job), job.pending.may_defer)
                    batch.append((job, job.encoded))
                except Exception as error:
                    job.result = error
        if batch:
            self._run_model(model, batch)

    def _run_model(self, model: ServedModel, batch: Sequence[tuple[_Job, EncodedRequest]]) -> None:
        """Run the model once. If that fails, run it on each request alone, to find the one at fault."""
        try:
            scores, start = model.score([encoded for _, encoded in batch]), 0
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].result = error
            else:
                for pair in batch:
                    self._run_model(model, [pair])
            return
        self.metrics.observe("batch_requests", len(batch))
        self.metrics.observe("batch_rows", len(scores))
        for job, encoded in batch:
            job.result = scores[start : (start := start + encoded.request.rows)]


def _candidates(job: _Job) -> Any:
    """Return the rows to score: the request's own, or the best of the catalogue that it asks for."""
    rows, k = job.request.rows, job.request.top_k
    catalogue = job.model.bundle.catalogues.find(rows) if k else None
    job.key = catalogue.key if catalogue else None
    if not (k and catalogue):
        return rows
    if not job.pending.is_large:
        raise _IsLarge
    return job.model.best_of(catalogue, k, job.pending.may_defer)


def _outcome(job: _Job) -> ScoredRequest | Exception:
    assert job.result is not None
    if isinstance(job.result, Exception):
        return job.result
    signature, k = job.model.bundle.signature, job.request.top_k
    if k and job.encoded:
        outputs = best_outputs(signature, job.result, k, job.encoded.rows[job.key] if job.key else None)
    else:
        outputs = signature.by_name(job.result)
    names = (INDICES, KEYS, *(job.request.outputs or outputs))  # the rows' names come even if not asked for
    scores = {name: outputs[name] for name in names if name in outputs}
    return ScoredRequest(scores, job.model.name, job.model.version, job.id, job.request)
