"""DCN V2 (Wang et al., 2021), by default with a linear term and the dot products of pairs of embeddings."""

from typing import ClassVar, Literal

from pydantic import JsonValue, PositiveInt
from torch import Tensor

from ctrflow.models.batch import FeatureBatch, Fields
from ctrflow.models.default_inputs import DefaultInputs, InputOptions
from ctrflow.models.layers import CrossLayers, Heads, aligned, extend, join, mlp


class DCNv2Options(InputOptions):
    """DCN V2, the default model, runs matrix cross layers and an MLP."""

    LARGE: ClassVar[dict[str, JsonValue]] = InputOptions.LARGE | {"cross_layers": 2}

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


class DCNv2(DefaultInputs):
    """Cross layers, with an MLP after or beside them.

    With the option `bottom`, as in MLPerf, the numbers first become one more embedding.
    """

    Options = DCNv2Options

    def __init__(self, fields: Fields, options: DCNv2Options) -> None:
        super().__init__(fields, options)
        dim, numbers = options.embedding_dim, len(fields.numbers)
        has_bottom = options.bottom is not None and numbers > 0
        self.bottom = mlp(numbers, [*(options.bottom or ()), dim], dropout=0) if has_bottom else None
        self.width = aligned((dim if has_bottom else numbers) + self.count * dim + self.summary_width)
        self.extends_pooled = self.is_plain and not fields.sequences  # which saves a copy of the embeddings
        pooled = self.pooled_width
        self.spare_columns = (self.width if self.extends_pooled else aligned(pooled)) - pooled
        self.stacked = options.structure == "stacked"
        self.cross = CrossLayers(self.width, options.cross_layers, options.cross_rank)
        self.deep = mlp(self.width + (self.pairs.width if self.pairs else 0), options.hidden, options.dropout)
        self.head = Heads(options.hidden[-1] + (0 if self.stacked else self.width), fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        numbers = self.bottom(batch.numbers) if self.bottom else batch.numbers
        if self.extends_pooled:
            tail = [*self.projected(batch), numbers]
            return self._heads(extend(batch.pooled, tail, self.spare_columns, self.width))
        if not self.bottom and (fused := self.fused_inputs(batch, self.width)):
            x0, pairs, linear_term = fused
            return self._heads(x0, pairs) + linear_term
        embeddings, summaries, dots = self.inputs(batch)
        logits = self._heads(join(*embeddings, numbers, *summaries, width=self.width), *dots)
        return self.with_linear_term(logits, batch)

    def _heads(self, x0: Tensor, *dots: Tensor) -> Tensor:
        """The logits [batch, tasks], from the input `x0` [batch, self.width] and any pairs' dot products."""
        if self.stacked:
            return self.head(self.deep(self.cross(x0, *dots)))
        return self.head(join(self.cross(x0), self.deep(join(x0, *dots))))
