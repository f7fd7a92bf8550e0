"""Running a command under torchrun, which starts it once for each rank, on one machine or several.

Only rank 0 runs the command. It publishes each training as a job in torchrun's key-value store, and the other
ranks wait for jobs. Every rank trains in a child process, as on one machine, so the end of a job frees the
GPU and a failed job can be tried again.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch.distributed as dist

from ctrflow.errors import CtrflowError
from ctrflow.threads import cores
from ctrflow.training.distributed.child import WorkerProcess
from ctrflow.training.distributed.job import Failure, Job, Rank

POLL_SECONDS = 0.2
SILENT_SECONDS = 60  # a rank that sends no heartbeat for this long is lost
# This key holds what rank 0 is doing: the key of a job, or one of the three words below. The store outlives a
# restart by torchrun, so the key of each job, and each report of a failure, has a random part.
_STATUS = "ctrflow/status"
_IDLE, _DONE, _FAILED = "idle", "done", "failed"
_JOB = "ctrflow/job/"  # starts the key of each job


@dataclass
class World:
    """All the ranks that torchrun started, as the rank `rank` of `processes` sees them."""

    store: dist.Store
    rank: int
    processes: int
    _heartbeats: dict[int, str] = field(default_factory=dict)  # of the other ranks, at the last check
    _next_check: float = 0.0

    @property
    def machines(self) -> int:
        """The number of machines that the ranks are on."""
        return int(os.environ["GROUP_WORLD_SIZE"])

    def rank_in(self, job: Job, job_key: str) -> Rank:
        """The place of this rank's worker in a published job."""
        local_rank, on_this_machine = (int(os.environ[key]) for key in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        threads = max(cores() // on_this_machine, 1)
        return Rank(job=job, global_rank=self.rank, local_rank=local_rank, threads=threads, job_key=job_key)

    @contextmanager
    def publishing(self, job: Job) -> Iterator[str]:
        """On rank 0, have the other ranks work on `job` for the length of the block. Yields the job's key."""
        self.store.set(job_key := f"{_JOB}{uuid.uuid4().hex}", job.model_dump_json())
        self.store.set(_STATUS, job_key)
        try:
            yield job_key
        finally:
            self.store.set(_STATUS, _IDLE)

    def failures(self, job_key: str) -> list[Failure]:
        """On rank 0, the failures of the other ranks' workers in this job.

        A silent rank is a failure that is not retried, since that rank would not come back for the retry.
        """
        now = time.monotonic()
        if now >= self._next_check:
            beats = {rank: self._read(f"ctrflow/heartbeat/{rank}") for rank in range(1, self.processes)}
            if lost := [rank for rank, beat in beats.items() if beat == self._heartbeats.get(rank)]:
                text = (
                    f"Rank {lost[0]} has been silent for {SILENT_SECONDS} s. Start torchrun again to resume."
                )
                return [Failure(kind="other", text=text)]
            self._heartbeats.update(beats)
            self._next_check = now + SILENT_SECONDS
        if not self._read(f"{job_key}/failed"):
            return []
        found = (self._read(f"{job_key}/failed/{rank}") for rank in range(self.processes))
        return [Failure.model_validate_json(text) for text in found if text]

    def follow(self) -> None:
        """On any other rank, work on each job that rank 0 publishes, until rank 0 has finished or failed."""
        at_start = status = self._read(_STATUS)
        while status != _DONE:
            if status.startswith(_FAILED) and status != at_start:
                raise CtrflowError("Rank 0 has failed, and its output says why.")
            if status.startswith(_JOB):
                self._work_on(status)
            self.heartbeat()
            status = self._read(_STATUS)

    def heartbeat(self) -> None:
        """Show rank 0 that this rank is alive, and pause for `POLL_SECONDS`."""
        self.store.set(f"ctrflow/heartbeat/{self.rank}", uuid.uuid4().hex)
        time.sleep(POLL_SECONDS)

    def _work_on(self, job_key: str) -> None:
        """Run this rank's worker, and report its failure, until rank 0 takes the job back."""
        job, failure = Job.model_validate_json(self._read(job_key)), None
        worker = WorkerProcess(self.rank_in(job, job_key), SimpleQueue())
        try:
            while self._read(_STATUS) == job_key:
                if not failure and (failure := worker.failure()):
                    self.store.set(f"{job_key}/failed/{self.rank}", failure.model_dump_json())
                    self.store.set(f"{job_key}/failed", "yes")
                self.heartbeat()
        finally:
            worker.kill()

    def _read(self, key: str) -> str:
        """The key's value, or an empty string. The store's own `get` would wait for a missing key."""
        return self.store.get(key).decode() if self.store.check([key]) else ""


_leading: list[World] = []


def world() -> World | None:
    """The ranks of torchrun if this process is rank 0 inside `lead_or_follow`, and otherwise None."""
    return _leading[0] if _leading else None


def lead_or_follow(command: Callable[[], None]) -> None:
    """Run `command` on rank 0. On the other ranks, take part in its trainings until it has ended."""
    joined = World(*next(dist.rendezvous("env://")))
    if joined.rank:
        return joined.follow()
    _leading.append(joined)
    status = f"{_FAILED} {uuid.uuid4().hex}"
    try:
        command()
        status = _DONE
    finally:
        _leading.clear()
        joined.store.set(_STATUS, status)
