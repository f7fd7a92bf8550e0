"""What a worker does with requests, whichever protocol brought them: queue, route, score and log."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from ctrflow.serving.observability.metrics import Metrics
from ctrflow.serving.observability.request_log import RequestLog
from ctrflow.serving.protocol.limits import Refusal, status_of
from ctrflow.serving.protocol.requests import DecodedRequest, PendingRequest, ScoredRequest
from ctrflow.serving.rollout.rollout import Rollout
from ctrflow.serving.runtime.batching import BatchQueue
from ctrflow.serving.runtime.commands import ModelSet, WorkerConfig
from ctrflow.serving.runtime.loaded_models import Encoded, LoadedModels, ServedModel
from ctrflow.serving.settings import TOKEN

log = logging.getLogger(__name__)

BULK_BYTES = 1 << 20  # larger requests have their own lane, so that small ones do not wait behind them


@dataclass(slots=True)
class _Job:
    asked: DecodedRequest
    id: str
    model: ServedModel
    is_canary: bool = False
    encoded: Encoded | None = None
    result: np.ndarray | Exception | None = None


class Service:
    def __init__(self, start: WorkerConfig) -> None:
        self._start, self.settings, self.is_ready = start, start.settings, True
        self.metrics = Metrics(start.counters, start.slot)
        self.metrics.set("queue_requests", 0)  # of a worker that died in this slot
        self.log = RequestLog(self.settings, self.metrics)
        self._serving: tuple[LoadedModels, Rollout | None] | None = None
        self._small, self._bulk = (
            BatchQueue(self._work, self.settings.max_wait / 1000, self.metrics) for _ in "ab"
        )
        self._prefix, self._numbers = secrets.token_hex(8), count()

    @property
    def loaded(self) -> LoadedModels:
        assert self._serving
        return self._serving[0]

    @property
    def withdrawal(self) -> str | None:
        return self._serving[1].withdrawal if self._serving and self._serving[1] else None

    def load(self, model_set: ModelSet) -> LoadedModels:
        """Load the models of `model_set`, reusing those that are being served."""
        start, opened = self._start, {m.release: m for m in (self.loaded.models if self._serving else ())}
        releases = filter(None, [model_set.champion, model_set.challenger])
        champion, *others = (
            opened.get(r) or ServedModel(r, self.settings, start.counters, start.slot) for r in releases
        )
        return LoadedModels(champion, *others)

    def swap(self, loaded: LoadedModels) -> None:
        trial = (
            Rollout(loaded.champion, loaded.challenger, self.settings, self.metrics, self.log)
            if loaded.challenger
            else None
        )
        self._serving = loaded, trial

    def check_access(self, authorization: str | None) -> None:
        if token := self.settings.token:
            scheme, _, given = (authorization or "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
                raise Refusal(401, f'Send the header "Authorization: Bearer" with the server\'s {TOKEN}.')

    def answer(self, call: PendingRequest) -> asyncio.Future[ScoredRequest]:
        return (self._bulk if call.size > BULK_BYTES else self._small).submit(call)

    def report(self, error: Exception) -> None:
        if status_of(error) == 500:
            log.error("A request failed.", exc_info=error)

    def _work(self, calls: Sequence[PendingRequest]) -> list[ScoredRequest | Exception]:
        assert self._serving
        loaded, trial = self._serving
        opened = [self._open(call, loaded, trial) for call in calls]
        jobs = [job for job in opened if isinstance(job, _Job)]
        failures = []
        if trial:
            self._score(trial.challenger, jobs)
            failures = [(j, j.result) for j in jobs if j.is_canary and isinstance(j.result, Exception)]
            for job, _ in failures:  # the client never sees a canary fail
                job.model = loaded.champion
        self._score(loaded.champion, jobs)
        for job in jobs:
            if isinstance(job.result, np.ndarray) and job.encoded:
                role = "champion" if job.model is loaded.champion else "challenger"
                self.log.add(job.id, role, job.model, job.encoded, job.result)
                if trial and (job.model is loaded.champion) != job.is_canary:
                    trial.follow(job.asked.rows, job.id, job.is_canary, self._small.is_backed_up)
        for job, error in failures:
            if trial and isinstance(job.result, np.ndarray):  # otherwise the request was at fault
                trial.record_failure(error, job.asked.rows)
        return [_answer(job) if isinstance(job, _Job) else job for job in opened]

    def _open(self, call: PendingRequest, loaded: LoadedModels, trial: Rollout | None) -> _Job | Exception:
        try:
            model, asked = loaded.find(call.name, call.version), call.decode()
            job = _Job(asked, asked.id or call.id or f"{self._prefix}-{next(self._numbers)}", model)
            if trial and call.version is None and trial.takes(call.key, asked.rows, job.id):
                job.model, job.is_canary = trial.challenger, True
            return job
        except Exception as error:
            return error

    def _score(self, model: ServedModel, jobs: Sequence[_Job]) -> None:
        """Those of the jobs that are this model's. Each is encoded alone, so a bad one fails alone."""
        good = []
        for job in jobs:
            if job.model is model:
                try:
                    job.encoded = model.encode(job.asked.rows)
                    good.append((job, job.encoded))
                except Exception as error:
                    job.result = error
        if good:
            self._run(model, good)

    def _run(self, model: ServedModel, batch: Sequence[tuple[_Job, Encoded]]) -> None:
        try:
            scores, start = model.score([encoded for _, encoded in batch]), 0
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].result = error
            else:
                for pair in batch:
                    self._run(model, [pair])
            return
        self.metrics.observe("batch_requests", len(batch))
        self.metrics.observe("batch_rows", len(scores))
        for job, encoded in batch:
            job.result = scores[start : (start := start + encoded.request.rows)]


def _answer(job: _Job) -> ScoredRequest | Exception:
    assert job.result is not None
    if isinstance(job.result, Exception):
        return job.result
    return ScoredRequest(job.result, job.model.name, job.model.version, job.id, job.asked.wants_binary)
