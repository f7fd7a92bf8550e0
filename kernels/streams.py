"""Named CUDA streams, for work that can overlap with the rest of a training step.

Within a step, `fork` and `join` move work to a side stream and back, inside `overlapping`. `SideStream` is
for work that goes on across steps. On a CPU, all of these simply run the work at once.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# These streams get a high priority, since a step waits for their work. The other streams fill the gaps.
_HIGH_PRIORITY = ("step", "sort", "loader", "fetch", "write back")
# Each forked stream, and the tensors that its work reads. The tensors are held until the stream is joined,
# since the allocator would otherwise give their memory to the main stream's next kernel.
_forked: ContextVar[dict[torch.cuda.Stream, list[object]] | None] = ContextVar("forked", default=None)


@cache
def stream(device: torch.device, name: str) -> torch.cuda.Stream:
    """The stream of this name on a device.

    Each is made once, since torch hands out 32 streams in turn, and two names must never share one.
    """
    return torch.cuda.Stream(device, priority=-1 if name in _HIGH_PRIORITY else 0)


class Event(NamedTuple):
    """A point in a stream's work. On a CPU it holds None, and has always been reached."""

    event: torch.cuda.Event | None

    def synchronize(self) -> None:
        """Block the calling thread until the stream has reached this point."""
        if self.event:
            self.event.synchronize()


class SideStream(NamedTuple):
    """A stream for work that goes on across steps. Without a name it is the current stream."""

    device: torch.device
    name: str | None

    @contextmanager
    def after(self, *events: Event) -> Iterator[None]:
        """Queue the block's work on this stream, to start once all `events` have been reached."""
        with torch.cuda.stream(own) if (own := self._stream()) else nullcontext():
            for (event,) in events:
                if event:
                    event.wait()
            yield

    def record(self) -> Event:
        """Record an event after all the work that is queued on this stream."""
        return Event(own.record_event() if (own := self._stream()) else None)

    def keep_alive(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, whose memory is now not reused until this stream has finished with it."""
        if own := self._stream():
            tensor.record_stream(own)
        return tensor

    def _stream(self) -> torch.cuda.Stream | None:
        if self.device.type != "cuda":
            return None
        return stream(self.device, self.name) if self.name else torch.cuda.current_stream(self.device)


@contextmanager
def overlapping() -> Iterator[None]:
    """Let `fork` use side streams within the block, and join them all at its end.

    Backward is made to run in the calling thread, so that it sees this context too.
    """
    forked: dict[torch.cuda.Stream, list[object]] = {}
    token = _forked.set(forked)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forked.reset(token)
        for side in forked:
            torch.cuda.current_stream(side.device).wait_stream(side)


def is_overlapping() -> bool:
    """Whether the caller is inside `overlapping`."""
    return _forked.get() is not None


def fork(name: str, first: Tensor, *others: object) -> AbstractContextManager[object]:
    """Queue the block's work on the named stream, to start after all that the current stream has queued.

    Pass every tensor that the block takes from outside, so that it is kept alive until the join. On a CPU, or
    outside `overlapping`, the block simply runs.
    """
    if (forked := _forked.get()) is None or not first.is_cuda:
        return nullcontext()
    side = stream(first.device, name)
    side.wait_stream(torch.cuda.current_stream(first.device))
    forked.setdefault(side, []).append((first, others))
    return torch.cuda.stream(side)


def join(name: str, device: torch.device) -> None:
    """Make the current stream wait for the work that was forked to the named stream."""
    if (forked := _forked.get()) and (side := stream(device, name)) in forked:
        torch.cuda.current_stream(device).wait_stream(side)
        del forked[side]
