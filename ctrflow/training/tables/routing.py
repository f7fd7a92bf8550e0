"""Sending each id to the process that holds its row. Several batches go together, to share the launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading.batches import Batch, batch_offsets
from ctrflow.training.planner.plan import TablePlan


class Router:
    """`lookups` has each lookup's table. `readers[n]` are the lookups that process n pools, and the last
    entry, one past the processes, those of the replicated tables.
    """

    def __init__(self, lookups: Sequence[TablePlan], group: ProcessGroup, device: torch.device) -> None:
        self._group, self._lookups = group, len(lookups)
        homes = [group.count if table.place == "replicated" else table.process or 0 for table in lookups]
        self._split = [n for n, table in enumerate(lookups) if table.place == "split"]
        self.readers = [
            [
                n
                for n, home in enumerate(homes)
                if (process < group.count if n in self._split else home == process)
            ]
            for process in range(group.count + 1)
        ]
        # Bags are kept in rows: one for each lookup, and then each process's part of each split one.
        rows = [
            [
                len(lookups) + process * len(self._split) + self._split.index(n) if n in self._split else n
                for n in own
            ]
            for process, own in enumerate(self.readers)
        ]
        self._rows = [torch.tensor(own, dtype=torch.int64, device=device) for own in rows]
        self._split_rows = torch.tensor(self._split, dtype=torch.int64, device=device)
        # A sum of parts can only be divided once it is whole.
        means = [table.place == "split" and table.pooling == "mean" for table in lookups]
        self._means = torch.tensor(means, device=device)[:, None] if any(means) else None

    def start(self, batches: Sequence[Batch]) -> Callable[[], list[Batch]]:
        """The exchange runs until the result is called. It gives ids in buffers of the same lengths in every
        process, so that all capture their steps at the same time.
        """
        group, steps, samples = self._group, len(batches), len(batches[0].numbers)
        lengths = torch.stack([batch.offsets for batch in batches]).diff().view(steps, self._lookups, samples)
        shares = None if self._means is None else torch.where(self._means, 1 / lengths.clamp(min=1), 1.0)
        ids, sizes = torch.cat([batch.indices for batch in batches]), lengths.sum(2)
        starts = _starts(sizes)
        if self._split:
            dealt, dealt_lengths = self._deal(ids, starts, sizes, lengths)
            dealt_sizes = dealt_lengths.sum(3)  # [processes, steps, split lookups]
            starts = torch.cat([starts, *(_starts(dealt_sizes) + len(ids))], dim=1)
            sizes, lengths = (
                torch.cat([sizes, *dealt_sizes], dim=1),
                torch.cat([lengths, *dealt_lengths], dim=1),
            )
            ids = torch.cat([ids, dealt])
        starts_to, sizes_to, lengths_to = (
            [some.index_select(1, rows) for rows in self._rows] for some in (starts, sizes, lengths)
        )
        # [from, to, steps]
        counts = group.of_each(torch.stack([some.sum(1) for some in sizes_to]).cpu())
        sent_sizes, received_sizes = counts[group.rank].sum(1).tolist(), counts[:, group.rank].sum(1).tolist()
        sent = _runs(ids, _flat(starts_to), _flat(sizes_to), sum(sent_sizes))
        stays = len(sent) - sent_sizes[-1]
        bags = [some.numel() for some in lengths_to[:-1]]
        got_lengths, wait_for_lengths = group.start_exchange(
            _flat(lengths_to[:-1]), bags, [bags[group.rank]] * group.count
        )
        got, wait_for_ids = group.start_exchange(sent[:stays], sent_sizes[:-1], received_sizes)

        def finish() -> list[Batch]:
            wait_for_lengths()
            wait_for_ids()
            by_sender = got_lengths.view(group.count, steps, len(self.readers[group.rank]), samples)
            sizes = by_sender.sum(3)
            starts, sizes = (some.permute(1, 2, 0).flatten() for some in (_starts(sizes), sizes))
            own = _runs(got, starts, sizes, len(got))
            totals = counts[:, :-1].sum(0)
            received = _by_step(own, by_sender.permute(1, 2, 0, 3), totals[group.rank], int(totals.max()))
            kept = _by_step(sent[stays:], lengths_to[-1], counts[group.rank, -1], int(counts[:, -1].max()))
            return [
                Batch(
                    batch.numbers, *kept[n], batch.tasks, *received[n], None if shares is None else shares[n]
                )
                for n, batch in enumerate(batches)
            ]

        return finish

    def _deal(self, ids: Tensor, starts: Tensor, sizes: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The ids as their processes number them, and [processes, steps, lookups, samples] lengths."""
        count = self._group.count
        starts, sizes, lengths = (some.index_select(1, self._split_rows) for some in (starts, sizes, lengths))
        ids = _runs(ids, starts.flatten(), sizes.flatten(), int(sizes.sum()))
        homes, bags = ids % count, torch.repeat_interleave(lengths.flatten(), output_size=len(ids))
        dealt = lengths.new_zeros(count * lengths.numel())
        dealt.index_add_(0, homes * lengths.numel() + bags, torch.ones_like(ids))
        order = homes.to(torch.uint8 if count <= 256 else torch.int16).sort(stable=True).indices
        return (ids // count)[order], dealt.view(count, *lengths.shape)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _starts(sizes: Tensor) -> Tensor:
    return sizes.flatten().cumsum(0).view(sizes.shape) - sizes


def _runs(values: Tensor, starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """These runs of `values`, one after another."""
    if values.is_cuda:
        from ctrflow.kernels.distributed.permute_ids import copy_runs

        return copy_runs(values, starts, sizes, total)
    runs = zip(starts.tolist(), sizes.tolist(), strict=True)
    return torch.cat([values[:0], *(values[start : start + size] for start, size in runs)])


def _by_step(ids: Tensor, lengths: Tensor, counts: Tensor, longest: int) -> list[tuple[Tensor, Tensor]]:
    """Each step's indices and offsets. The ids past its last offset are not read."""
    ends = lengths.flatten().cumsum(0, dtype=torch.int32).view(len(lengths), lengths[0].numel())
    starts, ids = _starts(counts), pad(ids, (0, longest))
    offsets = batch_offsets(ends)
    return [(ids[start : start + longest], own) for start, own in zip(starts.tolist(), offsets, strict=True)]
