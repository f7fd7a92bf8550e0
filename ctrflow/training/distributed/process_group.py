"""The processes that train one model together. Every one must make the same calls in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]  # under NCCL it makes the stream wait, and not the host


@dataclass(frozen=True)
class ProcessGroup:
    """Tensors in host memory always go through Gloo."""

    rank: int = 0
    count: int = 1
    backend: Literal["nccl", "gloo"] | None = None  # None is one process, without torch.distributed

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def start_sum(self, tensor: Tensor) -> Wait:
        """In place."""
        return dist.all_reduce(tensor, async_op=True).wait if self.backend else lambda: None

    def sum(self, tensor: Tensor) -> Tensor:
        self.start_sum(tensor)()
        return tensor

    def start_exchange(
        self, sent: Tensor, sent_sizes: Sequence[int], received_sizes: Sequence[int]
    ) -> tuple[Tensor, Wait]:
        """All to all. Both tensors are flat, with a part for each process."""
        received = sent.new_empty(sum(received_sizes))
        work = dist.all_to_all_single(received, sent, list(received_sizes), list(sent_sizes), async_op=True)
        return received, work.wait

    def copy_leaders(self, tensor: Tensor) -> None:
        if self.backend and tensor.numel():
            dist.broadcast(
                leaders := tensor.to("cpu", memory_format=torch.contiguous_format, copy=True), src=0
            )
            if not torch.equal(leaders, tensor.cpu()):  # a constant may be a view that cannot be written
                tensor.copy_(leaders)

    def of_each(self, tensor: Tensor) -> Tensor:
        """[...] -> [processes, ...]"""
        if not self.backend:
            return tensor[None]
        copies = tensor.new_empty(self.count, *tensor.shape)
        dist.all_gather(list(copies.unbind()), tensor.contiguous())
        return copies

    def gather(self, tensor: Tensor) -> list[Tensor] | None:
        """Each process's, for the leader alone."""
        copies = [torch.empty_like(tensor) for _ in range(self.count)] if self.leads else None
        dist.gather(tensor, copies, dst=0)
        return copies

    def all(self, holds: bool) -> bool:
        """Also a barrier."""
        return bool(self.of_each(torch.tensor([int(holds)])).all())

    def texts(self, text: str) -> list[str]:
        """Each process's. Torch's own calls for objects would use pickle."""
        own = torch.tensor(list(text.encode()), dtype=torch.uint8)
        sizes = self.of_each(torch.tensor([len(own)])).flatten().tolist()
        padded = self.of_each(torch.cat([own, own.new_zeros(max(sizes) + 1 - len(own))]))
        return [row[:size].numpy().tobytes().decode() for row, size in zip(padded, sizes, strict=True)]


ALONE = ProcessGroup()
