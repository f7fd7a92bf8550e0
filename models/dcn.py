"""Deep & Cross Network (Wang et al., 2017)."""

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields
from ctrflow.models.layers import Dense, join, mlp


class CrossLayer(nn.Module):
    """x0 (x . w) + b + x"""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Linear(width, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        return x0 * self.weight(x) + self.bias + x


class DCN(Architecture):
    """A cross network beside an MLP, joined by one logistic layer."""

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        width = fields.dense + fields.sparse * self.dim
        self.cross = nn.ModuleList(CrossLayer(width) for _ in range(config.cross_layers))
        self.deep = mlp(width, config.hidden, config.dropout)
        self.head = Dense(width + config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        x = x0 = join(dense, pooled)
        for layer in self.cross:
            x = layer(x0, x)
        return self.head(join(x, self.deep(x0))).squeeze(1)
