"""Sending each id to the process that holds its row. Several batches are sent at once, to save launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading.batches import Batch, batch_offsets
from ctrflow.training.planner.plan import TablePlan


class Router:
    """Exchanges the ids of batches among the processes that train sharded tables.

    `lookups` has each lookup's table. `readers[n]` lists the lookups that process n pools for all processes.
    The last entry of `readers`, one past the processes, lists the lookups in replicated tables, whose ids are
    not sent.
    """

    def __init__(self, lookups: Sequence[TablePlan], group: ProcessGroup, device: torch.device) -> None:
        self._group, self._lookups = group, len(lookups)
        owners = [group.count if table.place == "replicated" else table.process or 0 for table in lookups]
        self._split = [n for n, table in enumerate(lookups) if table.place == "split"]
        self.readers = [
            [
                n
                for n, owner in enumerate(owners)
                if (process < group.count if n in self._split else owner == process)
            ]
            for process in range(group.count + 1)
        ]
        # `start` keeps a batch's bags in rows: one for each lookup, and then one for each process's part of
        # each split lookup. These are the rows that go to each destination.
        rows = [
            [
                len(lookups) + process * len(self._split) + self._split.index(n) if n in self._split else n
                for n in pooled_there
            ]
            for process, pooled_there in enumerate(self.readers)
        ]
        self._rows = [torch.tensor(numbers, dtype=torch.int64, device=device) for numbers in rows]
        self._split_rows = torch.tensor(self._split, dtype=torch.int64, device=device)
        # A split table's mean is pooled as partial sums, and divided by the bag's length once they are added.
        means = [table.place == "split" and table.pooling == "mean" for table in lookups]
        self._means = torch.tensor(means, device=device)[:, None] if any(means) else None

    def start(self, batches: Sequence[Batch]) -> Callable[[], list[Batch]]:
        """Start to exchange the batches' ids. The returned function waits, and gives the routed batches.

        The routed ids come in buffers of the same lengths in every process, so that all processes capture
        their CUDA graphs at the same step.
        """
        group = self._group
        steps, samples = len(batches), len(batches[0].numbers)
        lengths = torch.stack([batch.offsets for batch in batches]).diff().view(steps, self._lookups, samples)
        shares = None if self._means is None else torch.where(self._means, 1 / lengths.clamp(min=1), 1.0)
        ids = torch.cat([batch.indices for batch in batches])
        sizes = lengths.sum(2)  # [steps, lookups]: how many ids each has
        starts = _starts(sizes)
        if self._split:
            split_ids, split_lengths = self._split_by_owner(ids, starts, sizes, lengths)
            split_sizes = split_lengths.sum(3)  # [processes, steps, split lookups]
            starts = torch.cat([starts, *(_starts(split_sizes) + len(ids))], dim=1)
            sizes = torch.cat([sizes, *split_sizes], dim=1)
            lengths = torch.cat([lengths, *split_lengths], dim=1)
            ids = torch.cat([ids, split_ids])
        starts_to, sizes_to, lengths_to = (
            [part.index_select(1, rows) for rows in self._rows] for part in (starts, sizes, lengths)
        )
        # [senders, destinations, steps]: how many ids are sent.
        counts = group.of_each(torch.stack([part.sum(1) for part in sizes_to]).cpu())
        sent_sizes = counts[group.rank].sum(1).tolist()
        received_sizes = counts[:, group.rank].sum(1).tolist()
        sent = _runs(ids, _flat(starts_to), _flat(sizes_to), sum(sent_sizes))
        stays = len(sent) - sent_sizes[-1]  # the ids from here on are for the replicated tables
        bags = [part.numel() for part in lengths_to[:-1]]
        got_lengths, wait_for_lengths = group.start_exchange(
            _flat(lengths_to[:-1]), bags, [bags[group.rank]] * group.count
        )
        got, wait_for_ids = group.start_exchange(sent[:stays], sent_sizes[:-1], received_sizes)

        def finish() -> list[Batch]:
            wait_for_lengths()
            wait_for_ids()
            by_sender = got_lengths.view(group.count, steps, len(self.readers[group.rank]), samples)
            sizes = by_sender.sum(3)
            starts, sizes = (part.permute(1, 2, 0).flatten() for part in (_starts(sizes), sizes))
            reordered = _runs(got, starts, sizes, len(got))
            totals = counts[:, :-1].sum(0)
            received = _by_step(
                reordered, by_sender.permute(1, 2, 0, 3), totals[group.rank], int(totals.max())
            )
            kept = _by_step(sent[stays:], lengths_to[-1], counts[group.rank, -1], int(counts[:, -1].max()))
            return [
                batch._replace(
                    indices=kept[n][0],
                    offsets=kept[n][1],
                    received_indices=received[n][0],
                    received_offsets=received[n][1],
                    shares=None if shares is None else shares[n],
                )
                for n, batch in enumerate(batches)
            ]

        return finish

    def _split_by_owner(
        self, ids: Tensor, starts: Tensor, sizes: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sort the split tables' ids by the process that holds them, and renumber them as its local rows.

        Also returns the lengths of each process's part of each bag:
        [processes, steps, split lookups, samples].
        """
        count = self._group.count
        starts, sizes, lengths = (part.index_select(1, self._split_rows) for part in (starts, sizes, lengths))
        ids = _runs(ids, starts.flatten(), sizes.flatten(), int(sizes.sum()))
        owners = ids % count
        bags = torch.repeat_interleave(lengths.flatten(), output_size=len(ids))
        split_lengths = lengths.new_zeros(count * lengths.numel())
        split_lengths.index_add_(0, owners * lengths.numel() + bags, torch.ones_like(ids))
        order = owners.to(torch.uint8 if count <= 256 else torch.int16).sort(stable=True).indices
        return (ids // count)[order], split_lengths.view(count, *lengths.shape)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _starts(sizes: Tensor) -> Tensor:
    """Where each run starts, if runs of these `sizes` lie one after another. The shape is that of `sizes`."""
    return sizes.flatten().cumsum(0).view(sizes.shape) - sizes


def _runs(values: Tensor, starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Concatenate the runs `values[start : start + size]`. `total` is the sum of `sizes`."""
    if values.is_cuda:
        from ctrflow.kernels.distributed.permute_ids import copy_runs

        return copy_runs(values, starts, sizes, total)
    runs = zip(starts.tolist(), sizes.tolist(), strict=True)
    return torch.cat([values[:0], *(values[start : start + size] for start, size in runs)])


def _by_step(ids: Tensor, lengths: Tensor, counts: Tensor, longest: int) -> list[tuple[Tensor, Tensor]]:
    """Divide `ids` into each step's indices and offsets, given each step's bag `lengths` and count of ids.

    Every step's indices are `longest` long. The ids past its last offset are not read.
    """
    ends = lengths.flatten().cumsum(0, dtype=torch.int32).view(len(lengths), lengths[0].numel())
    ids = pad(ids, (0, longest))
    indices = [ids[start : start + longest] for start in _starts(counts).tolist()]
    return list(zip(indices, batch_offsets(ends), strict=True))
