"""Exchanging the embeddings of sequences' items among the processes that train sharded tables.

A pooled lookup sends one embedding for each row, but a sequence sends one for each item, and their number
varies. A CUDA graph needs exchanges of a fixed size, so items travel in *slots*. Each pair of processes has
equally many. One more set of slots, which is not sent, holds the items of the replicated tables. So there are
`processes + 1` sets, and the nth slot of set s has the number `n * sets + s`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading.batches import Batch
from ctrflow.training.planner.plan import TablePlan


class ItemRoute(NamedTuple):
    """Which item goes into which slot in one step. Each is int32, and may have unused entries."""

    sent_item_indices: Tensor  # [slots]: the item of this process's own tables that each slot sends
    sent_slot_indices: Tensor  # [own items]: the slot of each of those items
    received_item_indices: Tensor  # [slots]: the item of this process's batch that each slot brings
    received_slot_indices: Tensor  # [items]: the slot of each of those items

    @classmethod
    def of(cls, batch: Batch) -> "ItemRoute":
        """The route that `ItemExchange.route` put into a batch."""
        return cls(*(getattr(batch, name) for name in cls._fields))


class ItemExchange:
    """Moves items' embeddings to the processes whose rows they belong to, and their gradients back.

    `lookups` has the table of each unpooled lookup.
    """

    def __init__(self, lookups: Sequence[TablePlan], group: ProcessGroup, device: torch.device) -> None:
        self._group, self._sets = group, group.count + 1
        holders = {"replicated": group.count, "split": -1}
        self._holders = torch.tensor([holders.get(t.place, t.process or 0) for t in lookups], device=device)
        self._is_local = all(table.place == "replicated" for table in lookups)

    def route(self, batches: Sequence[Batch]) -> list[Batch]:
        """Give each of a loader's batches its `ItemRoute`. Every process must call this.

        All tensors get the same lengths in every process, so that all capture their CUDA graphs at once.
        """
        group, sets, lookups = self._group, self._sets, len(self._holders)
        samples, device = len(batches[0].numbers), self._holders.device
        sizes = torch.stack([batch.offsets[::samples][: lookups + 1] for batch in batches]).diff()
        totals = sizes.sum(1).tolist()
        ids = torch.cat([batch.indices[:total] for batch, total in zip(batches, totals, strict=True)])
        runs = torch.repeat_interleave(
            sizes.flatten().long(), output_size=len(ids)
        )  # step * lookups + lookup
        holders = self._holders[runs % lookups]
        holders = torch.where(holders < 0, ids % group.count, holders)
        wanted = torch.bincount(runs * sets + holders, minlength=sizes.numel() * sets)
        counts = group.of_each(wanted.view(*sizes.shape, sets).cpu())  # [processes, steps, lookups, sets]
        slots, items = (int(counts.sum(2).max()) + 1) * sets, int(counts.sum((2, 3)).max()) + 1
        received = _assign_slots(runs // lookups, holders, (len(batches), sets, slots, items))

        # This process looks up its own items by lookup, and then by the process that asked for them.
        asked = counts[..., group.rank].permute(1, 2, 0)
        runs = torch.repeat_interleave(asked.flatten().to(device), output_size=int(asked.sum()))
        shape = len(batches), sets, slots, int(counts[..., :-1].sum((0, 2)).max()) + 1
        sent = _assign_slots(runs // (lookups * group.count), runs % group.count, shape)
        routed = []
        for batch, *route in zip(batches, *sent, *received, strict=True):
            assert batch.detail_indices is not None
            details = pad(batch.detail_indices, (0, items - len(batch.detail_indices)))
            routed.append(batch._replace(detail_indices=details, **ItemRoute(*route)._asdict()))
        return routed

    def slots_of_set(self, route: ItemRoute) -> int:
        """How many slots each set has."""
        return len(route.sent_item_indices) // self._sets

    def forward(self, route: ItemRoute, own: Tensor, local: Tensor) -> Tensor:
        """The [items, dim] embeddings of this process's batch.

        `own` [own items, dim] has those of its own tables, for all processes. `local` [slots of a set, dim]
        has those of the replicated tables.
        """
        received = self._exchange(own[self._by_set(route.sent_item_indices)[:-1]])
        return self._from_slots(
            torch.cat([received.to(local.dtype), local[None]]), route.received_slot_indices
        )

    def backward(self, route: ItemRoute, grad: Tensor, wire: torch.dtype) -> tuple[Tensor, Tensor]:
        """The gradients of the `own` and `local` of `forward`, from that of its result."""
        by_set = grad[self._by_set(route.received_item_indices)]
        return self._from_slots(self._exchange(by_set[:-1].to(wire)), route.sent_slot_indices), by_set[-1]

    def _by_set(self, by_slot: Tensor) -> Tensor:
        """[slots] -> [sets, slots of a set]. A buffer may have a few entries too many."""
        return by_slot[: len(by_slot) // self._sets * self._sets].view(-1, self._sets).T.contiguous()

    def _from_slots(self, by_set: Tensor, slots: Tensor) -> Tensor:
        return by_set[slots % self._sets, slots // self._sets]

    def _exchange(self, sent: Tensor) -> Tensor:
        """Send row n of `sent` [processes, slots of a set, dim] to process n, and receive one from each."""
        if self._is_local:
            return sent
        sizes = [sent[0].numel()] * len(sent)
        received, wait = self._group.start_exchange(sent.flatten(), sizes, sizes)
        wait()
        return received.view(sent.shape)


def _assign_slots(steps: Tensor, sets: Tensor, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    """Give each item the next free slot of its step and set. Items come in order of their steps.

    `shape` has the numbers of steps, of sets, and of a step's slots and items. The results are the item in
    each slot, [steps, slots], and the slot of each item, [steps, items].
    """
    step_count, set_count, slot_count, item_count = shape
    keys, order = (steps * set_count + sets).sort(stable=True)
    numbers = torch.arange(len(keys), device=keys.device)
    slots = torch.empty_like(order)
    slots[order] = (numbers - torch.searchsorted(keys, keys)) * set_count + keys % set_count
    items = numbers - torch.searchsorted(steps, steps)
    item_of, slot_of = (keys.new_zeros(step_count, n, dtype=torch.int32) for n in (slot_count, item_count))
    item_of[steps, slots], slot_of[steps, items] = items.int(), slots.int()
    return item_of, slot_of
