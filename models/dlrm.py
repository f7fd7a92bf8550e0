"""DLRM (Naumov et al., 2019)."""

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields
from ctrflow.models.layers import join, mlp


class DLRM(Architecture):
    """A bottom MLP makes one more vector of the dense values. The top MLP takes that vector, and the dot
    product of every pair of vectors.
    """

    pairs: Tensor

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        self.bottom = (
            mlp(fields.dense, [*((64,) if config.bottom is None else config.bottom), self.dim], dropout=0)
            if fields.dense
            else None
        )
        count = fields.sparse + bool(fields.dense)
        first, second = torch.tril_indices(count, count, offset=-1)
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.top = mlp(len(self.pairs) + (self.dim if fields.dense else 0), config.hidden, config.dropout)
        self.head = nn.Linear(config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom(dense) if self.bottom else dense
        vectors = join(bottom, pooled).unflatten(1, (-1, self.dim))
        dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.head(self.top(join(bottom, dots)))[:, 0]
