"""DLRM (Naumov et al., 2019)."""

from torch import Tensor

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields
from ctrflow.models.layers import Dense, DotInteraction, mlp


class DLRM(Architecture):
    """A bottom MLP makes one more vector of the dense values. The top MLP takes that vector, and the dot
    product of every pair of vectors.
    """

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        bottom = (64,) if config.bottom is None else config.bottom
        self.bottom = mlp(fields.dense, [*bottom, self.dim], dropout=0) if fields.dense else None
        self.interaction = DotInteraction(fields.sparse, self.dim, has_bottom=bool(fields.dense))
        self.top = mlp(self.interaction.width, config.hidden, config.dropout)
        self.head = Dense(config.hidden[-1], 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom(dense) if self.bottom else dense
        return self.head(self.top(self.interaction(bottom, pooled))).squeeze(1)
