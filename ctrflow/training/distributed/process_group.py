"""Collective operations among the workers of one job. All must make the same calls in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

# Waits for an operation that was started. Under NCCL it makes the CUDA stream wait, and not the host.
Wait = Callable[[], object]


@dataclass(frozen=True)
class ProcessGroup:
    """The `count` workers of a job, as the worker `rank` sees them. Host tensors always go through Gloo."""

    rank: int = 0
    count: int = 1
    backend: Literal["nccl", "gloo"] | None = None  # None means one process, without torch.distributed

    @property
    def leads(self) -> bool:
        """Whether this worker is rank 0, the leader, which logs and writes what all workers share."""
        return self.rank == 0

    def start_sum(self, tensor: Tensor) -> Wait:
        """Start to sum `tensor` over all workers, in place (an all-reduce)."""
        return dist.all_reduce(tensor, async_op=True).wait if self.backend else lambda: None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all workers, in place, and return it."""
        self.start_sum(tensor)()
        return tensor

    def start_exchange(
        self, sent: Tensor, sent_sizes: Sequence[int], received_sizes: Sequence[int]
    ) -> tuple[Tensor, Wait]:
        """Start an all-to-all, and return the tensor that it fills. This needs a backend.

        Both tensors are flat, with one slice for each rank in order. The sizes count those slices' elements.
        """
        received = sent.new_empty(sum(received_sizes))
        work = dist.all_to_all_single(received, sent, list(received_sizes), list(sent_sizes), async_op=True)
        return received, work.wait

    def copy_leaders(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the leader's values (a broadcast)."""
        if self.backend and tensor.numel():
            dist.broadcast(
                leaders := tensor.to("cpu", memory_format=torch.contiguous_format, copy=True), src=0
            )
            if not torch.equal(leaders, tensor.cpu()):  # a constant may be a view that cannot be written
                tensor.copy_(leaders)

    def of_each(self, tensor: Tensor) -> Tensor:
        """Stack every worker's `tensor`, from [...] to [count, ...] (an all-gather)."""
        if not self.backend:
            return tensor[None]
        copies = tensor.new_empty(self.count, *tensor.shape)
        dist.all_gather(list(copies.unbind()), tensor.contiguous())
        return copies

    def gather(self, tensor: Tensor) -> list[Tensor] | None:
        """Give the leader every worker's `tensor`, by rank, and the others None. This needs a backend."""
        copies = [torch.empty_like(tensor) for _ in range(self.count)] if self.leads else None
        dist.gather(tensor, copies, dst=0)
        return copies

    def all(self, holds: bool) -> bool:
        """Whether `holds` is true on every worker. The call is also a barrier."""
        return bool(self.of_each(torch.tensor([int(holds)])).all())

    def texts(self, text: str) -> list[str]:
        """Return every worker's `text`, by rank. torch's `all_gather_object` would use pickle."""
        own = torch.tensor(list(text.encode()), dtype=torch.uint8)
        sizes = self.of_each(torch.tensor([len(own)])).flatten().tolist()
        padded = self.of_each(torch.cat([own, own.new_zeros(max(sizes) + 1 - len(own))]))
        return [row[:size].numpy().tobytes().decode() for row, size in zip(padded, sizes, strict=True)]


ALONE = ProcessGroup()  # the group of a training in one process
