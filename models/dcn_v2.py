"""DCN V2 (Wang et al., 2021)."""

from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields
from ctrflow.models.layers import join, mlp


class DCNv2(Architecture):
    """Cross layers x0 * (W x + b) + x, with W a full matrix or U V^T. The MLP is after or beside them."""

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        width = fields.dense + fields.sparse * self.dim
        self.stacked = config.structure == "stacked"
        self.cross = nn.ModuleList(_affine(width, config.cross_rank) for _ in range(config.cross_layers))
        self.deep = mlp(width, config.hidden, config.dropout)
        self.head = nn.Linear(config.hidden[-1] + (0 if self.stacked else width), 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        x = x0 = join(dense, pooled)
        for affine in self.cross:
            x = x0 * affine(x) + x
        return self.head(self.deep(x) if self.stacked else join(x, self.deep(x0)))[:, 0]


def _affine(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
