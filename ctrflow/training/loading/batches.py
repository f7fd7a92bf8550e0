"""Cutting rows into batches. It is plain torch, so rows are shuffled on the device that trains on them."""

from collections.abc import Mapping, Sequence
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
    indices: Tensor  # int32 and lookup-major, as TableBatchedEmbedding takes them
    offsets: Tensor
    tasks: int = 1
    # Once a batch is routed, `indices` and `offsets` are for the replicated tables, and these two are for the
    # process's own tables.
    received_indices: Tensor | None = None
    received_offsets: Tensor | None = None
    shares: Tensor | None = None  # [lookups, batch]: what makes the sum of a split table's parts a mean

    @property
    def dense(self) -> Tensor:
        """[batch, dense]: the scaled numbers and vectors."""
        return self.numbers[:, : -2 * self.tasks]

    @property
    def labels(self) -> Tensor:
        """[batch, tasks] of 0 and 1."""
        return self.numbers[:, -2 * self.tasks : -self.tasks]

    @property
    def weights(self) -> Tensor:
        """[batch, tasks].

        A weight is 0 where the label is null, and in the rows that only fill a batch up.
        """
        return self.numbers[:, -self.tasks :]


class Piece(NamedTuple):
    """Some rows of a shard."""

    arrays: Mapping[str, Tensor]  # as `named_arrays` has them
    start: int
    stop: int

    def of(self, name: str) -> Tensor:
        return self.arrays[name][self.start : self.stop]


def deal(order: np.ndarray, batch_size: int, process: int = 0, processes: int = 1) -> np.ndarray:
    """[batches, rows]: this process's rows of each batch, when rows come in this `order`.

    All batches have one size, so one captured step serves them all. They are filled up with copies, given
    as `~row`, which get weight 0. Zeros would skew a batch norm.

    Each process takes the rows that lie near one another, and so needs only its part of the shards.
    """
    rows = np.concatenate([order, ~np.resize(order, -len(order) % batch_size)]).reshape(-1, batch_size)
    if processes == 1:
        return rows
    keys = np.where(rows < 0, 2 * ~rows + 1, 2 * rows)
    copies = keys[:, np.arange(-batch_size % processes) % batch_size] | 1
    keys = np.split(np.sort(np.hstack([keys, copies])), processes, axis=1)[process]
    return np.where(keys % 2, ~(keys // 2), keys // 2)


def cut(pieces: Sequence[Piece], features: Sequence[int], rows: Tensor, weight_scale: float) -> list[Batch]:
    """These `rows` of the pieces, as `deal` gives them, with the ids of `features`, which may repeat."""
    batch_size, order = rows.shape[1], torch.maximum(rows, ~rows).flatten()
    labels = _joined(pieces, "labels")
    weights, tasks = (labels != NO_LABEL).double() * weight_scale, labels.shape[1]
    if "weights" in pieces[0].arrays:
        weights *= _joined(pieces, "weights")
    numbers = torch.column_stack([_joined(pieces, "dense"), (labels == 1).float(), weights.float()])
    numbers = numbers.index_select(0, order)
    numbers[:, -tasks:].masked_fill_(rows.reshape(-1, 1) < 0, 0)
    ids = torch.cat([piece.arrays["ids"][:, piece.start : piece.stop] for piece in pieces], dim=1)
    if all(feature < len(ids) for feature in features):
        chosen = ids.index_select(0, order.new_tensor(features))
        indices = _by_batch(chosen, order, batch_size).unbind()
        offsets = (torch.arange(len(indices[0]) + 1, dtype=torch.int32, device=ids.device),) * len(indices)
    else:
        indices, offsets = _cut_bags(pieces, ids, features, order, batch_size)
    return [Batch(*parts, tasks) for parts in zip(numbers.split(batch_size), indices, offsets, strict=True)]


def batch_offsets(ends: Tensor) -> Tensor:
    """[batches, bags] ends, counted through all batches -> [batches, bags + 1] offsets, each from 0."""
    return pad(ends - pad(ends[:-1, -1:], (0, 0, 1, 0)), (1, 0))


def _joined(pieces: Sequence[Piece], name: str) -> Tensor:
    return torch.cat([piece.of(name) for piece in pieces])


def _by_batch(values: Tensor, order: Tensor, batch_size: int) -> Tensor:
    """[features, rows] -> [batches, features * batch_size]"""
    return values.index_select(1, order).unflatten(1, (-1, batch_size)).transpose(0, 1).flatten(1)


def _cut_bags(
    pieces: Sequence[Piece], ids: Tensor, features: Sequence[int], order: Tensor, batch_size: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """All ids are put in one buffer, in which a one-hot id is a bag of one."""
    values, places = [ids.flatten()], []
    for piece in pieces:
        sizes = piece.arrays["lengths"]
        firsts = (
            sizes.flatten().cumsum(0, dtype=torch.int32).view(sizes.shape) - sizes + sum(map(len, values))
        )
        places.append(torch.stack([firsts, sizes])[:, :, piece.start : piece.stop])
        values.append(piece.arrays["indices"])
    firsts = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(ids.shape)
    both = torch.cat([torch.stack([firsts, torch.ones_like(ids)]), torch.cat(places, dim=2)], dim=1)
    starts, lengths = (
        _by_batch(some, order, batch_size) for some in both.index_select(1, order.new_tensor(features))
    )
    ends = lengths.flatten().cumsum(0, dtype=torch.int32).view(lengths.shape)
    offsets = batch_offsets(ends)
    counts = offsets[:, -1].tolist()
    sources = (
        (starts - ends + lengths).flatten().repeat_interleave(lengths.flatten(), output_size=sum(counts))
    )
    sources += torch.arange(len(sources), dtype=torch.int32, device=ids.device)
    return torch.cat(values).index_select(0, sources).split(counts), offsets.unbind()
