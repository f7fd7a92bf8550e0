"""Making batches from the rows of shards. All is in torch, so rows are shuffled on the device that trains."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ctrflow.data.tasks import NO_LABEL


class Batch(NamedTuple):
    """One step's rows, packed into a few tensors, which a CUDA graph can take in as few copies.

    The model finds each feature by name through `ctrflow.models.batch.FeatureBatch`.
    """

    numbers: Tensor  # [batch, dense + 2 * tasks] float32: each row's dense values, labels and weights
    indices: Tensor  # [ids] int32, ordered by lookup and then by row, as TableBatchedEmbedding takes them
    offsets: Tensor  # [lookups * batch + 1] int32: where each bag starts in `indices`
    tasks: int = 1
    # The first lookups may be unpooled sequences, whose ids are called items. `item_offsets` is their part of
    # `offsets`. `detail_indices` has the code of each item's details, and is at least one longer.
    item_offsets: Tensor | None = None
    detail_indices: Tensor | None = None
    # With sharded tables, `Router` leaves only the replicated tables' ids in `indices` and `offsets`. The
    # next two fields hold the ids that all processes sent for this process's own tables.
    received_indices: Tensor | None = None
    received_offsets: Tensor | None = None
    # [lookups, batch]: 1 / the bag's length where a split table pools by mean, and otherwise 1.
    shares: Tensor | None = None
    # With sharded tables and sequences, the four fields of an `ItemRoute`.
    sent_item_indices: Tensor | None = None
    sent_slot_indices: Tensor | None = None
    received_item_indices: Tensor | None = None
    received_slot_indices: Tensor | None = None

    @property
    def dense(self) -> Tensor:
        """[batch, dense]: the scaled numbers and vectors."""
        return self.numbers[:, : -2 * self.tasks]

    @property
    def labels(self) -> Tensor:
        """[batch, tasks]: each row's labels, as 0 or 1. A null label is 0 here, and has weight 0."""
        return self.numbers[:, -2 * self.tasks : -self.tasks]

    @property
    def weights(self) -> Tensor:
        """[batch, tasks]: each row's weight in each loss. It is 0 for a null label, and in a padding row."""
        return self.numbers[:, -self.tasks :]


class ShardSlice(NamedTuple):
    """The rows from `start` up to `stop` of one shard."""

    arrays: Mapping[str, Tensor]  # the whole shard, as `shards.files.named_arrays` lays it out
    start: int
    stop: int

    def of(self, name: str) -> Tensor:
        """The slice's rows of an array whose first dimension is the row."""
        return self.arrays[name][self.start : self.stop]


def assign_rows(order: np.ndarray, batch_size: int, process: int = 0, processes: int = 1) -> np.ndarray:
    """Divide the row numbers in `order` into batches, and return this process's rows: [batches, rows].

    All batches have one size, so one captured step serves them all. Short ones are padded with copies of
    rows, since zeros would skew a batch norm. A copy is written as `~row`, and gets weight 0.

    Within each batch, a process takes rows whose numbers are close together, so it reads only a part of the
    shards.
    """
    rows = np.concatenate([order, ~np.resize(order, -len(order) % batch_size)]).reshape(-1, batch_size)
    if processes == 1:
        return rows
    keys = np.where(rows < 0, 2 * ~rows + 1, 2 * rows)  # they sort by row, and the lowest bit marks a copy
    copies = keys[:, np.arange(-batch_size % processes) % batch_size] | 1
    keys = np.split(np.sort(np.hstack([keys, copies])), processes, axis=1)[process]
    return np.where(keys % 2, ~(keys // 2), keys // 2)


def make_batches(
    slices: Sequence[ShardSlice],
    features: Sequence[int],
    details: Sequence[int],
    rows: Tensor,
    weight_scale: float,
) -> list[Batch]:
    """Gather the rows of `slices` into batches.

    `rows` is [batches, batch size], as `assign_rows` gives it, and counts through the slices. `features` has
    the sparse feature of each lookup, so a feature may repeat. `details` has the feature with the details of
    each unpooled lookup. Every weight is multiplied by `weight_scale`.
    """
    batch_size = rows.shape[1]
    order = torch.maximum(rows, ~rows).flatten()  # with each copy's plain row number
    labels = _joined(slices, "labels")
    tasks = labels.shape[1]
    weights = (labels != NO_LABEL).double() * weight_scale
    if "weights" in slices[0].arrays:
        weights *= _joined(slices, "weights")
    numbers = torch.column_stack([_joined(slices, "dense"), (labels == 1).float(), weights.float()])
    numbers = numbers.index_select(0, order)
    numbers[:, -tasks:].masked_fill_(rows.reshape(-1, 1) < 0, 0)
    ids = torch.cat([part.arrays["ids"][:, part.start : part.stop] for part in slices], dim=1)
    if all(feature < len(ids) for feature in features):  # no feature is a bag
        chosen = ids.index_select(0, order.new_tensor(features))
        indices = _by_batch(chosen, order, batch_size).unbind()
        offsets = (torch.arange(len(indices[0]) + 1, dtype=torch.int32, device=ids.device),) * len(indices)
    else:
        indices, offsets = _gather_bags(slices, ids, features, order, batch_size)
    batches = [
        Batch(*parts, tasks) for parts in zip(numbers.split(batch_size), indices, offsets, strict=True)
    ]
    if not details:
        return batches
    codes, item_offsets = _gather_bags(slices, ids, details, order, batch_size, spare=1)
    return [
        batch._replace(item_offsets=own_offsets, detail_indices=own)
        for batch, own, own_offsets in zip(batches, codes, item_offsets, strict=True)
    ]


def batch_offsets(ends: Tensor) -> Tensor:
    """Turn the bags' ends [batches, bags], counted through all batches, into offsets [batches, bags + 1].

    Each batch's offsets start at 0.
    """
    return pad(ends - pad(ends[:-1, -1:], (0, 0, 1, 0)), (1, 0))


def _joined(slices: Sequence[ShardSlice], name: str) -> Tensor:
    return torch.cat([part.of(name) for part in slices])


def _by_batch(values: Tensor, order: Tensor, batch_size: int) -> Tensor:
    """Lay the rows in `order` out by batch: [features, rows] -> [batches, features * batch_size]."""
    return values.index_select(1, order).unflatten(1, (-1, batch_size)).transpose(0, 1).flatten(1)


def _gather_bags(
    slices: Sequence[ShardSlice],
    ids: Tensor,
    features: Sequence[int],
    order: Tensor,
    batch_size: int,
    spare: int = 0,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Each batch's indices, and each batch's offsets, for features of which some are bags.

    All ids are first put in one buffer, in which a one-hot id is a bag of one. A single gather then orders
    them. Each batch's indices go on for `spare` values past its last offset.
    """
    values = [ids.flatten()]
    places = []  # for each slice, [2, bag features, rows]: each bag's start in the buffer, and its length
    for part in slices:
        sizes = part.arrays["lengths"]
        firsts = (
            sizes.flatten().cumsum(0, dtype=torch.int32).view(sizes.shape) - sizes + sum(map(len, values))
        )
        places.append(torch.stack([firsts, sizes])[:, :, part.start : part.stop])
        values.append(part.arrays["indices"])
    firsts = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(ids.shape)
    both = torch.cat([torch.stack([firsts, torch.ones_like(ids)]), torch.cat(places, dim=2)], dim=1)
    starts, lengths = (
        _by_batch(half, order, batch_size) for half in both.index_select(1, order.new_tensor(features))
    )
    ends = lengths.flatten().cumsum(0, dtype=torch.int32).view(lengths.shape)
    offsets = batch_offsets(ends)
    counts = offsets[:, -1].tolist()
    sources = (
        (starts - ends + lengths).flatten().repeat_interleave(lengths.flatten(), output_size=sum(counts))
    )
    sources += torch.arange(len(sources), dtype=torch.int32, device=ids.device)
    gathered = torch.cat(values).index_select(0, sources)
    gathered = pad(gathered, (0, spare)) if spare else gathered
    spans = pairwise(accumulate(counts, initial=0))
    return tuple(gathered[start : stop + spare] for start, stop in spans), offsets.unbind()
