"""DCN V2 (Wang et al., 2021), by default with a linear term and the dot products of pairs of embeddings."""

import math
from typing import ClassVar, Literal

from pydantic import JsonValue, PositiveInt
from torch import Tensor

from ctrflow.config.model import CommonOptions
from ctrflow.models.base import Architecture
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields
from ctrflow.models.layers import CrossLayers, DotInteraction, Heads, aligned, extend, join, mlp
from ctrflow.models.linear_term import LINEAR, LinearTerm, linear_tables

MAX_PAIRED_FEATURES = 100  # with more embeddings, `pairs` is off by default
# A path's gain sets how fast the tables learn through it, and so how much it can overfit.
EMBEDDING_GAIN, LINEAR_GAIN, PAIR_GAIN = 0.05, 0.25, 4.0
FULL_GAIN_PAIRS = 50  # beyond this many pairs, the gain of each falls in proportion


class DCNv2Options(CommonOptions):
    """DCN V2, the default model, runs matrix cross layers and an MLP."""

    LARGE: ClassVar[dict[str, JsonValue]] = CommonOptions.LARGE | {"cross_layers": 2}

    cross_layers: PositiveInt = 1
    """The number of cross layers. From 500,000 training rows the default is 2."""
    cross_rank: PositiveInt | None = 32
    """The rank of each cross layer's matrix, or `null` for full rank."""
    structure: Literal["parallel", "stacked"] = "stacked"
    """Whether the MLP lies beside the cross layers (`parallel`), or follows them (`stacked`)."""
    bottom: tuple[PositiveInt, ...] | None = None
    """The widths of a bottom MLP over the dense features, before a last layer of `embedding_dim`. If
    unset, the model has no bottom MLP.
    """
    linear: bool = True
    """Whether to add a linear term to the logit, with a weight for each dense feature and each id."""
    pairs: bool | None = None
    """Whether the MLP also takes the dot product of every pair of embeddings. If unset, it does so where
    `linear` is on and there are up to 100 embeddings.
    """


class DCNv2(Architecture):
    """Cross layers, with an MLP after or beside them.

    With the option `bottom`, as in MLPerf, the numbers first become one more embedding. With `pairs`, the MLP
    also takes the dot product of every pair of embeddings.
    """

    Options = DCNv2Options

    def __init__(self, fields: Fields, options: DCNv2Options) -> None:
        super().__init__(fields)
        dim, numbers = options.embedding_dim, len(fields.numbers)
        count = self.embed_features(dim)
        self.linear = LinearTerm(fields) if options.linear else None
        if self.linear:
            self.request_tables(LINEAR, linear_tables(fields))
        wants_pairs = (
            options.linear and count <= MAX_PAIRED_FEATURES if options.pairs is None else options.pairs
        )
        self.pairs = DotInteraction(count, dim, has_bottom=False) if wants_pairs and count > 1 else None
        self.pair_gain = PAIR_GAIN * FULL_GAIN_PAIRS / max(math.comb(count, 2), FULL_GAIN_PAIRS)
        self.is_plain = not (self.linear or self.pairs)  # the paper's model, which has no gains
        if not self.is_plain:
            self.embedding_learning_rate = 2.0

        has_bottom = options.bottom is not None and numbers > 0
        self.bottom = mlp(numbers, [*(options.bottom or ()), dim], dropout=0) if has_bottom else None
        self.width = aligned((dim if has_bottom else numbers) + count * dim)
        pooled = self.pooled_width
        self.spare_columns = (self.width if self.is_plain else aligned(pooled)) - pooled
        self.stacked = options.structure == "stacked"
        self.cross = CrossLayers(self.width, options.cross_layers, options.cross_rank)
        self.deep = mlp(self.width + (self.pairs.width if self.pairs else 0), options.hidden, options.dropout)
        self.head = Heads(options.hidden[-1] + (0 if self.stacked else self.width), fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        numbers, projected = batch.numbers, self.projected(batch)
        tail = [*projected, self.bottom(numbers) if self.bottom else numbers]
        if self.is_plain:
            return self._heads(extend(batch.pooled, tail, self.spare_columns, self.width))
        looked_up = batch.group(EMBEDDINGS)
        dots = []
        if self.pairs:
            paired = join(looked_up, *projected) if projected else looked_up
            dots.append(self.pairs(numbers[:, :0], paired) * self.pair_gain)
        logits = self._heads(join(looked_up * EMBEDDING_GAIN, *tail, width=self.width), *dots)
        return logits + self.linear(numbers, batch.group(LINEAR) * LINEAR_GAIN) if self.linear else logits

    def _heads(self, x0: Tensor, *dots: Tensor) -> Tensor:
        """The logits [batch, tasks], from the input `x0` [batch, self.width] and any pairs' dot products."""
        x = self.cross(x0)
        deep = self.deep(join(x if self.stacked else x0, *dots))
        return self.head(deep if self.stacked else join(x, deep))
