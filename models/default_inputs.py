"""The input layers of the default model, which PLE has too. docs/benchmarks/quality.md gives the reasons."""

import math
from typing import NamedTuple

from pydantic import Field
from torch import Tensor, nn

from ctrflow.config.model import CommonOptions
from ctrflow.models.attention import TargetAttention
from ctrflow.models.base import Architecture
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields
from ctrflow.models.layers import DotInteraction, join, lowered, runs_in_16_bits, uses_kernels
from ctrflow.models.linear_term import LINEAR, LinearTerm, linear_tables

MAX_PAIRED_FEATURES = 100  # with more embeddings, `pairs` is off by default
# A path's gain sets how fast the tables learn through it, and so how much it can overfit.
EMBEDDING_GAIN, LINEAR_GAIN, PAIR_GAIN = 0.05, 0.25, 4.0
FULL_GAIN_PAIRS = 50  # beyond this many pairs, the gain of each falls in proportion


class InputOptions(CommonOptions):
    """DCN V2 and PLE take these keys."""

    linear: bool = True
    """Whether to add a linear term to the logit, with a weight for each dense feature and each id."""
    pairs: bool | None = None
    """Whether the MLP also takes the dot product of every pair of embeddings. If unset, it does so where
    `linear` is on and there are up to 100 embeddings.
    """
    attention_heads: int = Field(default=4, ge=0, le=16)
    """The heads that attend over each [sequence](sequences.md). With 0, all its items get the same weight."""


class Inputs(NamedTuple):
    """What the layers of a `DefaultInputs` model take. Every tensor is [batch, some width]."""

    embeddings: list[Tensor]  # `count` embeddings in all
    summaries: list[Tensor]  # of the sequences, `summary_width` in all
    dots: list[Tensor]  # the pairs' dot products, if the model has any


class DefaultInputs(Architecture):
    """The base of models that attend over sequences, and may have a linear term and pairs' dot products.

    A model with neither of the last two `is_plain`: it is its paper's model, and has no gains.
    """

    linear_gain = LINEAR_GAIN

    def __init__(self, fields: Fields, options: InputOptions) -> None:
        super().__init__(fields)
        dim = options.embedding_dim
        self.count = count = self.embed_features(dim, sequences=False) + self.attend_over_sequences(dim)
        attention = [TargetAttention(one, dim, options.attention_heads) for one in fields.sequences]
        self.attention = nn.ModuleList(attention)
        self.summary_width = sum(one.width for one in attention)
        self.linear = LinearTerm(fields) if options.linear else None
        if self.linear:
            self.request_tables(LINEAR, linear_tables(fields)[: len(fields.sparse) - len(fields.sequences)])
        wants_pairs = (
            options.linear and count <= MAX_PAIRED_FEATURES if options.pairs is None else options.pairs
        )
        self.pairs = DotInteraction(count, dim, has_bottom=False) if wants_pairs and count > 1 else None
        self.pair_gain = PAIR_GAIN * FULL_GAIN_PAIRS / max(math.comb(count, 2), FULL_GAIN_PAIRS)
        self.is_plain = not (self.linear or self.pairs)
        if not self.is_plain:
            self.embedding_learning_rate = 2.0

    def inputs(self, batch: FeatureBatch) -> Inputs:
        """Project the vectors, attend over the sequences, and multiply the pairs."""
        projected = self.projected(batch)  # first, so that it runs while sharded tables exchange their rows
        looked_up, summaries = batch.group(EMBEDDINGS), []
        if self.attention:
            candidates = self.candidates(batch, [looked_up, *projected])
            found = [
                attend(*pair)
                for attend, *pair in zip(self.attention, batch.sequences, candidates, strict=True)
            ]
            looked_up, summaries = (
                join(looked_up, *(one.embedding for one in found)),
                [one.summary for one in found],
            )
        dots = []
        if self.pairs:
            paired = join(looked_up, *projected) if projected else looked_up
            dots.append(self.pairs(batch.numbers[:, :0], paired) * self.pair_gain)
        return Inputs(
            [looked_up if self.is_plain else looked_up * EMBEDDING_GAIN, *projected], summaries, dots
        )

    def fused_inputs(self, batch: FeatureBatch, width: int) -> tuple[Tensor, ...] | None:
        """What `inputs` and the linear term give, from one kernel, or None where that kernel does not apply.

        The results are the embeddings joined with the numbers [batch, width], the pairs' dot products, and
        the linear term. The kernel serves the usual training on a GPU: in 16 bits, with no sequence or
        vector.
        """
        pooled, numbers = batch.pooled, batch.numbers
        is_usual = not (self.attention or self.projections or numbers.requires_grad)
        if not (self.linear and self.pairs and is_usual and uses_kernels(pooled) and runs_in_16_bits(pooled)):
            return None
        from ctrflow.kernels.dense import inputs

        if not inputs.fits(self.count, self.pairs.dim):
            return None
        sizes = self.count, self.pairs.dim, self.fields.tasks, width
        gains = inputs.Gains(EMBEDDING_GAIN, self.pair_gain, self.linear_gain)
        return inputs.FusedInputs.apply(lowered(pooled), numbers.float(), self.linear.weight, sizes, gains)

    def with_linear_term(self, logits: Tensor, batch: FeatureBatch) -> Tensor:
        """Add the linear term to `logits` [batch, tasks], if the model has one."""
        return (
            logits + self.linear(batch.numbers, batch.group(LINEAR) * self.linear_gain)
            if self.linear
            else logits
        )
