"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields, Lookup
from ctrflow.models.layers import LinearTerm, join, mlp


class DeepFM(Architecture):
    """A factorisation machine and an MLP that share one vector for each field.

    A dense field's vector is its value times a learned vector.
    """

    embedding_learning_rate = 0.04

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        self.lookups = [
            *self.lookups,
            *(Lookup(feature, 1, shared=False) for feature in range(fields.sparse)),
        ]
        self.dense_vectors = nn.Parameter(torch.randn(fields.dense, self.dim) * 0.01)
        self.first_order = LinearTerm(fields.dense)
        self.deep = mlp((fields.dense + fields.sparse) * self.dim, config.hidden, config.dropout)
        self.head = nn.Linear(config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        width = self.fields.sparse * self.dim
        flat = join((dense[:, :, None] * self.dense_vectors).flatten(1), pooled[:, :width])
        vectors = flat.unflatten(1, (-1, self.dim))
        # The sum of all pairs' dot products, in linear time.
        second_order = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return self.first_order(dense, pooled[:, width:]) + second_order + self.head(self.deep(flat))[:, 0]
