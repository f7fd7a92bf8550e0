"""Deep & Cross Network (Wang et al., 2017)."""

from typing import ClassVar

import torch
from pydantic import JsonValue, PositiveInt
from torch import Tensor, nn

from ctrflow.config.model import CommonOptions
from ctrflow.models.base import Architecture
from ctrflow.models.batch import FeatureBatch, Fields
from ctrflow.models.layers import Heads, join, mlp


class DCNOptions(CommonOptions):
    """The Deep & Cross Network runs cross layers beside an MLP."""

    LARGE: ClassVar[dict[str, JsonValue]] = CommonOptions.LARGE | {"cross_layers": 2}

    cross_layers: PositiveInt = 1
    """The number of cross layers. From 500,000 training rows the default is 2."""


class DCN(Architecture):
    """A cross network beside an MLP, joined by one logistic layer for each task."""

    Options = DCNOptions

    def __init__(self, fields: Fields, options: DCNOptions) -> None:
        super().__init__(fields)
        width = len(fields.numbers) + self.embed_features(options.embedding_dim) * options.embedding_dim
        self.cross = nn.ModuleList(CrossLayer(width) for _ in range(options.cross_layers))
        self.deep = mlp(width, options.hidden, options.dropout)
        self.head = Heads(width + options.hidden[-1], fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        x = x0 = join(batch.numbers, self.embeddings(batch))
        for layer in self.cross:
            x = layer(x0, x)
        return self.head(join(x, self.deep(x0)))


class CrossLayer(nn.Module):
    """The paper's cross layer, x0 (x . w) + b + x. Both inputs and the result are [batch, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Linear(width, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        return x0 * self.weight(x) + self.bias + x
