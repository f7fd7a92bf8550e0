"""Named CUDA streams, on which work that nothing yet waits for runs beside the rest of a training step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_URGENT = ("step", "loader")  # the others fill their gaps. A loader that did so would be late
# Each lane with work under way, and the tensors that this work reads. They are held until the lane is joined,
# since the allocator would give their memory to the main stream's next kernel.
_open: ContextVar[dict[torch.cuda.Stream, list[object]] | None] = ContextVar("open lanes", default=None)


@cache
def stream(device: torch.device, lane: str) -> torch.cuda.Stream:
    """Made once, since torch hands out 32 streams in turn, and two lanes must never be the same one."""
    return torch.cuda.Stream(device, priority=-1 if lane in _URGENT else 0)


@contextmanager
def overlapping() -> Iterator[None]:
    """Until this ends, lanes are joined only on request. Backward runs in this thread, and so sees that."""
    lanes: dict[torch.cuda.Stream, list[object]] = {}
    token = _open.set(lanes)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _open.reset(token)
        for side in lanes:
            torch.cuda.current_stream(side.device).wait_stream(side)


def is_overlapping() -> bool:
    return _open.get() is not None


@contextmanager
def beside(lane: str, first: Tensor, *others: object) -> Iterator[None]:
    """Run the block on a lane, after all that is queued here. Name every tensor that it takes from outside.

    On a CPU, or outside `overlapping`, it simply runs.
    """
    if (lanes := _open.get()) is None or not first.is_cuda:
        yield
        return
    side = stream(first.device, lane)
    side.wait_stream(torch.cuda.current_stream(first.device))
    lanes.setdefault(side, []).append((first, others))
    with torch.cuda.stream(side):
        yield


def join(lane: str, device: torch.device) -> None:
    """What is queued here from now on comes after the lane's work."""
    if (lanes := _open.get()) and (side := stream(device, lane)) in lanes:
        torch.cuda.current_stream(device).wait_stream(side)
        del lanes[side]
