"""Cutting rows into batches. It is plain torch, so rows are shuffled on the device that trains on them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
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

    arrays: Mapping[str, Tensor]  # by their names in its file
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
    ids = _joined(pieces, "ids")
    if all(feature < ids.shape[1] for feature in features):
        chosen = ids.T.index_select(0, order.new_tensor(features))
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
    values, (rows, one_hot) = [ids.flatten()], ids.shape
    firsts = torch.arange(rows, dtype=torch.int32, device=ids.device) * one_hot
    ones = torch.ones_like(firsts)
    places = {feature: (firsts + feature, ones) for feature in features if feature < one_hot}
    for feature in sorted(set(features) - set(places)):
        own = [piece.arrays[f"indices.{feature - one_hot}"] for piece in pieces]
        bases = accumulate(map(len, own), initial=sum(map(len, values)))
        bounds = [
            piece.arrays[f"offsets.{feature - one_hot}"][piece.start : piece.stop + 1] + base
            for piece, base in zip(pieces, bases, strict=False)
        ]
        starts = torch.cat([some[:-1] for some in bounds]).int()
        places[feature] = starts, torch.cat([some[1:] for some in bounds]).int() - starts
        values += own
    starts, lengths = (
        _by_batch(torch.stack(some), order, batch_size)
        for some in zip(*map(places.__getitem__, features), strict=True)
    )
    ends = lengths.flatten().cumsum(0, dtype=torch.int32).view(lengths.shape)
    offsets = pad(ends - pad(ends[:-1, -1:], (0, 0, 1, 0)), (1, 0))
    counts = offsets[:, -1].tolist()
    sources = (
        (starts - ends + lengths).flatten().repeat_interleave(lengths.flatten(), output_size=sum(counts))
    )
    sources += torch.arange(len(sources), dtype=torch.int32, device=ids.device)
    return torch.cat(values).index_select(0, sources).split(counts), offsets.unbind()
