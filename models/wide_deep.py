"""Wide & Deep (Cheng et al., 2016)."""

from torch import Tensor

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields, TableRequest
from ctrflow.models.layers import Dense, LinearTerm, join, mlp


class WideDeep(Architecture):
    """A linear model over raw features and their crosses, trained jointly with an MLP over embeddings."""

    embedding_learning_rate = 0.04

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        embedded = [lookup for lookup in self.lookups if lookup.feature not in fields.crosses]
        self.lookups = [
            *embedded,
            *(TableRequest(feature, 1, shared=False) for feature in range(fields.sparse)),
        ]
        self.width = len(embedded) * self.dim
        self.wide = LinearTerm(fields.dense)
        self.deep = mlp(fields.dense + self.width, config.hidden, config.dropout)
        self.head = Dense(config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        vectors, id_weights = pooled[:, : self.width], pooled[:, self.width :]
        return self.wide(dense, id_weights) + self.head(self.deep(join(dense, vectors))).squeeze(1)
