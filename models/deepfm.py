"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields, TableRequest
from ctrflow.models.layers import Dense, LinearTerm, extend, mlp, second_order


class DeepFM(Architecture):
    """A factorisation machine and an MLP that share one vector for each field.

    A dense field's vector is its value times a learned vector.
    """

    embedding_learning_rate = 0.04

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        self.first_order = None if config.linear is False else LinearTerm(fields.dense)
        if self.first_order:
            self.lookups = [*self.lookups, *(TableRequest(n, 1, shared=False) for n in range(fields.sparse))]
        self.dense_vectors = nn.Parameter(torch.randn(fields.dense, self.dim) * 0.01)
        self.width = (fields.sparse + fields.dense) * self.dim
        self.spare_columns = 0 if self.first_order else fields.dense * self.dim
        self.deep = mlp(self.width, config.hidden, config.dropout)
        self.head = Dense(config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        width = self.fields.sparse * self.dim
        vectors = pooled[:, :width] if self.first_order else pooled
        flat = extend(
            vectors, (dense[:, :, None] * self.dense_vectors).flatten(1), self.spare_columns, self.width
        )
        logits = self.head(self.deep(flat)).squeeze(1) + second_order(flat, self.dim)
        return logits + self.first_order(dense, pooled[:, width:]) if self.first_order else logits
