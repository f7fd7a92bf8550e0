"""Running a job in processes of its own. When one fails the rest are ended, so none waits for it."""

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
from ctrflow.training.distributed import torchrun
from ctrflow.training.distributed.child import Child
from ctrflow.training.distributed.job import Failure, Job, Message, Rank
from ctrflow.training.loop.trainer import DivergedError, Watch

log = logging.getLogger(__name__)

CAUSE_SECONDS = 2.0  # that a process which was cut off waits for the news of why
_ERRORS = {"input": InputError, "diverged": DivergedError, "other": CtrflowError}


def run_in_processes(job: Job, watch: Watch | None) -> None:
    """A process that was killed or cut off raises TransientError, so that a flow resumes the job."""
    messages, children = SimpleQueue[Message](), []
    with ExitStack() as stack:
        if world := torchrun.world():
            seats = [world.seat(job, stack.enter_context(world.posting(job)))]
        else:
            meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrflow-"))) / "meeting"
            threads = max(torch.get_num_threads() // (count := len(job.plan.processes)), 1)
            seats = [
                Rank(job=job, rank=n, local_rank=n, threads=threads, meeting=meeting) for n in range(count)
            ]
        for seat in seats:
            children.append(Child(seat, messages))
            stack.callback(children[-1].end)

        def failures() -> list[Failure]:
            own = [failure for child in children if (failure := child.failure())]
            return own + (world.failures(seats[0].name) if world else [])

        while not (failures() or all(child.has_ended() for child in children)):
            _pass_on(messages, watch)
        _pass_on(messages, watch)
        if failures():
            cause = _cause(failures)
            raise _ERRORS.get(cause.kind, TransientError)(cause.text)


def _pass_on(messages: SimpleQueue[Message], watch: Watch | None) -> None:
    """Until there has been none for a moment."""
    with suppress(Empty):
        while message := messages.get(timeout=0.05):
            if message.log:
                log.log(message.log[0], "%s", message.log[1])
            if message.history and watch:
                watch(message.history)


def _cause(failures: Callable[[], Sequence[Failure]]) -> Failure:
    order, deadline = get_args(Failure.model_fields["kind"].annotation), time.monotonic() + CAUSE_SECONDS
    while (first := min(failures(), key=lambda failure: order.index(failure.kind))).kind == "cut off":
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return first
