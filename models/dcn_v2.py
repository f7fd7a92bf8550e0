"""DCN V2 (Wang et al., 2021)."""

from torch import Tensor

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields
from ctrflow.models.layers import CrossLayers, Dense, aligned, extend, join, mlp


class DCNv2(Architecture):
    """Cross layers with an MLP after or beside them. With `bottom`, as in MLPerf, the dense values first
    become one more vector.
    """

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        has_bottom = config.bottom is not None and fields.dense
        self.bottom = mlp(fields.dense, [*(config.bottom or ()), self.dim], dropout=0) if has_bottom else None
        self.width = aligned((self.dim if has_bottom else fields.dense) + fields.sparse * self.dim)
        self.spare_columns = self.width - fields.sparse * self.dim
        self.stacked = config.structure == "stacked"
        self.cross = CrossLayers(self.width, config.cross_layers, config.cross_rank)
        self.deep = mlp(self.width, config.hidden, config.dropout)
        self.head = Dense(config.hidden[-1] + (0 if self.stacked else self.width), 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        x0 = extend(pooled, self.bottom(dense) if self.bottom else dense, self.spare_columns, self.width)
        x = self.cross(x0)
        return self.head(self.deep(x) if self.stacked else join(x, self.deep(x0))).squeeze(1)
