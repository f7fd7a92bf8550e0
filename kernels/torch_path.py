"""Pooling and the sparse update in plain PyTorch. The cost follows the lookups, not the tables' size."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ctrflow.kernels.layout import Lookups, Step, Storage


class _Group(NamedTuple):
    """Neighbouring tables of one dim. They are one matrix in memory, so one call serves them all."""

    first: int
    stop: int
    first_row: int
    weight: Tensor


def pool(storage: Storage, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Lookups]:
    layout = storage.layout
    batch = (len(offsets) - 1) // len(layout.tables)
    offsets = offsets.long()
    lengths = offsets.diff()
    if offsets[0] != 0 or offsets[-1] != len(indices) or (lengths < 0).any():
        raise layout.error(layout.offsets_fault)
    bag = torch.repeat_interleave(lengths)
    table = bag // max(batch, 1)
    rows, _, is_mean, _, first_row, _ = storage.description.unbind(1)
    if (bad := (indices < 0) | (indices >= rows[table])).any():
        raise layout.error(int(table[bad].max()) + 1)
    row = indices + first_row[table]
    scale = torch.where(is_mean[table] == 1, 1 / lengths[bag], 1).float()

    out = storage.weight.new_empty(batch, layout.first_column[-1])
    for group in _groups(storage):
        bounds = offsets[group.first * batch : group.stop * batch + 1]
        start, stop = int(bounds[0]), int(bounds[-1])
        pooled = embedding_bag(
            row[start:stop] - group.first_row,
            group.weight,
            bounds[:-1] - start,
            mode="sum",
            per_sample_weights=scale[start:stop],
        )
        view = _by_table(out, storage, group)
        view.copy_(pooled.view(view.shape))
    return out, Lookups(row, bag, scale, torch.zeros_like(storage.fault))


def update(storage: Storage, lookups: Lookups, grad: Tensor, step: Step) -> None:
    batch = len(grad)
    for group in _groups(storage):
        bags = lookups.bag.new_tensor([group.first * batch, group.stop * batch])
        start, stop = torch.searchsorted(lookups.bag, bags).tolist()
        row, order = lookups.row[start:stop].sort(stable=True)
        row, repeats = row.unique_consecutive(return_counts=True)
        # Backward is forward over the transposed batch: each distinct row pools its bags' gradients.
        summed = embedding_bag(
            lookups.bag[start:stop][order] - group.first * batch,
            _by_table(grad, storage, group).flatten(0, 1),
            repeats.cumsum(0) - repeats,
            mode="sum",
            per_sample_weights=lookups.scale[start:stop][order],
        )
        if step.optimizer == "rowwise_adagrad":
            squares = storage.squares[row] + summed.square().mean(1)
            storage.squares[row] = squares
            summed /= (squares.sqrt() + step.eps)[:, None]
        group.weight[row - group.first_row] -= step.lr * summed


def _groups(storage: Storage) -> Iterator[_Group]:
    layout, first = storage.layout, 0
    for dim, tables in groupby(table.dim for table in layout.tables):
        stop = first + len(list(tables))
        weight = storage.weight[layout.first_element[first] : layout.first_element[stop]]
        yield _Group(first, stop, layout.first_row[first], weight.view(-1, dim))
        first = stop


def _by_table(matrix: Tensor, storage: Storage, group: _Group) -> Tensor:
    """The group's columns of a [batch, sum of dims] matrix, as a [tables, batch, dim] view."""
    columns = matrix[:, storage.layout.first_column[group.first] : storage.layout.first_column[group.stop]]
    return columns.unflatten(1, (group.stop - group.first, -1)).transpose(0, 1)
