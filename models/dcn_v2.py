"""DCN V2 (Wang et al., 2021), by default with a linear term and the dot products of pairs of vectors."""

import math

from torch import Tensor

from ctrflow.config.model import ModelConfig
from ctrflow.models.base import Architecture, Fields, TableRequest
from ctrflow.models.layers import CrossLayers, Dense, DotInteraction, LinearTerm, aligned, extend, join, mlp

MAX_PAIRED_FEATURES = 100
# A path's gain sets how fast the tables learn through it, and so how much it can overfit.
VECTOR_GAIN, LINEAR_GAIN, PAIR_GAIN = 0.05, 0.25, 4.0
FULL_GAIN_PAIRS = 50  # more pairs share the gain of this many


class DCNv2(Architecture):
    """Cross layers with an MLP after or beside them. With `bottom`, as in MLPerf, the dense values first
    become one more vector. With `pairs`, the MLP also takes the dot products.
    """

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields, config)
        self.linear = None if config.linear is False else LinearTerm(fields.dense)
        by_default = bool(self.linear) and fields.sparse <= MAX_PAIRED_FEATURES
        has_pairs = fields.sparse > 1 and (by_default if config.pairs is None else config.pairs)
        self.pairs = DotInteraction(fields.sparse, self.dim, has_bottom=False) if has_pairs else None
        self.pair_gain = PAIR_GAIN * FULL_GAIN_PAIRS / max(math.comb(fields.sparse, 2), FULL_GAIN_PAIRS)
        self.is_plain = not (self.linear or self.pairs)
        if self.linear:
            self.lookups = [*self.lookups, *(TableRequest(n, 1, shared=False) for n in range(fields.sparse))]
        if not self.is_plain:
            self.embedding_learning_rate = 2.0

        has_bottom = config.bottom is not None and fields.dense
        self.bottom = mlp(fields.dense, [*(config.bottom or ()), self.dim], dropout=0) if has_bottom else None
        self.width = aligned((self.dim if has_bottom else fields.dense) + fields.sparse * self.dim)
        pooled = self.pooled_width
        self.spare_columns = (self.width if self.is_plain else aligned(pooled)) - pooled
        self.stacked = config.structure == "stacked"
        self.cross = CrossLayers(self.width, config.cross_layers, config.cross_rank)
        self.deep = mlp(self.width + (self.pairs.width if self.pairs else 0), config.hidden, config.dropout)
        self.head = Dense(config.hidden[-1] + (0 if self.stacked else self.width), 1)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        tail = self.bottom(dense) if self.bottom else dense
        if self.is_plain:
            return self._logits(extend(pooled, tail, self.spare_columns, self.width))
        width = self.fields.sparse * self.dim
        vectors, id_weights = pooled[:, :width], pooled[:, width : width + self.fields.sparse]
        dots = [self.pairs(dense[:, :0], vectors) * self.pair_gain] if self.pairs else []
        logits = self._logits(join(vectors * VECTOR_GAIN, tail, width=self.width), *dots)
        return logits + self.linear(dense, id_weights * LINEAR_GAIN) if self.linear else logits

    def _logits(self, x0: Tensor, *dots: Tensor) -> Tensor:
        x = self.cross(x0)
        deep = self.deep(join(x if self.stacked else x0, *dots))
        return self.head(deep if self.stacked else join(x, deep)).squeeze(1)
