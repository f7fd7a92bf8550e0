"""Blocks that the architectures share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(width: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """[batch, width] -> [batch, hidden[-1]], with a ReLU after every layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([width, *hidden]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


def join(*parts: Tensor) -> Tensor:
    """Side by side. Parts of width 0 are left out, so that they do not reach the exported graph."""
    return torch.cat([part for part in parts if part.shape[1]], dim=1)


class LinearTerm(nn.Module):
    """w . x over dense values and one-hot ids. The ids' weights are tables of dim 1, and arrive pooled.

    [batch, dense], [batch, sparse] -> [batch]
    """

    def __init__(self, dense: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(dense))

    def forward(self, dense: Tensor, id_weights: Tensor) -> Tensor:
        return join(dense * self.weight, id_weights).sum(1)
