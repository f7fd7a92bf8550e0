"""A command under torchrun. Rank 0 runs it, and posts each training as a job. The others wait for jobs.

Each trains in a child process, as on one machine, so a job's end frees its GPU and a failure is retried.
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
from ctrflow.training.distributed.child import Child
from ctrflow.training.distributed.job import Failure, Job, Rank

POLL_SECONDS, SILENT_SECONDS = 0.2, 60
# The store outlives a restart, so one key holds the latest news, and every name in it is new.
_NEWS, _IDLE, _DONE, _FAILED = "ctrflow/news", "idle", "done", "failed"


@dataclass
class World:
    store: dist.Store
    rank: int
    processes: int
    _beats: dict[int, str] = field(default_factory=dict)  # of the others, at the last look
    _next_look: float = 0.0

    @property
    def machines(self) -> int:
        return int(os.environ["GROUP_WORLD_SIZE"])

    def seat(self, job: Job, name: str) -> Rank:
        local_rank, neighbours = (int(os.environ[key]) for key in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        return Rank(
            job=job, rank=self.rank, local_rank=local_rank, threads=max(cores() // neighbours, 1), name=name
        )

    @contextmanager
    def posting(self, job: Job) -> Iterator[str]:
        self.store.set(name := f"ctrflow/{uuid.uuid4().hex}", job.model_dump_json())
        self.store.set(_NEWS, name)
        try:
            yield name
        finally:
            self.store.set(_NEWS, _IDLE)

    def failures(self, name: str) -> list[Failure]:
        """Of the other processes. One that torchrun has lost would not come back for a retry."""
        now = time.monotonic()
        if now >= self._next_look:
            beats = {rank: self._read(f"ctrflow/beat/{rank}") for rank in range(1, self.processes)}
            if lost := [rank for rank, beat in beats.items() if beat == self._beats.get(rank)]:
                text = (
                    f"Rank {lost[0]} has been silent for {SILENT_SECONDS} s. Start torchrun again to resume."
                )
                return [Failure(kind="other", text=text)]
            self._beats.update(beats)
            self._next_look = now + SILENT_SECONDS
        if not self._read(f"{name}/failed"):
            return []
        found = (self._read(f"{name}/failed/{rank}") for rank in range(self.processes))
        return [Failure.model_validate_json(text) for text in found if text]

    def follow(self) -> None:
        stale = new_data = self._read(_NEWS)
        while new_data != _DONE:
            if new_data.startswith(_FAILED) and new_data != stale:
                raise CtrflowError("Rank 0 has failed, and its output says why.")
            if new_data.startswith("ctrflow/"):
                self._take_part(new_data)
            self._beat()
            new_data = self._read(_NEWS)

    def _take_part(self, name: str) -> None:
        child, failure = (
            Child(self.seat(Job.model_validate_json(self._read(name)), name), SimpleQueue()),
            None,
        )
        try:
            while self._read(_NEWS) == name:
                if not failure and (failure := child.failure()):
                    self.store.set(f"{name}/failed/{self.rank}", failure.model_dump_json())
                    self.store.set(f"{name}/failed", "yes")
                self._beat()
        finally:
            child.end()

    def _beat(self) -> None:
        self.store.set(f"ctrflow/beat/{self.rank}", uuid.uuid4().hex)
        time.sleep(POLL_SECONDS)

    def _read(self, key: str) -> str:
        return self.store.get(key).decode() if self.store.check([key]) else ""


_leading: list[World] = []


def world() -> World | None:
    """If this is rank 0 of a command under torchrun."""
    return _leading[0] if _leading else None


def lead_or_follow(command: Callable[[], None]) -> None:
    own = World(*next(dist.rendezvous("env://")))
    if own.rank:
        return own.follow()
    _leading.append(own)
    new_data = f"{_FAILED} {uuid.uuid4().hex}"
    try:
        command()
        new_data = _DONE
    finally:
        _leading.clear()
        own.store.set(_NEWS, new_data)
