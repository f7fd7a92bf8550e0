"""Running a job in worker processes. When one worker fails the rest are killed, so that none waits for it.

torch's two launchers were tried, and do not fit a library that is called from a user's program.
`torch.distributed.elastic` replaces the caller's handler of Ctrl-C, leaves its workers running after
`kill -9` of the caller, and takes 30 s to end a worker that is stuck. `torch.multiprocessing.spawn` pickles
its arguments and runs the caller's script again, so `ctrflow.run` would fail in a script with no main guard.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import get_args

import torch

from ctrflow.errors import CtrflowError, InputError, TransientError
from ctrflow.progress import Advance
from ctrflow.training.distributed import torchrun
from ctrflow.training.distributed.child import WorkerProcess
from ctrflow.training.distributed.job import Failure, FailureKind, Job, Message, Rank
from ctrflow.training.loop.row_count import training_progress
from ctrflow.training.loop.trainer import DivergedError, Watch

log = logging.getLogger(__name__)

CAUSE_SECONDS = 2.0  # how long to wait for the true cause, once a worker has only reported a lost connection
_ERRORS = {"input": InputError, "diverged": DivergedError, "other": CtrflowError}


def run_in_processes(job: Job, watch: Watch | None) -> None:
    """Train `job` in the workers that its plan asks for, and return when all have finished.

    `watch` is called in this process after each validation, and can end the job by raising. A worker that was
    killed or disconnected raises `TransientError`, so that a flow resumes the job from its checkpoint.
    """
    messages, workers = SimpleQueue[Message](), []
    with ExitStack() as stack:
        if world := torchrun.world():  # each other rank of torchrun starts its own worker
            ranks = [world.rank_in(job, stack.enter_context(world.publishing(job)))]
        else:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrflow-"))) / "store"
            threads = max(torch.get_num_threads() // (count := len(job.plan.processes)), 1)
            ranks = [
                Rank(job=job, global_rank=n, local_rank=n, threads=threads, store_file=store)
                for n in range(count)
            ]
        for rank in ranks:
            workers.append(WorkerProcess(rank, messages))
            stack.callback(workers[-1].kill)

        def failures() -> list[Failure]:
            local = [failure for worker in workers if (failure := worker.failure())]
            return local + (world.failures(ranks[0].job_key) if world else [])

        show_rows = _showing_rows(stack)
        while not (failures() or all(worker.has_ended() for worker in workers)):
            _relay(messages, watch, show_rows)
        _relay(messages, watch, show_rows)
        if failures():
            cause = _root_cause(failures)
            raise _ERRORS.get(cause.kind, TransientError)(cause.text)


def _showing_rows(stack: ExitStack) -> Callable[[int, int], None]:
    """A function that shows the leader's rows as this process's progress, from its first call on.

    The progress ends when `stack` is closed.
    """
    advance: Advance | None = None
    shown = 0

    def show(done: int, total: int) -> None:
        nonlocal advance, shown
        if advance:
            advance(done - shown)
        else:
            advance = stack.enter_context(training_progress(done, total))
        shown = done

    return show


def _relay(
    messages: SimpleQueue[Message], watch: Watch | None, show_rows: Callable[[int, int], None]
) -> None:
    """Pass the workers' messages to the log, `watch` and `show_rows`, until none has come for a moment."""
    with suppress(Empty):
        while message := messages.get(timeout=0.05):
            if message.log:
                log.log(message.log[0], "%s", message.log[1])
            if message.history and watch:
                watch(message.history)
            if message.rows:
                show_rows(*message.rows)


def _root_cause(failures: Callable[[], Sequence[Failure]]) -> Failure:
    """Pick the failure that explains the others. It may be reported a little after its effects."""
    order, deadline = get_args(FailureKind), time.monotonic() + CAUSE_SECONDS
    while (first := min(failures(), key=lambda failure: order.index(failure.kind))).kind == "disconnected":
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return first
