"""Cutting rows into batches. It is plain torch, so rows are shuffled on the device that trains on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Batch(NamedTuple):
    numbers: Tensor  # [batch, dense + 2] float32: each row's dense values, label and weight
    indices: Tensor  # int32 and lookup-major, as TableBatchedEmbedding takes them
    offsets: Tensor

    @property
    def dense(self) -> Tensor:
        return self.numbers[:, :-2]

    @property
    def labels(self) -> Tensor:
        return self.numbers[:, -2]

    @property
    def weights(self) -> Tensor:
        return self.numbers[:, -1]


class Piece(NamedTuple):
    """Some rows of a shard."""

    arrays: Mapping[str, Tensor]  # as `named_arrays` has them
    start: int
    stop: int

    def of(self, name: str) -> Tensor:
        return self.arrays[name][self.start : self.stop]


def cut(
    pieces: Sequence[Piece], features: Sequence[int], order: Tensor, batch_size: int, weight_scale: float
) -> list[Batch]:
    """The pieces' rows in this `order`, with the ids of `features`, which may repeat.

    All batches have one size, so one captured step serves them all. The last is filled up with copies of
    other rows, at weight 0. Zeros would skew a batch norm.
    """
    rows, short = len(order), len(order) % batch_size
    if short:
        order = torch.cat([order, order.repeat(-(-batch_size // rows))[: batch_size - short]])
    labels = _joined(pieces, "labels").float()
    weights = _joined(pieces, "weights") if "weights" in pieces[0].arrays else torch.ones_like(labels)
    numbers = torch.column_stack(
        [_joined(pieces, "dense"), labels, (weights.double() * weight_scale).float()]
    )
    numbers = numbers.index_select(0, order)
    numbers[rows:, -1] = 0
    ids = torch.cat([piece.arrays["ids"][:, piece.start : piece.stop] for piece in pieces], dim=1)
    if all(feature < len(ids) for feature in features):
        chosen = ids.index_select(0, order.new_tensor(features))
        indices = _by_batch(chosen, order, batch_size).unbind()
        offsets = (torch.arange(len(indices[0]) + 1, dtype=torch.int32, device=ids.device),) * len(indices)
    else:
        indices, offsets = _cut_bags(pieces, ids, features, order, batch_size)
    return list(map(Batch, numbers.split(batch_size), indices, offsets))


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
    offsets = pad(ends - pad(ends[:-1, -1:], (0, 0, 1, 0)), (1, 0))
    counts = offsets[:, -1].tolist()
    sources = (
        (starts - ends + lengths).flatten().repeat_interleave(lengths.flatten(), output_size=sum(counts))
    )
    sources += torch.arange(len(sources), dtype=torch.int32, device=ids.device)
    return torch.cat(values).index_select(0, sources).split(counts), offsets.unbind()
