"""Named CUDA streams, on which work that nothing yet waits for runs beside the rest of a training step."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_URGENT = ("step", "loader", "fetch", "write back")  # others fill their gaps. These would be late if they did
# Each lane with work under way, and the tensors that this work reads. They are held until the lane is joined,
# since the allocator would give their memory to the main stream's next kernel.
_open: ContextVar[dict[torch.cuda.Stream, list[object]] | None] = ContextVar("open lanes", default=None)


@cache
def stream(device: torch.device, lane: str) -> torch.cuda.Stream:
    """Made once, since torch hands out 32 streams in turn, and two lanes must never be the same one."""
    return torch.cuda.Stream(device, priority=-1 if lane in _URGENT else 0)


class Event(NamedTuple):
    """A point in a lane's work."""

    event: torch.cuda.Event | None

    def synchronize(self) -> None:
        if self.event:
            self.event.synchronize()


class SideStream(NamedTuple):
    """For work that goes on across steps. Without a name it is the current stream. A CPU has none."""

    device: torch.device
    name: str | None

    @contextmanager
    def after(self, *marks: Event) -> Iterator[None]:
        with torch.cuda.stream(own) if (own := self._stream()) else nullcontext():
            for (event,) in marks:
                if event:
                    event.wait()
            yield

    def mark(self) -> Event:
        return Event(own.record_event() if (own := self._stream()) else None)

    def holding(self, tensor: Tensor) -> Tensor:
        """Its memory is not reused until this lane has done what is queued by the time it is dropped."""
        if own := self._stream():
            tensor.record_stream(own)
        return tensor

    def _stream(self) -> torch.cuda.Stream | None:
        if self.device.type != "cuda":
            return None
        return stream(self.device, self.name) if self.name else torch.cuda.current_stream(self.device)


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
